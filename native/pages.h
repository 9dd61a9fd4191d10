// Fewer page faults on large results.
#pragma once

#include <cstddef>
#include <cstdint>

#if defined(__linux__)
#include <sys/mman.h>
#endif

namespace gradkit {

// XLA maps fresh memory for each run of a program, and the first write to each page of it is a
// fault. For a result that is written once, those can take longer than its arithmetic. This asks
// for pages of 2 MB, as NumPy does for its arrays. The memory's contents stay as they are.
inline void PreferHugePages(void* data, size_t bytes) {
#if defined(MADV_HUGEPAGE)
  constexpr uintptr_t kHuge = 2 << 20;
  const uintptr_t start = reinterpret_cast<uintptr_t>(data);
  const uintptr_t first = (start + kHuge - 1) / kHuge * kHuge, end = (start + bytes) / kHuge * kHuge;
  if (first < end) madvise(reinterpret_cast<void*>(first), end - first, MADV_HUGEPAGE);
#endif
}

}  // namespace gradkit
