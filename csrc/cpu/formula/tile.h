// The tile that holds a step's values, and the opcodes that work entry by entry.
//
// As in simd/pairs.h, rows lie in the lanes. A tile is a *strip* of kTileGroups groups of rows,
// by kKeys columns.
#pragma once

#include "cpu/api.h"
#include "cpu/simd/pairs.h"

namespace gsl::cpu::GSL_ISA::formula {

constexpr int G = kTileGroups;
constexpr int kKeys = 48;  // columns in a tile: few, so that a program's tiles stay in L1

constexpr int kSide = 192;  // of a symmetric sweep's square blocks: whole tiles and strips

// A block above the diagonal writes its symmetric scores, transposed, for the one below to read.
enum class Mirror { kNone, kWrite, kRead };

// The rows and columns of the current tile. Spare lanes repeat the last row, and write nothing.
struct Window {
  int64_t row, col;
  int rows, cols;
  int64_t first, last;  // the columns that the strip visits
  Mirror mirror;
  int64_t side;  // of the blocks that mirror each other

  int64_t row_of(int lane) const { return row + std::min(lane, rows - 1); }
};

// A stride is 0 along the direction in which the values do not change.
template <class T>
struct Tile {
  Vec<T>* data;
  int group_stride, col_stride;

  GSL_INLINE Vec<T>& operator()(int g, int j) const {
    return data[g * group_stride + j * col_stride];
  }
  GSL_INLINE T& entry(int lane, int j) const {
    return reinterpret_cast<T*>(&(*this)(lane / kLanes<T>, j))[lane % kLanes<T>];
  }
};

// An integer tile holds 32 bits in each lane: in its low half, where lanes are doubles.
using Bits = Vec<uint32_t>;

// 1 in the lanes whose low 32 bits are set in a comparison's result, else 0.
template <class T>
GSL_INLINE Vec<T> indicator(Vec<int32_t> on) {
  if constexpr (sizeof(T) == 4) {
    return on ? splat(T(1)) : Vec<T>{};
  } else {
    return (IntVec<T>(on) & 1) != 0 ? splat(T(1)) : Vec<T>{};
  }
}

// MurmurHash3's finaliser, as in gsl_kernels/backends/entrywise.py.
GSL_INLINE Bits mix(Bits x) {
  x = (x ^ (x >> 16)) * 0x85EBCA6Bu;
  x = (x ^ (x >> 13)) * 0xC2B2AE35u;
  return x ^ (x >> 16);
}

// `mul` gives 0 if either factor is 0, even against NaN. What is known of its first factor may
// spare it those checks.
enum class Factor { kAny, kMask /* 0 or 1 */, kOrdinary /* neither 0 nor infinite nor NaN */ };

// Calls `use` with that product, in its cheapest form for such a first factor.
template <class V, class Use>
GSL_INLINE void with_product(Factor first, Use use) {
  if (first == Factor::kMask) return use([](V a, V b) { return a != 0 ? b : V{}; });
  if (first == Factor::kOrdinary) return use([](V a, V b) { return a * b; });
  use([](V a, V b) { return (a != 0) & (b != 0) ? a * b : V{}; });
}

template <class T, class Compute>
GSL_INLINE void for_entries(const Tile<T> out, int cols, Compute compute) {
#pragma GCC unroll 2
  for (int j = 0; j < cols; ++j) {
    Vec<T> results[G];  // `out` may be an argument's tile, so the loads go first
    GSL_UNROLL
    for (int g = 0; g < G; ++g) results[g] = compute(g, j);
    GSL_UNROLL
    for (int g = 0; g < G; ++g) out(g, j) = results[g];
  }
}

// Runs an entry-by-entry step on the tiles a, b and c.
template <class T>
__attribute__((noinline)) void combine(const Step& step, Factor first, const Tile<T> out,
                                       const Tile<T> a, const Tile<T> b, const Tile<T> c,
                                       int cols) {
  using V = Vec<T>;
  const V number = splat(T(step.number)), zero{}, one = splat(T(1));
  switch (step.op) {
    case Op::kAdd:
      return for_entries(out, cols,
                         [=](int g, int j) { return Math::fma(b(g, j), number, a(g, j)); });
    case Op::kMul:
      return with_product<V>(first, [=](auto times) {
        for_entries(out, cols, [=](int g, int j) { return times(a(g, j), b(g, j)); });
      });
    case Op::kExp:
      return for_entries(out, cols, [=](int g, int j) { return exp_lanes(a(g, j)); });
    case Op::kAbove:
      return for_entries(out, cols, [=](int g, int j) { return a(g, j) <= b(g, j) ? zero : one; });
    case Op::kKept:
      return for_entries(out, cols, [=, level = uint32_t(step.number)](int g, int j) {
        return indicator<T>(mix(Bits(a(g, j)) + Bits(b(g, j))) >= level);
      });
    default:
      return for_entries(out, cols, [=](int g, int j) {
        return indicator<T>(Bits(a(g, j)) - Bits(b(g, j)) < Bits(c(g, j)));
      });
  }
}

}  // namespace gsl::cpu::GSL_ISA::formula
