// Rows of float32, float16 or bfloat16 features, read and written as float32.
#pragma once

#include "cuda/device.h"

namespace gsl::cuda {

struct Half {
  uint16_t bits;
};
struct BFloat16 {
  uint16_t bits;
};

__device__ __forceinline__ float widen(float x) { return x; }
__device__ __forceinline__ float widen(Half x) { return half_to_float(x.bits); }
__device__ __forceinline__ float widen(BFloat16 x) {
  return __uint_as_float(static_cast<uint32_t>(x.bits) << 16);
}

// These round to the nearest.
__device__ __forceinline__ void narrow(float& to, float x) { to = x; }
__device__ __forceinline__ void narrow(Half& to, float x) { to.bits = float_to_half(x); }
__device__ __forceinline__ void narrow(BFloat16& to, float x) {
  const uint32_t bits = __float_as_uint(x);
  to.bits = x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

// `N` features that one instruction loads.
template <class T, int N>
struct alignas(sizeof(T) * N) Packet {
  T at[N];
};

// Whether each row of `d` features from `base` starts on a packet's boundary.
template <class T, int N>
GSL_INLINE bool holds_packets(const void* base, int64_t d) {
  return d % N == 0 && reinterpret_cast<uintptr_t>(base) % sizeof(Packet<T, N>) == 0;
}

struct Math {
  static GSL_INLINE float fma(float a, float b, float c) { return fmaf(a, b, c); }
  static GSL_INLINE float fnma(float a, float b, float c) { return fmaf(-a, b, c); }
  static GSL_INLINE float abs(float a) { return fabsf(a); }
};

template <Pair P, class T, int N>
__device__ __forceinline__ float sum_features(const T* query, const T* key, int d) {
  float sum = 0;
#pragma unroll 2
  for (int i = 0; i < d / N; ++i) {
    const auto q = reinterpret_cast<const Packet<T, N>*>(query)[i];
    const auto k = reinterpret_cast<const Packet<T, N>*>(key)[i];
#pragma unroll
    for (int j = 0; j < N; ++j)
      sum = add_feature<P, Math>(sum, widen(q.at[j]), widen(k.at[j]), 0.f);
  }
  return sum;
}

// For a row of each of two matrices with `d` features.
template <Pair P, class T>
__device__ __forceinline__ float pair_of(const void* queries, int64_t query, const void* keys,
                                         int64_t key, int64_t d) {
  constexpr int N = 16 / sizeof(T);
  const T* q = static_cast<const T*>(queries) + query * d;
  const T* k = static_cast<const T*>(keys) + key * d;
  return holds_packets<T, N>(queries, d) && holds_packets<T, N>(keys, d)
             ? sum_features<P, T, N>(q, k, static_cast<int>(d))
             : sum_features<P, T, 1>(q, k, static_cast<int>(d));
}

template <class T>
__device__ __forceinline__ float pair_of(const SelectJob& job, int64_t query, int64_t key) {
  return job.pair == Pair::kDot ? pair_of<Pair::kDot, T>(job.query, query, job.key, key, job.d)
                                : pair_of<Pair::kL2, T>(job.query, query, job.key, key, job.d);
}

// pair + v for two flat rows. One thread sums the features in order, so equal rows tie.
__device__ __forceinline__ float exact_rank(const SelectJob& job, int64_t query, int64_t key) {
  const float pair = job.dtype == Dtype::kFloat32   ? pair_of<float>(job, query, key)
                     : job.dtype == Dtype::kFloat16 ? pair_of<Half>(job, query, key)
                                                    : pair_of<BFloat16>(job, query, key);
  return job.key_bias ? pair + job.key_bias[key] : pair;
}

}  // namespace gsl::cuda
