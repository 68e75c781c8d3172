// What the dense and the sparse products share.
#pragma once

#include "cpu/vec.h"

namespace gsl::cpu::GSL_ISA {

constexpr int kWidest = 6;  // rows of kTileGroups vectors that fit the registers

// Calls `use` with a width from 1 to kWidest as a compile-time constant.
template <int Width = kWidest, class Use>
GSL_INLINE void for_width(int width, Use use) {
  if constexpr (Width > 1) {
    if (width < Width) return for_width<Width - 1>(width, use);
  }
  use(std::integral_constant<int, Width>());
}

// Whether no value is NaN, or larger in size than `limit`.
template <class T>
bool all_within(const T* x, int64_t size, T limit) {
  IntVec<T> bad{};
  along_row<T>(size, [&](int64_t, auto get, auto) { bad |= ~(Math::abs(get(x)) <= limit); });
  return !lane_bits(bad);
}

}  // namespace gsl::cpu::GSL_ISA
