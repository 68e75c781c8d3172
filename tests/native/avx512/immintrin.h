// Stands in for the compiler's <immintrin.h>, so that the AVX-512 kernels run on a CPU with AVX2.
// SIMDe implements the intrinsics, and the compiler splits its own 64-byte vector types. An
// intrinsic that is neither in SIMDe nor here fails to compile.
#pragma once
#pragma GCC system_header

#include_next <immintrin.h>

#define SIMDE_ENABLE_NATIVE_ALIASES
#define SIMDE_NO_INLINE  // inlined into unrolled tiles, they take minutes to compile
#include <simde/x86/avx512.h>

// Three that SIMDe 0.7.4 lacks. Like the instructions, they touch no memory outside the mask.
namespace emulated {

[[gnu::noinline]] inline __m512i maskz_loadu_epi32(__mmask16 on, const void* from) {
  __v16si v{};
  for (int i = 0; i < 16; ++i) {
    if (on >> i & 1) v[i] = static_cast<const int*>(from)[i];
  }
  return __m512i(v);
}

[[gnu::noinline]] inline void mask_storeu_epi32(void* to, __mmask16 on, __m512i v) {
  for (int i = 0; i < 16; ++i) {
    if (on >> i & 1) static_cast<int*>(to)[i] = __v16si(v)[i];
  }
}

}  // namespace emulated

#undef _mm512_maskz_loadu_epi32
#undef _mm512_mask_storeu_epi32
#undef _mm512_mask_cmp_ps_mask
#define _mm512_maskz_loadu_epi32 emulated::maskz_loadu_epi32
#define _mm512_mask_storeu_epi32 emulated::mask_storeu_epi32
#define _mm512_mask_cmp_ps_mask(on, a, b, how) ((on) & _mm512_cmp_ps_mask(a, b, how))

// The kernels' one assembly statement, which is `vpdpwssd` in add_int16_products.
#define asm(...) sum = Vec<int32_t>(_mm512_dpwssd_epi32(__m512i(sum), __m512i(a), __m512i(b)))

// Only now, or SIMDe would use the real instructions.
#define __AVX512F__ 1
