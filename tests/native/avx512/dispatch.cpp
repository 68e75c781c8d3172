// In place of csrc/cpu/dispatch.cpp: the emulated kernels run on any CPU that has AVX2.
#include "cpu/api.h"
#include "cpu/simd/vec.h"

namespace gsl::cpu {

static_assert(avx512::kBytes == 64, "the stand-in for <immintrin.h> was not used");

extern "C" const Kernels avx512_kernels;

std::vector<const Kernels*> supported_kernels() { return {&avx512_kernels}; }

}  // namespace gsl::cpu
