// The float32 matrix products of a split loop.
//
// Each entry is summed in an order that does not depend on the number of threads.

#include <algorithm>
#include <cstdint>

#include "pages.h"
#include "parallel.h"
#include "tiles.h"
#include "xla/ffi/api/ffi.h"

namespace gradkit {
namespace {

namespace ffi = xla::ffi;
using Input = ffi::BufferR2<ffi::F32>;
using Output = ffi::ResultBufferR2<ffi::F32>;

// Multiplications that repay handing a task to another thread.
constexpr int64_t kTaskWork = 1 << 18;

// Where part `i` of `parts` begins, when `size` is cut at multiples of `unit`.
int64_t Cut(int64_t size, int64_t unit, int64_t i, int64_t parts) {
  return std::min(size, CeilDiv(size, unit) * i / parts * unit);
}

ffi::Error Mismatch() { return ffi::Error::InvalidArgument("gradkit: the shapes do not agree"); }

// A few rows times the columns from `begin` to `end` of a weight that is already packed.
struct ThinProduct {
  const float *x, *weight;
  float* out;
  int64_t rows, depth, columns, begin, end;

  template <int kBytes>
  GRADKIT_INLINE void Run() const {
    int64_t j = begin;
    // Few rows give too few independent sums to keep the processor busy, so take several panels.
    if (kBytes > 16 && rows == 1) j = Wide<kBytes, 1, 4>();
    if (kBytes > 16 && rows == 2) j = Wide<kBytes, 2, 2>();
    if (kBytes > 16 && rows == 3) j = Wide<kBytes, 3, 2>();
    const int64_t tiles = CeilDiv(rows, MostRows(kBytes));
    constexpr int kWidth = MostPanels(kBytes) * kPanel;
    for (; j < end; j += kWidth) {
      for (int64_t i = 0; i < tiles; ++i) {
        const int64_t first = Cut(rows, 1, i, tiles);
        Tile tile = At(first, j);
        // The tiles share the work of fetching the next panels.
        tile.ahead = tile.right + (depth + depth * i / tiles) * kWidth;
        tile.ahead_stride = std::min<int64_t>(kPanel, CeilDiv(kWidth, tiles));
        tile.RunRows<kBytes, false>(Cut(rows, 1, i + 1, tiles) - first);
      }
    }
  }

  template <int kBytes, int kRows, int kPanels>
  GRADKIT_INLINE int64_t Wide() const {
    int64_t j = begin;
    for (; j + kPanels * kPanel <= end; j += kPanels * kPanel) {
      At(0, j).Run<kBytes, false, kRows, kPanels>();
    }
    return j;
  }

  GRADKIT_INLINE Tile At(int64_t i, int64_t j) const {
    return {x + i * depth, weight + j * depth, out + i * columns + j, depth, depth, columns,
            end - j,       false,              nullptr,               0};
  }
};

ffi::Error MultiplyThin(ffi::ThreadPool pool, Input x, ffi::BufferR3<ffi::F32> weight, Output out) {
  const int64_t rows = x.dimensions()[0], depth = x.dimensions()[1], columns = out->dimensions()[1];
  const auto packed = weight.dimensions();
  if (packed[0] != CeilDiv(columns, kPanel) || packed[1] != depth || packed[2] != kPanel ||
      out->dimensions()[0] != rows) {
    return Mismatch();
  }
  // Reading the weight costs as much as a few rows.
  const int64_t work = std::max<int64_t>(rows, 3) * depth * columns;
  const int64_t unit = (rows < 4 ? 4 : MostPanels(VectorBytes())) * kPanel;
  const int64_t tasks = std::max<int64_t>(1, std::min(work / kTaskWork, CeilDiv(columns, unit)));
  ParallelFor(pool, tasks, [&](int64_t i) {
    RunVectorised(ThinProduct{x.typed_data(), weight.typed_data(), out->typed_data(), rows, depth,
                              columns, Cut(columns, unit, i, tasks),
                              Cut(columns, unit, i + 1, tasks)});
  });
  return ffi::Error::Success();
}

ffi::Error PackWeight(ffi::ThreadPool pool, Input weight, ffi::ResultBufferR3<ffi::F32> out,
                      bool transposed) {
  const int64_t depth = weight.dimensions()[transposed], columns = weight.dimensions()[!transposed];
  const auto packed = out->dimensions();
  const int64_t width = packed[2];
  if (!width || width % kPanel || packed[0] != CeilDiv(columns, width) || packed[1] != depth) {
    return Mismatch();
  }
  MapHugePages(pool, out->untyped_data(), out->size_bytes());
  const Matrix from{weight.typed_data(), weight.dimensions()[1], transposed};
  const int64_t each = CeilDiv(4 * kPanel, width) * width;
  ParallelFor(pool, CeilDiv(columns, each), [&](int64_t i) {
    const int64_t j = i * each;
    float* to = out->typed_data() + j * depth;
    Pack(from.From(0, j), depth, std::min(each, columns - j), to, width / kPanel);
  });
  return ffi::Error::Success();
}

// A part of any product. It packs a piece of `right` at a time, which stays in the core's cache.
struct BlockProduct {
  static constexpr int64_t kDepth = 256, kColumns = 128, kRows = 48;

  Matrix left, right;
  float* out;
  int64_t rows, depth, columns, out_stride;
  bool add;

  template <int kBytes>
  GRADKIT_INLINE void Run() const {
    alignas(64) float packed[kDepth * kColumns], strip[kDepth * kRows];
    const int64_t pieces = CeilDiv(depth, kDepth), strips = CeilDiv(rows, kRows);
    for (int64_t piece = 0; piece < pieces; ++piece) {
      const int64_t k = Cut(depth, 4, piece, pieces), size = Cut(depth, 4, piece + 1, pieces) - k;
      Pack(right.From(k, 0), size, columns, packed);
      for (int64_t s = 0; s < strips; ++s) {
        const int64_t first = s * kRows, count = std::min(kRows, rows - first);
        Tile tile{left.From(first, k).data, packed, out + first * out_stride, left.stride, size,
                  out_stride, columns, add || piece > 0, nullptr, 0};
        if (!left.transposed) {
          Strip<kBytes, false>(tile, count);
          continue;
        }
        // Copied so that each tile's rows lie together, and stay in the nearest cache.
        constexpr int kMost = MostRows(kBytes);
        const int64_t whole = count / kMost;
        for (int64_t i = 0; i < size; ++i) {
          const float* from = tile.left + i * left.stride;
          for (int64_t r = 0; r < kRows; r += 16) __builtin_prefetch(from + 8 * left.stride + r);
          for (int64_t t = 0; t < whole; ++t) {
            std::memcpy(strip + (t * size + i) * kMost, from + t * kMost, sizeof(float) * kMost);
          }
          for (int64_t r = whole * kMost; r < count; ++r) {
            strip[(whole * size + i) * kMost + r % kMost] = from[r];
          }
        }
        tile.left = strip, tile.left_stride = kMost;
        Strip<kBytes, true>(tile, count);
      }
    }
  }

  template <int kBytes, bool kTransposed>
  static GRADKIT_INLINE void Strip(const Tile& whole, int64_t rows) {
    constexpr int kWidth = MostPanels(kBytes) * kPanel;
    for (int64_t first = 0; first < rows; first += MostRows(kBytes)) {
      const int64_t count = std::min<int64_t>(MostRows(kBytes), rows - first);
      for (int64_t j = 0; j < whole.columns; j += kWidth) {
        Tile tile = whole;
        tile.left += first * (kTransposed ? whole.depth : whole.left_stride);
        tile.right += j * whole.depth, tile.out += first * whole.out_stride + j, tile.columns -= j;
        // Each pass fetches one row of the next tile.
        tile.ahead = tile.left + (count + j / kWidth) * whole.left_stride, tile.ahead_stride = 1;
        tile.RunRows<kBytes, kTransposed>(count);
      }
    }
  }
};

// out = start + left @ right. `start` is empty, or is the same memory as `out`.
ffi::Error MultiplyBlock(ffi::ThreadPool pool, Input left, Input right, Input start, Output out,
                         bool left_transposed, bool right_transposed) {
  const int64_t rows = left.dimensions()[left_transposed];
  const int64_t depth = left.dimensions()[!left_transposed];
  const int64_t columns = right.dimensions()[!right_transposed];
  const bool add = start.element_count() > 0;
  if (right.dimensions()[right_transposed] != depth || depth == 0 || out->dimensions()[0] != rows ||
      out->dimensions()[1] != columns || (add && start.typed_data() != out->typed_data())) {
    return Mismatch();
  }
  if (rows == 0 || columns == 0) return ffi::Error::Success();
  const Matrix a{left.typed_data(), left.dimensions()[1], left_transposed};
  const Matrix b{right.typed_data(), right.dimensions()[1], right_transposed};
  // Cutting the rows repeats the packing, so do that only to give each thread a few tasks.
  const int64_t threads = std::max<int64_t>(1, pool.num_threads());
  int64_t across = CeilDiv(columns, BlockProduct::kColumns);
  if (across > threads) across = CeilDiv(across, threads) * threads;
  const int64_t down = std::max<int64_t>(1, std::min(CeilDiv(2 * threads, across),
                                                     rows / (2 * BlockProduct::kRows)));
  if (across * down < threads) across = CeilDiv(columns, BlockProduct::kColumns / 2);
  MapHugePages(pool, out->untyped_data(), out->size_bytes());
  ParallelFor(pool, across * down, [&](int64_t task) {
    const int64_t p = task / across, q = task % across;
    const int64_t i = Cut(rows, 12, p, down), j = Cut(columns, kPanel, q, across);
    RunVectorised(BlockProduct{a.From(i, 0), b.From(0, j), out->typed_data() + i * columns + j,
                               Cut(rows, 12, p + 1, down) - i, depth,
                               Cut(columns, kPanel, q + 1, across) - j, columns, add});
  });
  return ffi::Error::Success();
}

}  // namespace

GRADKIT_EXPORT XLA_FFI_Error* gradkit_pack(XLA_FFI_CallFrame* frame) {
  static auto* handler = ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().Arg<Input>()
      .Ret<ffi::BufferR3<ffi::F32>>().Attr<bool>("turned").To(PackWeight).release();
  return handler->Call(frame);
}

GRADKIT_EXPORT XLA_FFI_Error* gradkit_thin_product(XLA_FFI_CallFrame* frame) {
  static auto* handler = ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().Arg<Input>()
      .Arg<ffi::BufferR3<ffi::F32>>().Ret<Input>().To(MultiplyThin).release();
  return handler->Call(frame);
}

GRADKIT_EXPORT XLA_FFI_Error* gradkit_block_product(XLA_FFI_CallFrame* frame) {
  static auto* handler = ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().Arg<Input>().Arg<Input>()
      .Arg<Input>().Ret<Input>().Attr<bool>("left_turned").Attr<bool>("right_turned")
      .To(MultiplyBlock).release();
  return handler->Call(frame);
}

}  // namespace gradkit
