// The maths of a score, for the CPU and CUDA kernels:
//
//   value = f(scale·(pair(q, k) + u + v) + mask),    f(z) = z > 0 ? z : slope·z
//
// `V` is a scalar or, on the CPU, a vector of them.
#pragma once

#include "common/fields.h"

#ifdef __CUDACC__
#define GSL_INLINE __host__ __device__ __forceinline__
#else
#define GSL_INLINE inline __attribute__((always_inline))
#endif

namespace gsl {

// gsl_kernels/backends/contracts.py defines the pairs and the terms.
GSL_ENUM(Pair, kDot, kL2, kL1, kNone)
GSL_ENUM(Term, kCopy, kDifference, kSign, kDistance)
GSL_ENUM(Dtype, kFloat32, kFloat64, kFloat16, kBFloat16, kBool)

// Adds one feature to a pair's sum. `Math` supplies fma(a, b, c), fnma(a, b, c) = c - a·b and abs.
// l2 takes direct differences: the expanded form cancels for points far from the origin.
template <Pair P, class Math, class V>
GSL_INLINE V add_feature(V sum, V q, V k, V weight) {
  if constexpr (P == Pair::kDot) {
    return Math::fma(q, k, sum);
  } else if constexpr (P == Pair::kL2) {
    return Math::fnma(q - k, q - k, sum);
  } else {
    return Math::fma(Math::abs(q - k), weight, sum);
  }
}

// What an edge adds to its target, before the edge's weight. NaN passes through every term.
template <Term Kind, class Math, class V>
GSL_INLINE V edge_term(V target, V source) {
  if constexpr (Kind == Term::kCopy) {
    return source;
  } else {
    const V gap = target - source, zero{};
    if constexpr (Kind == Term::kDifference) return gap;
    if constexpr (Kind == Term::kDistance) return Math::abs(gap);
    if constexpr (Kind == Term::kSign) return gap > zero ? zero + 1 : gap < zero ? zero - 1 : gap;
  }
}

// A key's rank, by which it is selected, under a float mask. Without one the rank is `pair_and_v`.
template <class V>
GSL_INLINE V masked_rank(V pair_and_v, V scale, V mask) {
  return scale * pair_and_v + mask;
}

// The value of a kept key, from its rank.
template <class V, class T>
GSL_INLINE V final_value(V rank, V u, V scale, T slope, bool float_mask) {
  const V z = float_mask ? rank + scale * u : scale * (rank + u), zero{};
  return z <= zero ? (slope == 0 ? zero : z * slope) : z;
}

// Maps a float's bits to an unsigned integer in the same order, and back. Callers first turn -0
// into +0, so that the zeros tie, and NaN into the positive quiet one, so that it ranks first.
template <int Bits, class U>
GSL_INLINE U to_ordered(U bits) {
  const U sign = (U{} + 1) << (Bits - 1);
  return bits ^ (-(bits >> (Bits - 1)) | sign);
}

template <int Bits, class U>
GSL_INLINE U from_ordered(U ordered) {
  const U sign = (U{} + 1) << (Bits - 1);
  return ordered ^ (((ordered >> (Bits - 1)) - 1) | sign);
}

}  // namespace gsl
