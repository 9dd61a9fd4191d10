// A blocking parallel loop on XLA's thread pool.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <memory>
#include <thread>

#include "xla/ffi/api/ffi.h"

namespace gradkit {

// Calls task(0) ... task(count - 1). The caller works too, and waits only for tasks that have
// started, so a pool whose threads are all busy cannot deadlock it.
template <typename Task>
void ParallelFor(xla::ffi::ThreadPool& pool, int64_t count, const Task& task) {
  const int64_t helpers = count < 2 ? 0 : std::min(count, pool.num_threads()) - 1;
  if (helpers < 1) {
    for (int64_t i = 0; i < count; ++i) task(i);
    return;
  }
  struct Progress {
    std::atomic<int64_t> started{0}, finished{0};
  };
  // A helper may wake after this call has returned. It then finds no work, and never calls `task`.
  auto progress = std::make_shared<Progress>();
  const auto work = [progress, count, &task] {
    for (int64_t i; (i = progress->started++) < count; ++progress->finished) task(i);
  };
  for (int64_t i = 0; i < helpers; ++i) pool.Schedule([work] { work(); });
  work();
  while (progress->finished < count) std::this_thread::yield();
}

}  // namespace gradkit
