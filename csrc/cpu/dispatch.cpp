// The run-time choice of instruction set. This file is compiled for the baseline.
#include "cpu/api.h"

namespace gsl::cpu {

// From kernels.cpp. Only those that CMakeLists.txt built exist.
extern "C" const Kernels baseline_kernels, avx2_kernels, avx512_kernels, neon_kernels;

std::vector<const Kernels*> supported_kernels() {
#if defined(__aarch64__)
  return {&neon_kernels};
#else
  std::vector<const Kernels*> found{&baseline_kernels};
#if defined(GSL_HAS_avx2)
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return found;
  found.push_back(&avx2_kernels);
#endif
#if defined(GSL_HAS_avx512)
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512vnni")) {
    found.push_back(&avx512_kernels);
  }
#endif
  return found;
#endif
}

}  // namespace gsl::cpu
