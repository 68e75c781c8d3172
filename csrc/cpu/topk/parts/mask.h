// Reads a block of the attention mask in place, whatever its dtype and strides.
#pragma once

#include "cpu/topk/parts/group.h"

namespace gsl::cpu::GSL_ISA {

GSL_INLINE float from_bfloat16(uint16_t bits) { return bit_cast<float>(uint32_t(bits) << 16); }

GSL_INLINE float from_float16(uint16_t bits) {
  const uint32_t sign = uint32_t(bits & 0x8000) << 16, rest = uint32_t(bits & 0x7FFF) << 13;
  // The factor is the gap between the two formats' exponent biases; infinity and NaN keep theirs.
  return bit_cast<float>(sign | rest | (rest >= 0x0F800000 ? 0x7F800000 : 0)) * 0x1p112f;
}

// The mask of a group against `keys` keys from `first`, as numbers to add: False is -inf.
template <class T>
void load_mask(const SelectJob& job, const Group<T>& group, int64_t first, int keys, Vec<T>* out) {
  constexpr int W = kLanes<T>;
  const int distinct = job.mask.row_stride ? group.size : 1;
  T numbers[W][kBlock];
  // `stored` is a value of the type that the mask stores.
  const auto read = [&](auto stored, auto convert) {
    const int64_t stride = job.mask.key_stride;
    const auto* mask = static_cast<const decltype(stored)*>(job.mask.data);
    mask += job.mask.offsets[group.head] + first * stride;
    for (int lane = 0; lane < distinct; ++lane) {
      const auto* row = mask + job.row(group.query[lane]) * job.mask.row_stride;
      for (int j = 0; j < keys; ++j) numbers[lane][j] = convert(row[j * stride]);
    }
  };
  const auto same = [](auto x) { return x; };
  const Dtype dtype = job.mask.dtype;
  if (dtype == Dtype::kBool) read(uint8_t{}, [](uint8_t on) { return on ? 0 : -kInfinity<T>; });
  if (dtype == Dtype::kFloat16) read(uint16_t{}, [](uint16_t x) { return from_float16(x); });
  if (dtype == Dtype::kBFloat16) read(uint16_t{}, [](uint16_t x) { return from_bfloat16(x); });
  if (dtype == Dtype::kFloat32) read(float{}, same);
  if (dtype == Dtype::kFloat64) read(double{}, same);
  const T* rows[W];
  for (int lane = 0; lane < W; ++lane) rows[lane] = numbers[std::min(lane, distinct - 1)];
  pack_panel(rows, keys, out);
}

}  // namespace gsl::cpu::GSL_ISA
