// Vectors of any width, and the choice of width at run time.
#pragma once

#include <algorithm>
#include <cstdlib>
#include <cstring>

#define GRADKIT_INLINE inline __attribute__((always_inline))
#define GRADKIT_EXPORT extern "C" __attribute__((visibility("default")))

namespace gradkit {

template <typename T, int Lanes>
struct VectorOf {
  typedef T Type __attribute__((vector_size(Lanes * sizeof(T))));
};
template <typename T>
struct VectorOf<T, 1> {
  using Type = T;
};
template <typename T, int Lanes>
using Vector = typename VectorOf<T, Lanes>::Type;

// Vectors go by reference, since how they are passed by value depends on the instruction set.
template <typename V, typename T>
GRADKIT_INLINE void Load(V& vector, const T* from) {
  std::memcpy(&vector, from, sizeof vector);
}

template <typename V, typename T>
GRADKIT_INLINE void Store(const V& vector, T* to) {
  std::memcpy(to, &vector, sizeof vector);
}

template <typename T, int Lanes>
GRADKIT_INLINE T SumLanes(const Vector<T, Lanes>& vector) {
  if constexpr (Lanes == 1) {
    return vector;
  } else if constexpr (Lanes == 2) {
    return vector[0] + vector[1];
  } else {
    Vector<T, Lanes / 2> halves[2];
    std::memcpy(halves, &vector, sizeof vector);
    return SumLanes<T, Lanes / 2>(halves[0] + halves[1]);
  }
}

// Bytes in the widest vectors that this processor has. Tests lower it with GRADKIT_VECTOR_BYTES.
inline int VectorBytes() {
  static const int bytes = [] {
    int widest = 16;
#if defined(__x86_64__)
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
      widest = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512vl") ? 64 : 32;
    }
#endif
    const char* limit = std::getenv("GRADKIT_VECTOR_BYTES");
    return limit ? std::clamp(std::atoi(limit) / 32 * 32, 16, widest) : widest;
  }();
  return bytes;
}

#if defined(__x86_64__)
template <typename Kernel>
__attribute__((target("avx2,fma,avx512f,avx512vl"))) void RunAvx512(const Kernel& kernel) {
  kernel.template Run<64>();
}

template <typename Kernel>
__attribute__((target("avx2,fma"))) void RunAvx2(const Kernel& kernel) {
  kernel.template Run<32>();
}
#endif

// Calls kernel.Run<bytes>(), which must be GRADKIT_INLINE, compiled for vectors of that size.
template <typename Kernel>
void RunVectorised(const Kernel& kernel) {
#if defined(__x86_64__)
  if (VectorBytes() == 64) return RunAvx512(kernel);
  if (VectorBytes() == 32) return RunAvx2(kernel);
#endif
  kernel.template Run<16>();  // SSE2 and NEON
}

}  // namespace gradkit
