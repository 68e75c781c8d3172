// A vector of (score, index) entries whose order is the order of selection: the higher score
// first, NaN above all, the lower index on a tie. Index -1 is the empty entry, last of all.
#pragma once

#include "cpu/simd/vec.h"

namespace gsl::cpu::GSL_ISA {

// One score and one key index for each query of a group.
template <class T>
struct Slot {
  Vec<T> score;
  IntVec<T> index;
};

template <class T, class U = Vec<std::make_unsigned_t<Int<T>>>>
GSL_INLINE U ordered_scores(const Slot<T>& slot) {
  const Vec<T> score = slot.score == slot.score ? slot.score + T(0) : splat(kNaN<T>);
  return slot.index < 0 ? U{} : to_ordered<8 * sizeof(T)>(U(score));
}

template <class T>
struct Entry;

// One 64-bit word: the score's ordered bits, then 31 bits of the index's complement. Read as a
// double it is positive and finite, so a floating-point min and max sort two entries on
// instruction sets that have neither for int64.
template <>
struct Entry<float> {
  static constexpr int kParts = 2;  // vectors of entries for one slot
  using Word = std::conditional_t<kBytes == 64, int64_t, double>;
  Vec<Word> bits;

  static GSL_INLINE void order(Entry& high, Entry& low) {
    const auto a = high.bits, b = low.bits;
    high.bits = larger(a, b);
    low.bits = smaller(a, b);
  }

  // The even lanes go to one part and the odd lanes to the other, which needs no shuffle.
  static GSL_INLINE void pack(const Slot<float>& slot, Entry* to, int64_t stride) {
    const auto score = Vec<uint64_t>(ordered_scores(slot));
    const auto index = Vec<uint64_t>(Vec<uint32_t>(~slot.index) << 1);
    constexpr uint64_t low = 0xFFFFFFFF;
    to[0].bits = decltype(bits)((score << 32 | (index & low)) >> 1);
    to[stride].bits = decltype(bits)(((score & ~low) | index >> 32) >> 1);
  }

  static GSL_INLINE Slot<float> unpack(const Entry* from, int64_t stride) {
    const auto even = Vec<uint64_t>(from[0].bits) << 1, odd = Vec<uint64_t>(from[stride].bits) << 1;
    constexpr uint64_t low = 0xFFFFFFFF;
    const auto score = Vec<uint32_t>(even >> 32 | (odd & ~low));
    const auto index = Vec<int32_t>(~Vec<uint32_t>((even & low) | odd << 32) >> 1);
    return {Vec<float>(from_ordered<32>(score)), score == 0 ? splat(-1) : index};
  }
};

template <>
struct Entry<double> {
  static constexpr int kParts = 1;
  using Word = int64_t;
  Vec<uint64_t> score;
  Vec<int64_t> index;

  static GSL_INLINE void order(Entry& high, Entry& low) {
    const Entry a = high, b = low;
    const auto swap = (b.score > a.score) | ((b.score == a.score) & (b.index < a.index));
    high = {swap ? b.score : a.score, swap ? b.index : a.index};
    low = {swap ? a.score : b.score, swap ? a.index : b.index};
  }

  static GSL_INLINE void pack(const Slot<double>& slot, Entry* to, int64_t) {
    *to = {ordered_scores(slot), slot.index};
  }

  static GSL_INLINE Slot<double> unpack(const Entry* from, int64_t) {
    return {Vec<double>(from_ordered<64>(from->score)),
            from->score == 0 ? splat<int64_t>(-1) : from->index};
  }
};

}  // namespace gsl::cpu::GSL_ISA
