// Sparse matrix kernels: SpMM, SDDMM, and the sort that lets several threads share an SpMM.
//
// Entry e lies at (row[e], column[e]), and its value is values[value_index[e]].
//
// Every array has a first axis for the batch, of size 1 if all of the batch share it. Every index
// is checked where it is used, and an entry with a bad one counts as absent.

#include <algorithm>
#include <cstdint>
#include <limits>

#include "buffers.h"
#include "parallel.h"
#include "simd.h"
#include "xla/ffi/api/ffi.h"

namespace gradkit {
namespace {

// One pass over the entries from `begin` to `end` that gives either or both of
//   SpMM:  out[row] = sum of values[value_index] * x[column]
//   SDDMM: dots[value_index] = left[row] . x[column]
// A row that began before `begin` is summed into `spill`, so that chunks can be equally long.
// Entries that are not `sorted` by row can give `out` only as one chunk.
template <typename T, bool kSpmm, bool kSddmm>
struct SpmmSddmm {
  const int32_t *row, *column, *value_index;  // a null `value_index` stands for the identity
  const T *values, *left, *x;
  T *out, *dots, *spill;
  int64_t entries, rows, columns, width, begin, end;
  bool sorted;

  static constexpr int64_t kAhead = 8;  // entries to prefetch

  template <int kBytes>
  GRADKIT_INLINE void Run() const {
    const SpmmSddmm self = *this;  // a copy, which no store can alias
    int64_t done = begin ? std::clamp<int64_t>(row[begin - 1] + int64_t{1}, 0, rows) : 0;
    if (kSpmm && !sorted) std::fill(out, out + rows * width, T{0}), done = rows;
    for (int64_t e = begin; e < end;) {
      const int64_t i = row[e];
      if (!Within(i, rows)) {
        if (kSddmm && Within(ValueIndex(e), entries)) dots[ValueIndex(e)] = 0;
        ++e;
        continue;
      }
      if (kSpmm && i > done) std::fill(out + done * width, out + i * width, T{0});
      T* sums = !kSpmm ? nullptr : sorted && i < done ? spill : out + i * width;
      done = std::max(done, i + 1);
      e = self.template Tiles<kBytes / sizeof(T), 8>(e, 0, sums);
    }
    // Rows that no entry names belong to the chunk that holds the end of the valid entries.
    const bool last = end == entries || !Within(row[end], rows);
    const bool idle = begin && !Within(row[begin], rows);
    if (kSpmm && last && !idle) std::fill(out + done * width, out + rows * width, T{0});
  }

  GRADKIT_INLINE int64_t ValueIndex(int64_t e) const { return value_index ? value_index[e] : e; }

  // Computes one row from column k on, with the widest tile that still fits each time. Returns the
  // number of the first entry after that row.
  template <int kLanes, int kVectors>
  GRADKIT_INLINE int64_t Tiles(int64_t first, int64_t k, T* sums) const {
    while (width - k >= kLanes * kVectors) {
      const int64_t next = Tile<kLanes, kVectors>(first, k, sums);
      if ((k += kLanes * kVectors) == width) return next;
    }
    if constexpr (kVectors > 1) return Tiles<kLanes, kVectors / 2>(first, k, sums);
    else if constexpr (kLanes > 1) return Tiles<kLanes / 2, 1>(first, k, sums);
    else return first + 1;
  }

  template <int kLanes, int kVectors>
  GRADKIT_INLINE int64_t Tile(int64_t e, int64_t k, T* sums) const {
    using V = Vector<T, kLanes>;
    const int32_t i = row[e];
    V total[kVectors] = {};
    do {
      if (kLanes * kVectors >= 8 && e + kAhead < entries) Prefetch<sizeof total>(e + kAhead, k);
      const int64_t j = column[e], p = ValueIndex(e);
      if (!Within(p, entries)) continue;
      if (!Within(j, columns)) {
        if (kSddmm) dots[p] = 0;
        continue;
      }
      const T value = kSpmm ? values[p] : 0;
      V dot[2] = {}, a, b;
#pragma GCC unroll 8
      for (int v = 0; v < kVectors; ++v) {
        Load(b, x + j * width + k + v * kLanes);
        if constexpr (kSpmm) total[v] += value * b;
        if constexpr (kSddmm) {
          Load(a, left + i * width + k + v * kLanes);
          dot[v % 2] = v < 2 ? a * b : dot[v % 2] + a * b;
        }
      }
      if constexpr (kSddmm) {
        const T sum = SumLanes<T, kLanes>(kVectors > 1 ? dot[0] + dot[1] : dot[0]);
        dots[p] = k ? dots[p] + sum : sum;
      }
    } while (++e < end && row[e] == i);
    if constexpr (kSpmm) {
#pragma GCC unroll 8
      for (int v = 0; v < kVectors; ++v) {
        V before = {};
        if (!sorted) Load(before, sums + k + v * kLanes);
        Store(before + total[v], sums + k + v * kLanes);
      }
    }
    return e;
  }

  // A prefetch never faults, so its address needs no check.
  template <int kSize>
  GRADKIT_INLINE void Prefetch(int64_t e, int64_t k) const {
    const auto at = [](const T* array, uintptr_t index) {
      return reinterpret_cast<uintptr_t>(array) + index * sizeof(T);
    };
    const uintptr_t tile = at(x, uintptr_t(column[e]) * width + k);
#pragma GCC unroll 8
    for (int b = 0; b < kSize; b += 64) __builtin_prefetch(reinterpret_cast<void*>(tile + b));
    if (!sorted) {
      const uintptr_t own = uintptr_t(row[e]) * width + k;
      if (kSpmm) __builtin_prefetch(reinterpret_cast<void*>(at(out, own)), 1);
      if (kSddmm) __builtin_prefetch(reinterpret_cast<void*>(at(left, own)));
    }
    if (!value_index) return;
    if (kSpmm) __builtin_prefetch(reinterpret_cast<void*>(at(values, value_index[e])));
    if (kSddmm) __builtin_prefetch(reinterpret_cast<void*>(at(dots, value_index[e])), 1);
  }
};

struct SpmmSddmmCall {
  Indices row, column, value_index;
  ffi::AnyBuffer values, left, x, out, dots, spill;
  bool sorted;

  template <typename T, bool kSpmm, bool kSddmm>
  ffi::Error Run(ffi::ThreadPool& pool, int64_t rows) const {
    const int64_t batch = spill.dimensions()[0], chunks = spill.dimensions()[1];
    const int64_t entries = row.dimensions()[1];
    const int64_t columns = x.dimensions()[1], width = x.dimensions()[2];
    const bool fits =
        chunks >= 1 && chunks <= entries && rows >= 1 && columns >= 1 && width >= 1 &&
        (sorted || !kSpmm || chunks == 1) &&
        HasShape(row, {batch, entries}) && HasShape(column, {batch, entries}) &&
        (!value_index.element_count() || HasShape(value_index, {batch, entries})) &&
        HasShape(x, {batch, columns, width}) && HasShape(spill, {batch, chunks, width}) &&
        (!kSpmm ||
         (HasShape(values, {batch, entries}) && HasShape(out, {batch, rows, width}, false))) &&
        (!kSddmm ||
         (HasShape(left, {batch, rows, width}) && HasShape(dots, {batch, entries}, false)));
    if (!fits) return ffi::Error::InvalidArgument("gradkit: the product's shapes do not agree");

    // Chunks depend on the shapes alone, so the result does not depend on the threads.
    ParallelFor(pool, batch * chunks, [&](int64_t task) {
      const int64_t b = task / chunks, c = task % chunks;
      RunVectorised(SpmmSddmm<T, kSpmm, kSddmm>{
          Member<int32_t>(row, b), Member<int32_t>(column, b), Member<int32_t>(value_index, b),
          Member<T>(values, b), Member<T>(left, b), Member<T>(x, b),
          Member<T>(out, b), Member<T>(dots, b), Member<T>(spill, b) + c * width,
          entries, rows, columns, width, entries * c / chunks, entries * (c + 1) / chunks,
          sorted});
    });
    for (int64_t b = 0; kSpmm && b < batch; ++b) {
      for (int64_t c = 1; c < chunks; ++c) {
        const int32_t* first = Member<int32_t>(row, b) + entries * c / chunks;
        if (first[0] != first[-1] || !Within(*first, rows)) continue;
        T* sums = Member<T>(out, b) + *first * width;
        const T* more = Member<T>(spill, b) + c * width;
        for (int64_t k = 0; k < width; ++k) sums[k] += more[k];
      }
    }
    return ffi::Error::Success();
  }

  template <typename T>
  ffi::Error RunAs(ffi::ThreadPool& pool, int64_t rows) const {
    if (!dots.element_count()) return Run<T, true, false>(pool, rows);
    return out.element_count() ? Run<T, true, true>(pool, rows) : Run<T, false, true>(pool, rows);
  }
};

ffi::Error RunSpmmSddmm(ffi::ThreadPool pool, Indices row, Indices column, Indices value_index,
                        ffi::AnyBuffer values, ffi::AnyBuffer left, ffi::AnyBuffer x,
                        ffi::Result<ffi::AnyBuffer> out, ffi::Result<ffi::AnyBuffer> dots,
                        ffi::Result<ffi::AnyBuffer> spill, int64_t rows, bool sorted) {
  const auto type = x.element_type();
  bool fits = x.dimensions().size() == 3 && spill->dimensions().size() == 3;
  for (const auto& other : {values, left, *out, *dots, *spill}) {
    fits = fits && other.element_type() == type && other.dimensions().size() > 0;
  }
  const SpmmSddmmCall call{row, column, value_index, values, left, x, *out, *dots, *spill, sorted};
  if (fits && type == ffi::F32) return call.RunAs<float>(pool, rows);
  if (fits && type == ffi::F64) return call.RunAs<double>(pool, rows);
  return ffi::Error::InvalidArgument("gradkit: the operands must be all float32 or all float64");
}

// A stable counting sort by row. Entries whose row is bad go last. `starts` is scratch, and its
// length is the number of rows plus 2.
ffi::Error SortEntries(ffi::ThreadPool pool, Indices row, Indices column,
                       ffi::Result<Indices> new_row, ffi::Result<Indices> new_column,
                       ffi::Result<Indices> value_index, ffi::Result<Indices> starts) {
  const int64_t batch = row.dimensions()[0], entries = row.dimensions()[1];
  const int64_t rows = starts->dimensions()[1] - 2;
  bool fits = rows >= 0 && starts->dimensions()[0] == batch &&
              std::max(entries, rows) <= std::numeric_limits<int32_t>::max();
  for (const auto& other : {column, *new_row, *new_column, *value_index}) {
    fits = fits && HasShape(other, {batch, entries}, false);
  }
  if (!fits) return ffi::Error::InvalidArgument("gradkit: the sort's shapes do not agree");
  ParallelFor(pool, batch, [&](int64_t b) {
    const int32_t *from = Member<int32_t>(row, b), *columns = Member<int32_t>(column, b);
    int32_t *start = Member<int32_t>(*starts, b), *value_indices = Member<int32_t>(*value_index, b);
    int32_t *to_row = Member<int32_t>(*new_row, b), *to_column = Member<int32_t>(*new_column, b);
    const auto bucket = [&](int64_t e) { return Within(from[e], rows) ? from[e] : rows; };
    std::fill(start, start + rows + 2, 0);
    for (int64_t e = 0; e < entries; ++e) ++start[bucket(e) + 1];
    for (int64_t i = 0; i <= rows; ++i) {
      start[i + 1] += start[i];
      std::fill(to_row + start[i], to_row + start[i + 1], int32_t(i));
    }
    for (int64_t e = 0; e < entries; ++e) {
      // The input may be the caller's own memory, and could have changed since it was counted.
      const int64_t to = start[bucket(e)]++;
      if (Within(to, entries)) value_indices[to] = e, to_column[to] = columns[e];
    }
  });
  return ffi::Error::Success();
}

}  // namespace

GRADKIT_EXPORT XLA_FFI_Error* gradkit_sweep(XLA_FFI_CallFrame* frame) {
  using Any = ffi::AnyBuffer;
  static auto* handler = ffi::Ffi::Bind().Ctx<ffi::ThreadPool>()
      .Arg<Indices>().Arg<Indices>().Arg<Indices>().Arg<Any>().Arg<Any>().Arg<Any>()
      .Ret<Any>().Ret<Any>().Ret<Any>().Attr<int64_t>("rows").Attr<bool>("sorted")
      .To(RunSpmmSddmm).release();
  return handler->Call(frame);
}

GRADKIT_EXPORT XLA_FFI_Error* gradkit_sort(XLA_FFI_CallFrame* frame) {
  static auto* handler = ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().Arg<Indices>().Arg<Indices>()
      .Ret<Indices>().Ret<Indices>().Ret<Indices>().Ret<Indices>().To(SortEntries).release();
  return handler->Call(frame);
}

}  // namespace gradkit
