// Attention's output, summed while a group's weights are in cache, so that the kept edges need not
// be written. It adds in the order of edges/sum.h, and so has its bits.
#pragma once

#include "cpu/edges/batches.h"
#include "cpu/topk/parts/entry.h"

namespace gsl::cpu::GSL_ISA {

// Adds `weight[r]·value[index[r]]` to N vectors of `out`, the last of which has `rest` lanes.
// `index` has kAhead more entries, for prefetching.
template <class T, int N>
__attribute__((noinline)) void add_values(const T* weight, const Int<T>* index, int count,
                                          const T* value, int64_t dim, int rest, T* out) {
  RowSum<T, N> sum(out, rest);
  for (int r = 0; r < count; ++r) {
    prefetch_row(value + index[r + kAhead] * dim, N * kLanes<T>);
    const T* row = value + index[r] * dim;
    sum.add(weight[r], [&](int v) { return sum.get(row, v); });
  }
  sum.put(out);
}

// Fills `out[lane]`, for the first `lanes` lanes, from k slots of weights and rows of `value`.
template <class T>
void sum_values(const Slot<T>* slots, int64_t k, int lanes, const T* value, int64_t dim,
                T* const* out) {
  constexpr int W = kLanes<T>, kSlots = 128, kVectors = 8;
  T weight[W][kSlots];
  Int<T> index[W][kSlots + kAhead] = {};
  for (int lane = 0; lane < lanes; ++lane) std::fill_n(out[lane], dim, T(0));
  for (int64_t first = 0; first < k; first += kSlots) {
    const int size = std::min<int64_t>(kSlots, k - first);
    IntVec<T> count{};  // padding comes last
    for (int r = 0; r < size; ++r) count -= slots[first + r].index >= 0;
    for (int r = 0; r < size; r += W) {
      const auto slot = [&](int i) -> const Slot<T>& {
        return slots[first + std::min(r + i, size - 1)];
      };
      Vec<T> weights[W];
      load_transposed(weights, [&](int i) { return slot(i).score; });
      for (int lane = 0; lane < W; ++lane) store(weight[lane] + r, weights[lane]);
      IntVec<T> indices[W];
      load_transposed(indices, [&](int i) { return slot(i).index; });
      for (int lane = 0; lane < W; ++lane) store(index[lane] + r, indices[lane]);
    }
    for (int lane = 0; lane < lanes; ++lane) {
      for (int64_t t = 0; t < dim; t += kVectors * W) {
        const int features = std::min<int64_t>(dim - t, kVectors * W);
        for_width<kVectors>(ceil_div(features, W), [&](auto n) {
          add_values<T, n()>(weight[lane], index[lane], count[lane], value + t, dim,
                             features - (n() - 1) * W, out[lane] + t);
        });
      }
    }
  }
}

}  // namespace gsl::cpu::GSL_ISA
