// Vectors for each instruction set: the compiler's vector types, and the few operations they lack.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <type_traits>
#include <utility>

#include "common/score.h"

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define GSL_UNROLL _Pragma("GCC unroll 32")

namespace gsl::cpu::GSL_ISA {

#if defined(__AVX512F__)
constexpr int kBytes = 64, kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kBytes = 32, kRegisters = 16;
#elif defined(__aarch64__)
constexpr int kBytes = 16, kRegisters = 32;
#else
constexpr int kBytes = 16, kRegisters = 16;
#endif

template <class T, int Bytes>
struct VectorOf {
  typedef T type __attribute__((vector_size(Bytes)));
};
template <class T, int Bytes = kBytes>
using Vec = typename VectorOf<T, Bytes>::type;
template <class T>
using Int = std::conditional_t<sizeof(T) == 4, int32_t, int64_t>;
template <class T>
using IntVec = Vec<Int<T>>;
template <class V>
using Lane = std::decay_t<decltype(std::declval<V>()[0])>;

template <class T>
constexpr int kLanes = kBytes / sizeof(T);
template <class T>
constexpr T kInfinity = std::numeric_limits<T>::infinity();
template <class T>
constexpr T kNaN = std::numeric_limits<T>::quiet_NaN();

template <class To, class From>
GSL_INLINE To bit_cast(From from) {
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

// `x` in every lane.
template <class T>
GSL_INLINE Vec<T> splat(T x) {
  return x - Vec<T>{};
}

template <class T>
GSL_INLINE Vec<T> load(const T* from) {
  Vec<T> v;
  std::memcpy(&v, from, kBytes);
  return v;
}

// A vector of 16 bytes from each of `from(0)`, `from(1)`, ...
template <class T, class From>
GSL_INLINE Vec<T> load_pieces(From from) {
#if defined(__AVX2__)
  const auto piece = [&](int i) { return _mm_loadu_ps(reinterpret_cast<const float*>(from(i))); };
#endif
#if defined(__AVX512F__)
  __m512 v = _mm512_insertf32x4(_mm512_castps128_ps512(piece(0)), piece(1), 1);
  return Vec<T>(_mm512_insertf32x4(_mm512_insertf32x4(v, piece(2), 2), piece(3), 3));
#elif defined(__AVX2__)
  return Vec<T>(_mm256_insertf128_ps(_mm256_castps128_ps256(piece(0)), piece(1), 1));
#else
  return load<T>(from(0));
#endif
}

template <class T>
GSL_INLINE void store(T* to, Vec<T> v) {
  std::memcpy(to, &v, kBytes);
}

template <class T>
GSL_INLINE IntVec<T> lane_numbers() {
  IntVec<T> v{};
  GSL_UNROLL
  for (int i = 0; i < kLanes<T>; ++i) v[i] = i;
  return v;
}

template <class T, class Value, size_t... I>
GSL_INLINE Vec<T> from_lanes(Value value, std::index_sequence<I...>) {
  return Vec<T>{T(value(I))...};
}

// The vector whose lane i is `value(i)`.
template <class T, class Value>
GSL_INLINE Vec<T> from_lanes(Value value) {
  return from_lanes<T>(value, std::make_index_sequence<kLanes<T>>());
}

// The first `count` lanes from memory and zeros in the others. Nothing past them is touched.
template <class T>
GSL_INLINE Vec<T> load_first(const T* from, int count) {
#if defined(__AVX512F__)
  return Vec<T>(_mm512_maskz_loadu_epi32((1u << count * (sizeof(T) / 4)) - 1, from));
#elif defined(__AVX2__)
  const auto on = __m256i(lane_numbers<T>() < count);
  return Vec<T>(_mm256_maskload_epi32(reinterpret_cast<const int*>(from), on));
#else
  Vec<T> v{};
  GSL_UNROLL
  for (int i = 0; i < kLanes<T>; ++i) v[i] = i < count ? from[i] : T(0);
  return v;
#endif
}

// Copies the first `bytes` of a value, a multiple of 4, in pieces of falling size.
template <class Value>
GSL_INLINE void copy_first(void* to, Value value, int bytes) {
  auto* out = static_cast<char*>(to);
  const auto* from = reinterpret_cast<const char*>(&value);
  GSL_UNROLL
  for (int piece = sizeof value; piece >= 4; piece /= 2) {
    if (!(bytes & piece)) continue;
    std::memcpy(out, from, piece);
    out += piece, from += piece;
  }
}

template <class T>
GSL_INLINE void store_first(T* to, Vec<T> v, int count) {
#if defined(__AVX512F__)
  _mm512_mask_storeu_epi32(to, (1u << count * (sizeof(T) / 4)) - 1, __m512i(v));
#else
  copy_first(to, v, count * sizeof(T));  // AVX2's masked store is slow on AMD
#endif
}

// Calls `step(t, get, put)` for each vector of a row of `dim` values: `get(row)` loads the one at
// t, padded with zeros, and `put(row, v)` stores it.
template <class T, class Step>
GSL_INLINE void along_row(int64_t dim, Step step) {
  int64_t t = 0;
  for (; t + kLanes<T> <= dim; t += kLanes<T>) {
    step(
        t, [t](const T* row) { return load(row + t); },
        [t](T* row, Vec<T> v) { store(row + t, v); });
  }
  if (const int rest = dim - t) {
    step(
        t, [=](const T* row) { return load_first(row + t, rest); },
        [=](T* row, Vec<T> v) { store_first(row + t, v, rest); });
  }
}

// Contraction is off in the build, so these are the only fused operations, and a sum's bits do
// not depend on how the compiler inlined it.
struct Math {
  using F = Vec<float>;
  using D = Vec<double>;
#if defined(__AVX512F__)
  static GSL_INLINE F fma(F a, F b, F c) { return _mm512_fmadd_ps(a, b, c); }
  static GSL_INLINE D fma(D a, D b, D c) { return _mm512_fmadd_pd(a, b, c); }
#elif defined(__AVX2__)
  static GSL_INLINE F fma(F a, F b, F c) { return _mm256_fmadd_ps(a, b, c); }
  static GSL_INLINE D fma(D a, D b, D c) { return _mm256_fmadd_pd(a, b, c); }
#elif defined(__aarch64__)
  static GSL_INLINE F fma(F a, F b, F c) { return vfmaq_f32(c, a, b); }
  static GSL_INLINE D fma(D a, D b, D c) { return vfmaq_f64(c, a, b); }
#else
  static GSL_INLINE F fma(F a, F b, F c) { return a * b + c; }
  static GSL_INLINE D fma(D a, D b, D c) { return a * b + c; }
#endif
  template <class V>
  static GSL_INLINE V fnma(V a, V b, V c) {
    return fma(-a, b, c);
  }
  template <class V>
  static GSL_INLINE V abs(V a) {
    return V(IntVec<Lane<V>>(a) & std::numeric_limits<Int<Lane<V>>>::max());
  }
};

// Lane-wise maximum and minimum, for values that are never NaN.
template <class V>
GSL_INLINE V larger(V a, V b) {
#if defined(__aarch64__)
  if constexpr (std::is_same_v<Lane<V>, double>) return vmaxq_f64(a, b);
#endif
  return a > b ? a : b;
}

template <class V>
GSL_INLINE V smaller(V a, V b) {
#if defined(__aarch64__)
  if constexpr (std::is_same_v<Lane<V>, double>) return vminq_f64(a, b);
#endif
  return a < b ? a : b;
}

// All ones in the lanes where a or b is NaN.
template <class V>
GSL_INLINE IntVec<Lane<V>> either_nan(V a, V b) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  if constexpr (sizeof(Lane<V>) == 4) return Vec<int32_t>(_mm256_cmp_ps(a, b, _CMP_UNORD_Q));
#endif
  return (a != a) | (b != b);
}

// One bit for each lane of a comparison's result.
template <class M>
GSL_INLINE uint32_t lane_bits(M on) {
  [[maybe_unused]] constexpr bool single = sizeof(Lane<M>) == 4;
#if defined(__AVX512F__)
  return single ? _mm512_movepi32_mask(__m512i(on)) : _mm512_movepi64_mask(__m512i(on));
#elif defined(__AVX2__)
  return single ? _mm256_movemask_ps(__m256(on)) : _mm256_movemask_pd(__m256d(on));
#elif defined(__x86_64__)
  return single ? _mm_movemask_ps(__m128(on)) : _mm_movemask_pd(__m128d(on));
#elif defined(__aarch64__)
  return vaddvq_u32(uint32x4_t(on) & (single ? uint32x4_t{1, 2, 4, 8} : uint32x4_t{1, 0, 2, 0}));
#else
  uint32_t bits = 0;
  for (int i = 0; i < kLanes<Lane<M>>; ++i) bits |= (on[i] & 1) << i;
  return bits;
#endif
}

// The same for a comparison of four lanes, whatever the width of a vector.
template <class M>
GSL_INLINE uint32_t bits_of_four(M on) {
#if defined(__x86_64__)
  if constexpr (sizeof on == 16) return _mm_movemask_ps(__m128(on));
#endif
  return (on[0] & 1) | (on[1] & 2) | (on[2] & 4) | (on[3] & 8);
}

// The lanes where `a <= b` is false: a is larger, or either is NaN.
template <class V>
GSL_INLINE uint32_t beats(V a, V b) {
#if defined(__AVX512F__)
  if constexpr (sizeof(Lane<V>) == 4)
    return _mm512_cmp_ps_mask(a, b, _CMP_NLE_UQ);
  else
    return _mm512_cmp_pd_mask(a, b, _CMP_NLE_UQ);
#else
  return lane_bits(a <= b) ^ ((1u << kLanes<Lane<V>>)-1);
#endif
}

// `beats(a(i), b(i))` for as many i as fill 64 bits, the first in the lowest.
template <class A, class B>
GSL_INLINE uint64_t each_beats(A a, B b) {
  constexpr int W = kLanes<Lane<decltype(a(0))>>;
#if defined(__AVX2__) && !defined(__AVX512F__)
  if constexpr (W == 8) {  // moving a mask out of a vector is slow, so four are packed into one
    const auto on = [&](int i) { return __m256i(a(i) <= b(i)); };
    const auto four = [&](int i) __attribute__((always_inline)) {
      const __m256i bytes = _mm256_packs_epi16(_mm256_packs_epi32(on(i), on(i + 1)),
                                               _mm256_packs_epi32(on(i + 2), on(i + 3)));
      const __m256i order = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7);
      return uint64_t{uint32_t(_mm256_movemask_epi8(_mm256_permutevar8x32_epi32(bytes, order)))};
    };
    return ~(four(0) | four(4) << 32);
  }
#endif
  uint64_t bits = 0;
  GSL_UNROLL
  for (int i = 0; i < 64 / W; ++i) bits |= uint64_t{beats(a(i), b(i))} << i * W;
  return bits;
}

// Whether no value is NaN, or larger in size than `limit`.
template <class T>
bool all_within(const T* x, int64_t size, T limit) {
  IntVec<T> bad{};
  along_row<T>(size, [&](int64_t, auto get, auto) { bad |= ~(Math::abs(get(x)) <= limit); });
  return !lane_bits(bad);
}

// Each 32-bit lane holds two int16 values; adds the two products to `sum`.
GSL_INLINE Vec<int32_t> add_int16_products(Vec<int32_t> sum, Vec<int32_t> a, Vec<int32_t> b) {
#if defined(__AVX512F__)
  // With the intrinsic, GCC 12 copies every accumulator between registers on every step.
  asm("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
#elif defined(__AVX2__)
  return sum + Vec<int32_t>(_mm256_madd_epi16(__m256i(a), __m256i(b)));
#elif defined(__x86_64__)
  return sum + Vec<int32_t>(_mm_madd_epi16(__m128i(a), __m128i(b)));
#else
  const auto low = [](Vec<int32_t> x) { return Vec<int32_t>(Vec<uint32_t>(x) << 16) >> 16; };
  return sum + low(a) * low(b) + (a >> 16) * (b >> 16);
#endif
}

// Only AVX2 gains from int8: with AVX-512's VNNI, int16 products are as fast.
#if defined(__AVX2__) && !defined(__AVX512F__)
#define GSL_INT8
// Each 16-bit lane of `a` holds two unsigned bytes and of `b` two signed; adds the two products.
GSL_INLINE Vec<uint16_t> add_int8_products(Vec<uint16_t> sum, Vec<int32_t> a, Vec<int32_t> b) {
  return sum + Vec<uint16_t>(_mm256_maddubs_epi16(__m256i(a), __m256i(b)));
}

// Each lane's lowest byte, in order.
GSL_INLINE int64_t lowest_bytes(Vec<int32_t> v) {
  const __m256i words = _mm256_shuffle_epi8(__m256i(v), __m256i(splat(0x0C080400)));
  const __m128i low = _mm256_castsi256_si128(words), high = _mm256_extracti128_si256(words, 1);
  return _mm_cvtsi128_si64(_mm_blend_epi32(low, high, 2));
}
#endif

// Only on x86 are int16 products faster than float32 ones.
#if defined(__x86_64__)
constexpr bool kFastInt16 = true;
#else
constexpr bool kFastInt16 = false;
#endif

// Lane i of the result is lane `From::of(i)` of a, followed by b.
template <class From, class V, size_t... I>
GSL_INLINE V shuffle(V a, V b, std::index_sequence<I...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, From::of(I, sizeof...(I))...);
#else
  return __builtin_shuffle(a, b, IntVec<Lane<V>>{From::of(I, sizeof...(I))...});
#endif
}

template <class From, class V>
GSL_INLINE V shuffle(V a, V b) {
  return shuffle<From>(a, b, std::make_index_sequence<kLanes<Lane<V>>>());
}

// For each two lanes whose numbers differ only in `Bit`: a's lower one, then b's lower one; or with
// `High`, their higher ones.
template <int Bit, bool High>
struct Interleave {
  static constexpr int of(int i, int lanes) { return (i & Bit ? lanes + i - Bit : i) + High * Bit; }
};

// Exchanges each two lanes of a whose numbers differ just in the bits of `Mask`.
template <int Mask>
struct Swap {
  static constexpr int of(int i, int) { return i ^ Mask; }
};

// The lanes of b whose numbers have `Bit`, and the others of a.
template <int Bit>
struct Blend {
  static constexpr int of(int i, int lanes) { return i & Bit ? lanes + i : i; }
};

// In each four lanes: the lower two of a and b in turn; or with `High`, the higher two.
template <bool High>
struct Zip {
  static constexpr int of(int i, int lanes) {
    return i % 2 * lanes + i / 4 * 4 + i % 4 / 2 + High * 2;
  }
};

// Transposes `Size` vectors in place, in squares of `Size` lanes.
template <class V, int Size = kLanes<Lane<V>>, int Bit = Size / 2>
GSL_INLINE void transpose(V* square) {
  // Two rounds of either shuffle transpose four floats, but a zip is one instruction.
  constexpr bool zip = sizeof(Lane<V>) == 4 && Bit <= 2;
  using Low = std::conditional_t<zip, Zip<false>, Interleave<Bit, false>>;
  using High = std::conditional_t<zip, Zip<true>, Interleave<Bit, true>>;
  GSL_UNROLL
  for (int i = 0; i < Size; ++i) {
    if (i & Bit) continue;
    const V a = square[i], b = square[i | Bit];
    square[i] = shuffle<Low>(a, b);
    square[i | Bit] = shuffle<High>(a, b);
  }
  if constexpr (Bit > 1) transpose<V, Size, Bit / 2>(square);
}

// Fills `square` with the transpose of the vectors `row(0)`, `row(1)`, ...
template <class V, int W, class Row>
GSL_INLINE void load_transposed(V (&square)[W], Row row) {
  GSL_UNROLL
  for (int i = 0; i < W; ++i) square[i] = row(i);
  transpose(square);
}

template <class V, class Join, int Bit = kLanes<Lane<V>> / 2>
GSL_INLINE Lane<V> fold_lanes(V v, Join join) {
  v = join(v, shuffle<Swap<Bit>>(v, v));
  if constexpr (Bit > 1) return fold_lanes<V, Join, Bit / 2>(v, join);
  return v[0];
}

// Lane i of the result is `fold_lanes(vectors[i], join)`. Overwrites the vectors.
template <class V, class Join, int Bit = kLanes<Lane<V>> / 2>
GSL_INLINE V fold_each(V* vectors, Join join) {
  GSL_UNROLL
  for (int i = 0; i < Bit; ++i) {
    const V a = vectors[i], b = vectors[i + Bit];
    vectors[i] = join(shuffle<Interleave<Bit, false>>(a, b), shuffle<Interleave<Bit, true>>(a, b));
  }
  if constexpr (Bit > 1) return fold_each<V, Join, Bit / 2>(vectors, join);
  return vectors[0];
}

template <class V>
GSL_INLINE V sum_each(V* vectors) {
  return fold_each(vectors, [](V a, V b) { return a + b; });
}

template <class V>
GSL_INLINE Lane<V> sum_lanes(V v) {
  return fold_lanes(v, [](V a, V b) { return a + b; });
}

template <class V>
GSL_INLINE Lane<V> max_lanes(V v) {
  return fold_lanes(v, [](V a, V b) { return larger(a, b); });
}

GSL_INLINE Vec<float> sqrt_lanes(Vec<float> x) {
  return from_lanes<float>([x](int i) { return std::sqrt(x[i]); });
}

// Rounds |x| < 2²² to the nearest integer, by adding a number so large that no fraction fits.
GSL_INLINE Vec<int32_t> round_to_int(Vec<float> x) {
  const Vec<float> shift = splat(0x1.8p23f);
  return Vec<int32_t>(Vec<uint32_t>(x + shift) - Vec<uint32_t>(shift));
}

// eˣ for x <= 0 or NaN, within two ulps; 0 below the normal range.
GSL_INLINE Vec<float> exp_lanes(Vec<float> x) {
  const auto tiny = x < -87.0f;
  x = tiny ? Vec<float>{} : x;
  const Vec<int32_t> power = round_to_int(x * 1.44269504f);
  const Vec<float> n = __builtin_convertvector(power, Vec<float>);
  const Vec<float> r = Math::fma(n, splat(2.12194440e-4f), Math::fnma(n, splat(0.693359375f), x));
  Vec<float> series = splat(1.0f / 5040);
  for (float c : {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f}) {
    series = Math::fma(series, r, splat(c));
  }
  return tiny ? Vec<float>{} : series * Vec<float>((Vec<uint32_t>(power) + 127) << 23);
}

inline Vec<double> exp_lanes(Vec<double> x) {
  for (int i = 0; i < kLanes<double>; ++i) x[i] = std::exp(x[i]);
  return x;
}

}  // namespace gsl::cpu::GSL_ISA
