// The product of a few rows with a weight that is packed once and used many times.
//
// A packed weight has the shape (panels, depth, 16): each panel holds 16 columns, row after row.

#include <algorithm>
#include <cstdint>

#include "parallel.h"
#include "simd.h"
#include "xla/ffi/api/ffi.h"

namespace gradkit {
namespace {

namespace ffi = xla::ffi;

constexpr int kPanel = 16;
// Multiplications that repay handing a task to another thread.
constexpr int64_t kTaskWork = 1 << 18;

// out[:, panels from `begin` to `end`] = x @ weight
struct ThinProduct {
  const float *x, *weight;
  float* out;
  int64_t rows, depth, columns, begin, end;

  template <int kBytes>
  GRADKIT_INLINE void Run() const {
    const ThinProduct self = *this;  // a copy, which no store can alias
    // As many rows at once as leave registers for a row of the panel.
    constexpr int kMostRows = kBytes == 64 ? 12 : kBytes == 32 ? 6 : 2;
    int64_t panel = begin;
    // Few rows give too few independent sums to keep the processor busy, so take several panels.
    if (kBytes > 16 && rows == 1) panel = self.Wide<kBytes, 1, 4>(panel);
    if (kBytes > 16 && rows == 2) panel = self.Wide<kBytes, 2, 2>(panel);
    if (kBytes > 16 && rows == 3) panel = self.Wide<kBytes, 3, 2>(panel);
    const int64_t tiles = (rows + kMostRows - 1) / kMostRows;
    for (; panel < end; ++panel) {
      for (int64_t tile = 0; tile < tiles; ++tile) {
        const int64_t first = rows * tile / tiles, count = rows * (tile + 1) / tiles - first;
        // The tiles share the work of fetching the next panel.
        const float* ahead = weight + ((panel + 1) * depth + depth * tile / tiles) * kPanel;
        self.TileOf<kBytes, kMostRows>(count, first, panel, ahead, (kPanel + tiles - 1) / tiles);
      }
    }
  }

  template <int kBytes, int kRows, int kPanels>
  GRADKIT_INLINE int64_t Wide(int64_t panel) const {
    for (; panel + kPanels <= end; panel += kPanels) {
      Tile<kBytes, kRows, kPanels>(0, panel, nullptr, 0);
    }
    return panel;
  }

  template <int kBytes, int kRows>
  GRADKIT_INLINE void TileOf(int64_t count, int64_t first, int64_t panel, const float* ahead,
                             int64_t stride) const {
    if (count == kRows) return Tile<kBytes, kRows, 1>(first, panel, ahead, stride);
    if constexpr (kRows > 1) TileOf<kBytes, kRows - 1>(count, first, panel, ahead, stride);
  }

  template <int kBytes, int kRows, int kPanels>
  GRADKIT_INLINE void Tile(int64_t first, int64_t panel, const float* ahead, int64_t stride) const {
    constexpr int kLanes = kBytes / sizeof(float), kEach = kPanel / kLanes;
    constexpr int kVectors = kEach * kPanels;
    using V = Vector<float, kLanes>;
    const float *left = x + first * depth, *right = weight + panel * depth * kPanel;
    V sums[kRows][kVectors] = {};
#pragma GCC unroll 2
    for (int64_t k = 0; k < depth; ++k) {
      if constexpr (kPanels == 1) __builtin_prefetch(ahead + k * stride, 0, 2);
      V w[kVectors];
#pragma GCC unroll 16
      for (int v = 0; v < kVectors; ++v) {
        Load(w[v], right + (v / kEach * depth + k) * kPanel + v % kEach * kLanes);
      }
#pragma GCC unroll 16
      for (int r = 0; r < kRows; ++r) {
        const float factor = left[r * depth + k];
#pragma GCC unroll 16
        for (int v = 0; v < kVectors; ++v) sums[r][v] += factor * w[v];
      }
    }
    const int64_t width = std::min<int64_t>(kPanels * kPanel, columns - panel * kPanel);
#pragma GCC unroll 16
    for (int r = 0; r < kRows; ++r) {
      float *to = out + (first + r) * columns + panel * kPanel, spare[kPanels * kPanel];
      float* whole = width == kPanels * kPanel ? to : spare;
#pragma GCC unroll 16
      for (int v = 0; v < kVectors; ++v) Store(V(sums[r][v]), whole + v * kLanes);
      if (whole == spare) std::copy_n(spare, width, to);
    }
  }
};

ffi::Error MultiplyThin(ffi::ThreadPool pool, ffi::BufferR2<ffi::F32> x,
                        ffi::BufferR3<ffi::F32> weight, ffi::ResultBufferR2<ffi::F32> out) {
  const int64_t rows = x.dimensions()[0], depth = x.dimensions()[1];
  const int64_t panels = weight.dimensions()[0], columns = out->dimensions()[1];
  if (weight.dimensions()[1] != depth || weight.dimensions()[2] != kPanel ||
      out->dimensions()[0] != rows || panels != (columns + kPanel - 1) / kPanel) {
    return ffi::Error::InvalidArgument("gradkit: the thin product's shapes do not agree");
  }
  // Reading the weight costs as much as a few rows.
  const int64_t work = std::max<int64_t>(rows, 3) * depth * panels * kPanel;
  const int64_t group = rows < 4 ? 4 : 1, groups = (panels + group - 1) / group;
  const int64_t tasks = std::max<int64_t>(1, std::min(work / kTaskWork, groups));
  ParallelFor(pool, tasks, [&](int64_t task) {
    const int64_t begin = groups * task / tasks * group, end = groups * (task + 1) / tasks * group;
    RunVectorised(ThinProduct{x.typed_data(), weight.typed_data(), out->typed_data(), rows, depth,
                              columns, begin, std::min(end, panels)});
  });
  return ffi::Error::Success();
}

}  // namespace

GRADKIT_EXPORT XLA_FFI_Error* gradkit_thin_product(XLA_FFI_CallFrame* frame) {
  static auto* handler = ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().Arg<ffi::BufferR2<ffi::F32>>()
      .Arg<ffi::BufferR3<ffi::F32>>().Ret<ffi::BufferR2<ffi::F32>>().To(MultiplyThin).release();
  return handler->Call(frame);
}

}  // namespace gradkit
