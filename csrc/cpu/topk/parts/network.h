// Bitonic sorting networks over arrays of vectors: every lane is sorted at once, best first,
// with no branch on the data. Sizes are powers of two, and at least kRun.
#pragma once

#include "cpu/parallel.h"
#include "cpu/simd/vec.h"

namespace gsl::cpu::GSL_ISA {

constexpr int kRun = 8;  // entries that are handled in registers

constexpr int64_t network_size(int64_t entries) {
  int64_t size = kRun;
  while (size < entries) size *= 2;
  return size;
}

// Loads N entries, `stride` apart, lets `network` order them in registers, and stores them.
template <int N, class E, class Network>
GSL_INLINE void in_registers(E* entries, int64_t stride, Network network) {
  E e[N];
  GSL_UNROLL
  for (int i = 0; i < N; ++i) e[i] = entries[i * stride];
  network(e);
  GSL_UNROLL
  for (int i = 0; i < N; ++i) entries[i * stride] = e[i];
}

// Runs log₂N stages of a bitonic merge on each run of `length` entries, in one pass over memory.
template <int N, class E>
GSL_INLINE void halve(E* entries, int64_t size, int64_t length) {
  for (int64_t base = 0; base < size; base += length) {
    for (int64_t at = base; at < base + length / N; ++at) {
      in_registers<N>(entries + at, length / N, [](E* e) __attribute__((always_inline)) {
        GSL_UNROLL
        for (int stage = 1; stage <= __builtin_ctz(N); ++stage) {
          GSL_UNROLL
          for (int i = 0; i < N; ++i) {
            if (!(i & N >> stage)) E::order(e[i], e[i | N >> stage]);
          }
        }
      });
    }
  }
}

constexpr int64_t kCachedEntries = 256;  // larger sorts go depth first, to work in cache

// Sorts each run of `length` entries, given that each is bitonic.
template <class E>
void sort_bitonic(E* entries, int64_t size, int64_t length) {
  if (length > kCachedEntries) {
    halve<8>(entries, size, length);
    for (int64_t at = 0; at < size; at += length / 8) {
      sort_bitonic(entries + at, length / 8, length / 8);
    }
    return;
  }
  for (; length >= 8; length /= 8) halve<8>(entries, size, length);
  if (length == 4) halve<4>(entries, size, 4);
  if (length == 2) halve<2>(entries, size, 2);
}

// Turns the sorted runs that end and start at `middle` into bitonic ones, the better entries in
// the first. The second has `count` entries, and is no longer than the first.
template <class E>
GSL_INLINE void fold(E* middle, int64_t count) {
  for (int64_t i = 0; i < count; ++i) E::order(middle[-1 - i], middle[i]);
}

// Sorts `count` entries, which empty ones must follow up to `network_size(count)`.
template <class E>
void sort_entries(E* entries, int64_t count) {
  const int64_t size = network_size(count), half = size / 2;
  if (size > kCachedEntries || size - count >= kRun) {
    const int64_t rest = network_size(count - half);
    sort_entries(entries, half);
    sort_entries(entries + half, count - half);
    fold(entries + half, count - half);
    sort_bitonic(entries, half, half);
    return sort_bitonic(entries + half, rest, rest);
  }
  for (int64_t base = 0; base < size; base += kRun) {
    in_registers<kRun>(entries + base, 1, [](E* e) __attribute__((always_inline)) {
      constexpr int pairs[19][2] = {{0, 2}, {1, 3}, {4, 6}, {5, 7}, {0, 4}, {1, 5}, {2, 6},
                                    {3, 7}, {0, 1}, {2, 3}, {4, 5}, {6, 7}, {2, 4}, {3, 5},
                                    {1, 4}, {3, 6}, {1, 2}, {3, 4}, {5, 6}};
      GSL_UNROLL
      for (int i = 0; i < 19; ++i) E::order(e[pairs[i][0]], e[pairs[i][1]]);
    });
  }
  for (int64_t length = 2 * kRun; length <= size; length *= 2) {
    for (int64_t at = length / 2; at < size; at += length) fold(entries + at, length / 2);
    sort_bitonic(entries, size, length / 2);
  }
}

// An entry as vectors of `E::Word`s, one word in each lane.
template <class E>
struct Words {
  using Word = typename E::Word;
  static constexpr int kWidth = kLanes<Word>, kVectors = sizeof(E) / kBytes;

  static GSL_INLINE void copy(const E& from, int from_lane, E& to, int to_lane) {
    for (int v = 0; v < kVectors; ++v) {
      reinterpret_cast<Word*>(&to)[v * kWidth + to_lane] =
          reinterpret_cast<const Word*>(&from)[v * kWidth + from_lane];
    }
  }

  template <class From>
  static GSL_INLINE E shuffled(const E& a, const E& b) {
    E out;
    for (int v = 0; v < kVectors; ++v) {
      reinterpret_cast<Vec<Word>*>(&out)[v] = shuffle<From>(
          reinterpret_cast<const Vec<Word>*>(&a)[v], reinterpret_cast<const Vec<Word>*>(&b)[v]);
    }
    return out;
  }

  // Orders each lane i of `a` with lane `i ^ Mask` of `b`. The lower lane gets the better entry.
  template <int Mask>
  static GSL_INLINE void order_across(E& a, E& b) {
    using Sides = Blend<(Mask & (Mask - 1)) ? (Mask + 1) / 2 : Mask>;  // by the highest bit
    E high = a, low = shuffled<Swap<Mask>>(b, b);
    E::order(high, low);
    const E other = shuffled<Sides>(low, high);
    a = shuffled<Sides>(high, low);
    b = shuffled<Swap<Mask>>(other, other);
  }
};

// Takes `size` entries whose lanes are sorted, to one sequence that runs down each lane in turn.
template <class E, int Lanes = 2>
void merge_lanes(E* entries, int64_t size) {
  using W = Words<E>;
  for (int64_t i = 0; i < size / 2; ++i) {
    W::template order_across<Lanes - 1>(entries[i], entries[size - 1 - i]);
  }
  for (E* e = entries; e < entries + size; ++e) {
    if constexpr (Lanes >= 16) W::template order_across<4>(*e, *e);
    if constexpr (Lanes >= 8) W::template order_across<2>(*e, *e);
    if constexpr (Lanes >= 4) W::template order_across<1>(*e, *e);
  }
  sort_bitonic(entries, size, size);
  if constexpr (Lanes < W::kWidth) merge_lanes<E, 2 * Lanes>(entries, size);
}

// `sort_entries` for the first `lanes` lanes alone. If they are few and long, each is spread over
// all the lanes in turn, so that none idles.
template <class E>
void sort_lanes(E* entries, int64_t count, int lanes) {
  constexpr int L = Words<E>::kWidth;
  if (2 * lanes > L || count < 16 * L) return sort_entries(entries, count);
  const int64_t size = network_size(count) / L;
  const Buffer<E> spread(size);
  for (int lane = 0; lane < lanes; ++lane) {
    for (int64_t i = 0; i < size; ++i) {
      for (int to = 0; to < L; ++to) Words<E>::copy(entries[i * L + to], lane, spread[i], to);
    }
    sort_entries(spread.data(), ceil_div(count, L));
    merge_lanes(spread.data(), size);
    for (int from = 0; from < L; ++from) {
      for (int64_t i = 0; i < size; ++i)
        Words<E>::copy(spread[i], from, entries[from * size + i], lane);
    }
  }
}

// Leaves in `list` the best `size` of two sorted arrays; `count <= size`.
template <class E>
void merge_entries(E* list, int64_t size, const E* others, int64_t count) {
  for (int64_t i = 0; i < count; ++i) {
    E other = others[i];
    E::order(list[size - 1 - i], other);
  }
  sort_bitonic(list, size, size);
}

}  // namespace gsl::cpu::GSL_ISA
