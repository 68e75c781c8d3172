// The run-time choice of instruction set. This file is compiled for the baseline.
#include "cpu/api.h"

namespace gsl::cpu {

#define GSL_DECLARE(isa)        \
  namespace isa {               \
  extern const Kernels kernels; \
  }
GSL_DECLARE(baseline)
GSL_DECLARE(avx2)
GSL_DECLARE(avx512)
GSL_DECLARE(neon)

std::vector<const Kernels*> supported_kernels() {
#if defined(__aarch64__)
  return {&neon::kernels};
#else
  std::vector<const Kernels*> found{&baseline::kernels};
#if defined(__x86_64__)
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return found;
  found.push_back(&avx2::kernels);
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512vnni")) {
    found.push_back(&avx512::kernels);
  }
#endif
  return found;
#endif
}

}  // namespace gsl::cpu
