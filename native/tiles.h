// The innermost loop of a matrix product, and the layout that it wants.
//
// A packed matrix is cut into panels of 16 columns, and each panel is stored row after row.
#pragma once

#include <algorithm>
#include <cstdint>

#include "simd.h"

namespace gradkit {

constexpr int kPanel = 16;

// The size of a tile. Each number read from `left` serves two vectors or more. Rows that lie 4 kB
// apart compete for 8 places in the nearest cache, so more rows are slower even where they fit.
constexpr int MostRows(int bytes) { return bytes >= 32 ? 6 : 2; }
constexpr int MostPanels(int bytes) { return bytes == 64 ? 2 : 1; }

GRADKIT_INLINE int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }

// A matrix that is stored by rows, or by columns if it is `transposed`.
struct Matrix {
  const float* data;
  int64_t stride;
  bool transposed;

  GRADKIT_INLINE Matrix From(int64_t row, int64_t column) const {
    const int64_t offset = transposed ? column * stride + row : row * stride + column;
    return {data + offset, stride, transposed};
  }
};

// Packs `depth` rows of `columns` columns, with zeros up to the end of the last panel.
// Generated kernels may want `group` panels side by side, as one wider panel.
GRADKIT_INLINE void Pack(Matrix from, int64_t depth, int64_t columns, float* __restrict to,
                         int64_t group = 1) {
  const auto row = [=](int64_t p, int64_t k) {
    return to + ((p / group * depth + k) * group + p % group) * kPanel;
  };
  const int64_t whole = columns / kPanel;
  if (!from.transposed) {
    for (int64_t k = 0; k < depth; ++k) {
      for (int64_t p = 0; p < whole; ++p) {
        __builtin_prefetch(from.From(k + 4, p * kPanel).data);
        std::memcpy(row(p, k), from.From(k, p * kPanel).data, 4 * kPanel);
      }
    }
  }
  const int64_t even = from.transposed ? depth / 4 * 4 : depth;
  for (int64_t j = 0; from.transposed && j < whole * kPanel; j += 4) {
    float* panel = row(j / kPanel, 0) + j % kPanel;
    for (int64_t k = 0; k < even; k += 4) {
      Vector<float, 4> v[4];
      for (int i = 0; i < 4; ++i) Load(v[i], from.From(k, j + i).data);
      if (k % 16 == 0) {
        for (int i = 4; i < 8; ++i) __builtin_prefetch(from.From(k, j + i).data);
      }
#pragma GCC unroll 4
      for (int i = 0; i < 4; ++i) {
        const Vector<float, 4> turned{v[0][i], v[1][i], v[2][i], v[3][i]};
        Store(turned, panel + (k + i) * group * kPanel);
      }
    }
  }
  for (int64_t p = 0; p < CeilDiv(columns, kPanel); ++p) {
    for (int64_t k = p < whole ? even : 0; k < depth; ++k) {
      for (int64_t i = 0, j = p * kPanel; i < kPanel; ++i, ++j) {
        row(p, k)[i] = j < columns ? *from.From(k, j).data : 0;
      }
    }
  }
}

// out = left @ right, or out += that, for a few rows and panels.
struct Tile {
  const float *left, *right;
  float* out;
  int64_t left_stride, depth, out_stride, columns;
  bool add;
  // Memory to fetch meanwhile, and how far to go on with each row of `right`.
  const float* ahead;
  int64_t ahead_stride;

  // `left` is stored by columns if kTransposed.
  template <int kBytes, bool kTransposed, int kRows = MostRows(kBytes)>
  GRADKIT_INLINE void RunRows(int64_t rows) const {
    if constexpr (MostPanels(kBytes) == 2) {
      if (rows == kRows && columns > kPanel) return Run<kBytes, kTransposed, kRows, 2>();
    }
    if (rows == kRows) return Run<kBytes, kTransposed, kRows, 1>();
    if constexpr (kRows > 1) RunRows<kBytes, kTransposed, kRows - 1>(rows);
  }

  template <int kBytes, bool kTransposed, int kRows, int kPanels>
  GRADKIT_INLINE void Run() const {
    constexpr int kLanes = kBytes / sizeof(float), kEach = kPanel / kLanes;
    constexpr int kVectors = kEach * kPanels, kWidth = kPanels * kPanel;
    using V = Vector<float, kLanes>;
    V sums[kRows][kVectors] = {};
    for (int r = 0; r < kRows; ++r) {
      for (int j = kPanel; j <= kWidth; j += kPanel) {
        __builtin_prefetch(out + r * out_stride + j - 1, 1);
      }
    }
#pragma GCC unroll 2
    for (int64_t k = 0; k < depth; ++k) {
      if constexpr (kPanels <= MostPanels(kBytes) && !kTransposed) {
        __builtin_prefetch(ahead + k * ahead_stride, 0, 2);
      }
      V w[kVectors];
#pragma GCC unroll 16
      for (int v = 0; v < kVectors; ++v) {
        Load(w[v], right + (v / kEach * depth + k) * kPanel + v % kEach * kLanes);
      }
#pragma GCC unroll 16
      for (int r = 0; r < kRows; ++r) {
        const float factor = left[kTransposed ? k * left_stride + r : r * left_stride + k];
#pragma GCC unroll 16
        for (int v = 0; v < kVectors; ++v) sums[r][v] += factor * w[v];
      }
    }
    // The last panel may reach past the end of a row, so it goes through a buffer.
    const bool fits = columns >= kWidth;
    float buffer[kRows][kWidth];
#pragma GCC unroll 16
    for (int r = 0; r < kRows; ++r) {
      float* to = fits ? out + r * out_stride : buffer[r];
#pragma GCC unroll 16
      for (int v = 0; v < kVectors; ++v) {
        V old = {};
        if (add && fits) Load(old, to + v * kLanes);
        Store(V(old + sums[r][v]), to + v * kLanes);
      }
    }
    for (int r = 0; !fits && r < kRows; ++r) {
      float* to = out + r * out_stride;
      for (int64_t j = 0; j < columns; ++j) to[j] = buffer[r][j] + (add ? to[j] : 0);
    }
  }
};

}  // namespace gradkit
