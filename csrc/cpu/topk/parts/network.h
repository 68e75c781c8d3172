// Bitonic sorting networks over arrays of vectors: every lane is sorted at once, best first,
// with no branch on the data. Sizes are powers of two, and at least kRun.
#pragma once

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

// Sorts each run of `length` entries, given that each is bitonic.
template <class E>
void sort_bitonic(E* entries, int64_t size, int64_t length) {
  for (; length >= 8; length /= 8) halve<8>(entries, size, length);
  if (length == 4) halve<4>(entries, size, 4);
  if (length == 2) halve<2>(entries, size, 2);
}

template <class E>
void sort_entries(E* entries, int64_t size) {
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
    for (E* run = entries; run < entries + size; run += length) {
      for (int64_t i = 0; i < length / 2; ++i) E::order(run[i], run[length - 1 - i]);
    }
    sort_bitonic(entries, size, length / 2);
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
