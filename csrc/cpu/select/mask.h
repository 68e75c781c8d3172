// Reads a block of the attention mask in place, whatever its dtype and strides.
#pragma once

#include "cpu/select/group.h"

namespace gsl::cpu::GSL_ISA {

GSL_INLINE float float_from_bits(uint32_t bits) {
  float x;
  std::memcpy(&x, &bits, 4);
  return x;
}

GSL_INLINE float from_bfloat16(uint16_t bits) { return float_from_bits(uint32_t(bits) << 16); }

GSL_INLINE float from_float16(uint16_t bits) {
  const uint32_t sign = uint32_t(bits & 0x8000) << 16, rest = uint32_t(bits & 0x7FFF) << 13;
  // The factor is the gap between the two formats' exponent biases; infinity and NaN keep theirs.
  return float_from_bits(sign | rest | (rest >= 0x0F800000 ? 0x7F800000 : 0)) * 0x1p112f;
}

// The mask of a group against `keys` keys from `first`, as numbers to add: False is -inf.
template <class T>
void load_mask(const SelectJob& job, const Group<T>& group, int64_t first, int keys, Vec<T>* out) {
  constexpr int W = kLanes<T>;
  const int distinct = job.mask_row_stride ? group.size : 1;
  T numbers[W][kBlock];
  const auto read = [&](auto* mask, auto convert) {
    const int64_t stride = job.mask_key_stride;
    mask += job.mask_offsets[group.head] + first * stride;
    for (int lane = 0; lane < distinct; ++lane) {
      const auto* row = mask + job.row(group.query[lane]) * job.mask_row_stride;
      if (stride == 1) {
        for (int j = 0; j < keys; ++j) numbers[lane][j] = convert(row[j]);
      } else {
        for (int j = 0; j < keys; ++j) numbers[lane][j] = convert(row[j * stride]);
      }
    }
  };
  const auto same = [](auto x) { return x; };
  switch (job.mask_dtype) {
    case Dtype::kBool:
      read(static_cast<const uint8_t*>(job.mask),
           [](uint8_t on) { return on ? 0 : -kInfinity<T>; });
      break;
    case Dtype::kFloat16:
      read(static_cast<const uint16_t*>(job.mask), [](uint16_t x) { return from_float16(x); });
      break;
    case Dtype::kBFloat16:
      read(static_cast<const uint16_t*>(job.mask), [](uint16_t x) { return from_bfloat16(x); });
      break;
    case Dtype::kFloat32:
      read(static_cast<const float*>(job.mask), same);
      break;
    case Dtype::kFloat64:
      read(static_cast<const double*>(job.mask), same);
  }
  const T* rows[W];
  for (int lane = 0; lane < W; ++lane) rows[lane] = numbers[std::min(lane, distinct - 1)];
  pack_panel(rows, keys, out);
}

}  // namespace gsl::cpu::GSL_ISA
