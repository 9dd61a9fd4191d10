// Runs the kernels that gradkit generates for loops. A program names a kernel by a key.

#include <cfenv>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <mutex>
#include <shared_mutex>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "pages.h"
#include "parallel.h"
#include "simd.h"
#include "xla/ffi/api/ffi.h"

namespace gradkit {
namespace {

namespace ffi = xla::ffi;

// Tasks 0 to tiles - 1 are independent. Task `tiles` runs after all of them.
struct Kernel {
  void (*run)(void* const* operands, void* const* results, int64_t task, void* scratch);
  int64_t tiles, scratch_bytes;
};

struct Table {
  std::shared_mutex lock;
  std::unordered_map<std::string, Kernel> kernels;
};

// Never destroyed, since one of XLA's threads may outlive the process's static objects.
Table& KernelTable() {
  static Table* table = new Table;
  return *table;
}

ffi::Error RunKernel(ffi::ThreadPool pool, ffi::RemainingArgs args, ffi::RemainingRets rets,
                     std::string_view key, bool threads) {
  Kernel kernel;
  {
    std::shared_lock lock(KernelTable().lock);
    const auto found = KernelTable().kernels.find(std::string(key));
    if (found == KernelTable().kernels.end()) {
      return ffi::Error::InvalidArgument(
          "gradkit: this program was compiled in another process, which holds the kernel for its "
          "gk.scan. Lower the function here, use jax.export, or pass method=\"sequential\".");
    }
    kernel = found->second;
  }
  std::vector<void*> operands, results;
  for (size_t i = 0; i < args.size(); ++i) {
    operands.push_back(args.get<ffi::AnyBuffer>(i)->untyped_data());
  }
  for (size_t i = 0; i < rets.size(); ++i) {
    const ffi::AnyBuffer result = **rets.get<ffi::AnyBuffer>(i);
    results.push_back(result.untyped_data());
    MapHugePages(pool, result.untyped_data(), result.size_bytes());
  }
  // Every thread treats denormal numbers as the calling one does.
  std::fenv_t mode;
  std::fegetenv(&mode);
  std::atomic<bool> failed{false};
  const auto run = [&](int64_t task) {
    void* scratch = std::aligned_alloc(64, kernel.scratch_bytes + 64);
    if (!scratch) return failed.store(true);
    std::fenv_t own;
    std::fegetenv(&own), std::fesetenv(&mode);
    kernel.run(operands.data(), results.data(), task, scratch);
    std::fesetenv(&own), std::free(scratch);
  };
  if (threads) ParallelFor(pool, kernel.tiles, run);
  for (int64_t task = threads ? kernel.tiles : 0; task <= kernel.tiles; ++task) run(task);
  return failed ? ffi::Error::Internal("gradkit: a kernel ran out of memory") : ffi::Error::Success();
}

// Results in huge pages. Without `clear` they hold anything, for a loop that writes all of them.
ffi::Error Allocate(ffi::ThreadPool pool, ffi::RemainingArgs, ffi::RemainingRets rets, bool clear) {
  for (size_t i = 0; i < rets.size(); ++i) {
    const ffi::AnyBuffer result = **rets.get<ffi::AnyBuffer>(i);
    MapHugePages(pool, result.untyped_data(), result.size_bytes());
    constexpr size_t kPiece = 1 << 20;
    const size_t bytes = clear ? result.size_bytes() : 0;
    ParallelFor(pool, (bytes + kPiece - 1) / kPiece, [&](int64_t piece) {
      const size_t start = piece * kPiece;
      char* data = static_cast<char*>(result.untyped_data());
      std::memset(data + start, 0, std::min(kPiece, bytes - start));
    });
  }
  return ffi::Error::Success();
}

}  // namespace

GRADKIT_EXPORT XLA_FFI_Error* gradkit_allocate(XLA_FFI_CallFrame* frame) {
  static auto* handler = ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().RemainingArgs().RemainingRets()
      .Attr<bool>("clear").To(Allocate).release();
  return handler->Call(frame);
}

GRADKIT_EXPORT void gradkit_register_kernel(const char* key, decltype(Kernel::run) run,
                                            int64_t tiles, int64_t scratch_bytes) {
  std::unique_lock lock(KernelTable().lock);
  KernelTable().kernels[key] = {run, tiles, scratch_bytes};
}

GRADKIT_EXPORT XLA_FFI_Error* gradkit_run_kernel(XLA_FFI_CallFrame* frame) {
  static auto* handler = ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().RemainingArgs().RemainingRets()
      .Attr<std::string_view>("key").Attr<bool>("threads").To(RunKernel).release();
  return handler->Call(frame);
}

}  // namespace gradkit
