// Check and take apart the operands of the sparse kernels, whose first axis is a batch.
#pragma once

#include <algorithm>
#include <cstdint>
#include <initializer_list>

#include "simd.h"
#include "xla/ffi/api/ffi.h"

namespace gradkit {

namespace ffi = xla::ffi;
using Indices = ffi::BufferR2<ffi::S32>;

GRADKIT_INLINE bool Within(int64_t index, int64_t size) { return uint64_t(index) < uint64_t(size); }

// Member b of the batch, or null for an operand that is left out by being empty.
template <typename T, typename Buffer>
T* Member(const Buffer& buffer, int64_t b) {
  const int64_t size = buffer.element_count(), batch = buffer.dimensions()[0];
  return size ? static_cast<T*>(buffer.untyped_data()) + b % batch * (size / batch) : nullptr;
}

// Whether the buffer has this shape, or else a batch of 1 if it may be `shared`.
template <typename Buffer>
bool HasShape(const Buffer& buffer, std::initializer_list<int64_t> shape, bool shared = true) {
  const auto own = buffer.dimensions();
  return own.size() == shape.size() && (own[0] == *shape.begin() || (shared && own[0] == 1)) &&
         std::equal(shape.begin() + 1, shape.end(), own.begin() + 1);
}

}  // namespace gradkit
