// The largest or smallest term values[p] * x[column, k] in each row, and its derivatives.
//
// The operands are as in sparse.cc. An element's winner is the position p, among the values, of the
// entry that gives its extreme term.

#include <algorithm>
#include <cstdint>
#include <limits>

#include "buffers.h"
#include "parallel.h"
#include "simd.h"
#include "xla/ffi/api/ffi.h"

namespace gradkit {
namespace {

using Winners = ffi::BufferR3<ffi::S32>;

constexpr int32_t kNoWinner = std::numeric_limits<int32_t>::max();
constexpr int64_t kTaskWork = 1 << 17;  // the number of terms that makes waking a thread worthwhile

// The rows from `first` to `last`, whose entries start at `begin`. Entries are sorted by row.
template <typename T>
struct Extrema {
  const int32_t *row, *column, *value_index;
  const T *values, *x;
  T* out;
  int32_t* winners;
  int64_t entries, columns, width, begin, first, last;
  T sign;  // -1 turns the maximum into the minimum

  static constexpr int64_t kAhead = 8;  // entries to prefetch

  template <int kBytes>
  GRADKIT_INLINE void Run() const {
    const Extrema self = *this;  // a copy, which no store can alias
    for (int64_t i = first, e = begin; i < last; ++i) {
      e = self.Row(i, e, out + i * width, winners + i * width);
    }
  }

  GRADKIT_INLINE int64_t Row(int64_t i, int64_t e, T* best, int32_t* winner) const {
    std::fill(best, best + width, -std::numeric_limits<T>::infinity());
    std::fill(winner, winner + width, kNoWinner);
    for (; e < entries && row[e] == i; ++e) {
      if (e + kAhead < entries) Prefetch(column[e + kAhead]);
      const int64_t j = column[e], p = value_index ? value_index[e] : e;
      if (!Within(j, columns) || !Within(p, entries)) continue;
      Compare(sign * values[p], p, x + j * width, best, winner);
    }
    for (int64_t k = 0; k < width; ++k) {
      const T extreme = sign * best[k];
      best[k] = winner[k] == kNoWinner ? 0 : extreme;
    }
    return e;
  }

  // Of equal terms, the first among the values wins. A NaN beats any number.
  GRADKIT_INLINE void Compare(T value, int32_t p, const T* __restrict source, T* __restrict best,
                              int32_t* __restrict winner) const {
    for (int64_t k = 0; k < width; ++k) {
      const T term = value * source[k], old = best[k];
      const int32_t holder = winner[k];
      const bool wins = (term > old) | ((term == old) & (p < holder)) | (term != term);
      best[k] = wins ? term : old;
      winner[k] = wins ? p : holder;
    }
  }

  // A prefetch never faults, so its address needs no check.
  GRADKIT_INLINE void Prefetch(int64_t j) const {
    const uintptr_t bytes = width * sizeof(T), start = reinterpret_cast<uintptr_t>(x) + j * bytes;
    for (uintptr_t b = 0; b < std::min<uintptr_t>(bytes, 512); b += 64) {
      __builtin_prefetch(reinterpret_cast<void*>(start + b));
    }
  }
};

template <typename T>
void FindExtrema(ffi::ThreadPool& pool, Indices row, Indices column, Indices value_index,
                 ffi::AnyBuffer values, ffi::AnyBuffer x, ffi::AnyBuffer out, Winners winners,
                 bool largest) {
  const int64_t batch = out.dimensions()[0], rows = out.dimensions()[1];
  const int64_t width = out.dimensions()[2], entries = row.dimensions()[1];
  const int64_t chunks = std::clamp<int64_t>(entries * (width + 16) / kTaskWork, 1, 256);
  ParallelFor(pool, batch * chunks, [&](int64_t task) {
    const int64_t b = task / chunks, c = task % chunks;
    const int32_t* own = Member<int32_t>(row, b);
    // Chunks hold whole rows, and about equally many entries.
    const auto start = [&](int64_t n) {
      return !n ? 0 : n == chunks ? rows : std::clamp<int64_t>(own[entries * n / chunks], 0, rows);
    };
    const int64_t first = start(c), begin = std::lower_bound(own, own + entries, first) - own;
    RunVectorised(Extrema<T>{
        own, Member<int32_t>(column, b), Member<int32_t>(value_index, b), Member<T>(values, b),
        Member<T>(x, b), Member<T>(out, b), Member<int32_t>(winners, b), entries,
        x.dimensions()[1], width, begin, first, start(c + 1), T(largest ? 1 : -1)});
  });
}

ffi::Error RunExtrema(ffi::ThreadPool pool, Indices row, Indices column, Indices value_index,
                      ffi::AnyBuffer values, ffi::AnyBuffer x, ffi::Result<ffi::AnyBuffer> out,
                      ffi::Result<Winners> winners, bool largest) {
  const auto type = x.element_type();
  const int64_t batch = winners->dimensions()[0], rows = winners->dimensions()[1];
  const int64_t width = winners->dimensions()[2], entries = row.dimensions()[1];
  const bool fits =
      (type == ffi::F32 || type == ffi::F64) && values.element_type() == type &&
      out->element_type() == type && entries >= 1 && x.dimensions().size() == 3 &&
      HasShape(row, {batch, entries}) && HasShape(column, {batch, entries}) &&
      (!value_index.element_count() || HasShape(value_index, {batch, entries})) &&
      HasShape(values, {batch, entries}) && HasShape(x, {batch, x.dimensions()[1], width}) &&
      HasShape(*out, {batch, rows, width}, false);
  if (!fits) return ffi::Error::InvalidArgument("gradkit: the extrema's operands do not agree");
  const auto find = type == ffi::F32 ? FindExtrema<float> : FindExtrema<double>;
  find(pool, row, column, value_index, values, x, *out, *winners, largest);
  return ffi::Error::Success();
}

// The sum over all (i, k) of values[p] * x[column[p], k] * y[i, k], with p = winners[i, k], is
// linear in each of the three arrays. This gives its gradient for the one that is missing.
enum Missing { kValues, kX, kY };

template <typename T, Missing kMissing>
void WinningTerms(ffi::ThreadPool& pool, Indices column, Winners winners, ffi::AnyBuffer values,
                  ffi::AnyBuffer x, ffi::AnyBuffer y, int64_t batch) {
  const int64_t rows = y.dimensions()[1], width = y.dimensions()[2];
  const int64_t entries = column.dimensions()[1], columns = x.dimensions()[1];
  if (kMissing != kY) {
    const auto& sums = kMissing == kX ? x : values;
    std::fill_n(static_cast<T*>(sums.untyped_data()), sums.element_count(), T{0});
  }
  // No two tasks add to one number: an entry lies in one row, and a row of x is cut by features.
  constexpr int64_t kLine = 64 / sizeof(T);
  const int64_t units = kMissing == kX ? (width + kLine - 1) / kLine : rows;
  const int64_t most = std::max<int64_t>(std::min(units, pool.num_threads()), 1);
  const int64_t parts = std::clamp<int64_t>(8 * rows * width / kTaskWork, 1, most);
  ParallelFor(pool, batch * parts, [&](int64_t task) {
    const int64_t b = task / parts, from = units * (task % parts) / parts;
    const int64_t to = units * (task % parts + 1) / parts;
    const int32_t *sources = Member<int32_t>(column, b), *won = Member<int32_t>(winners, b);
    T *v = Member<T>(values, b), *u = Member<T>(x, b), *w = Member<T>(y, b);
    const int64_t left = kMissing == kX ? from * kLine : 0;
    const int64_t right = kMissing == kX ? std::min(to * kLine, width) : width;
    for (int64_t i = kMissing == kX ? 0 : from; i < (kMissing == kX ? rows : to); ++i) {
      for (int64_t k = left; k < right; ++k) {
        const int64_t at = i * width + k, p = won[at], j = Within(p, entries) ? sources[p] : -1;
        if (!Within(j, columns)) {
          if (kMissing == kY) w[at] = 0;
          continue;
        }
        if (kMissing == kValues) v[p] += u[j * width + k] * w[at];
        if (kMissing == kX) u[j * width + k] += v[p] * w[at];
        if (kMissing == kY) w[at] = v[p] * u[j * width + k];
      }
    }
  });
}

template <typename T>
auto WinningTermsFor(int64_t missing) {
  return missing == kValues ? WinningTerms<T, kValues>
         : missing == kX    ? WinningTerms<T, kX>
                            : WinningTerms<T, kY>;
}

ffi::Error RunWinningTerms(ffi::ThreadPool pool, Indices column, Winners winners,
                           ffi::AnyBuffer first, ffi::AnyBuffer second,
                           ffi::Result<ffi::AnyBuffer> out, int64_t missing) {
  const auto values = missing == kValues ? *out : first, y = missing == kY ? *out : second;
  const auto x = missing == kValues ? first : missing == kX ? *out : second;
  const auto type = out->element_type();
  const int64_t batch = out->dimensions().size() ? out->dimensions()[0] : 0;
  const int64_t rows = winners.dimensions()[1], width = winners.dimensions()[2];
  const int64_t entries = column.dimensions()[1];
  const bool fits =
      Within(missing, 3) && (type == ffi::F32 || type == ffi::F64) &&
      first.element_type() == type && second.element_type() == type &&
      x.dimensions().size() == 3 && HasShape(x, {batch, x.dimensions()[1], width}) &&
      HasShape(column, {batch, entries}) && HasShape(values, {batch, entries}) &&
      HasShape(winners, {batch, rows, width}) && HasShape(y, {batch, rows, width});
  if (!fits) return ffi::Error::InvalidArgument("gradkit: the terms' operands do not agree");
  const auto run = (type == ffi::F32 ? WinningTermsFor<float> : WinningTermsFor<double>)(missing);
  run(pool, column, winners, values, x, y, batch);
  return ffi::Error::Success();
}

}  // namespace

GRADKIT_EXPORT XLA_FFI_Error* gradkit_extrema(XLA_FFI_CallFrame* frame) {
  using Any = ffi::AnyBuffer;
  static auto* handler = ffi::Ffi::Bind().Ctx<ffi::ThreadPool>()
      .Arg<Indices>().Arg<Indices>().Arg<Indices>().Arg<Any>().Arg<Any>()
      .Ret<Any>().Ret<Winners>().Attr<bool>("largest").To(RunExtrema).release();
  return handler->Call(frame);
}

GRADKIT_EXPORT XLA_FFI_Error* gradkit_winning_terms(XLA_FFI_CallFrame* frame) {
  using Any = ffi::AnyBuffer;
  static auto* handler = ffi::Ffi::Bind().Ctx<ffi::ThreadPool>()
      .Arg<Indices>().Arg<Winners>().Arg<Any>().Arg<Any>()
      .Ret<Any>().Attr<int64_t>("missing").To(RunWinningTerms).release();
  return handler->Call(frame);
}

}  // namespace gradkit
