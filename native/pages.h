// Fewer page faults on large results.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "parallel.h"

#if defined(__linux__)
#include <sys/mman.h>
#endif

namespace gradkit {

// XLA maps fresh memory for each run of a large program, and the first write to each page of it is
// a fault. For a result that is written once, those can take longer than its arithmetic. This asks
// for pages of 2 MB, as NumPy does for its arrays. It then has each page touched by one thread,
// since two that fault on the same page both clear it. The memory's contents stay as they are.
inline void MapHugePages(xla::ffi::ThreadPool& pool, void* data, size_t bytes) {
#if defined(MADV_HUGEPAGE)
  constexpr uintptr_t kHuge = 2 << 20;
  if (bytes < kHuge / 2) return;
  // The pages at either end are included, since they mostly hold the program's other temporaries.
  const uintptr_t start = reinterpret_cast<uintptr_t>(data);
  const uintptr_t first = start / kHuge, end = (start + bytes + kHuge - 1) / kHuge;
  madvise(reinterpret_cast<void*>(first * kHuge), (end - first) * kHuge, MADV_HUGEPAGE);
  if (bytes < 2 * kHuge) return;
  ParallelFor(pool, end - first, [=](int64_t i) {
    volatile char* byte = reinterpret_cast<char*>(std::max(start, (first + i) * kHuge));
    __atomic_fetch_or(byte, 0, __ATOMIC_RELAXED);
  });
#endif
}

}  // namespace gradkit
