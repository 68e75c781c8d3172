// Inner products against rows that are mostly zeros, at a cost that follows the non-zeros.
//
// Adding q·0 changes no sum while q is finite, so these are the bits of the dense tile.
#pragma once

#include <numeric>

#include "cpu/parallel.h"
#include "cpu/tile.h"

namespace gsl::cpu::GSL_ISA {

// Compressed rows, with ascending columns in each.
template <class T>
struct SparseRows {
  const int64_t* starts;
  const int64_t* columns;
  const T* values;
};

// The compressed copy of a dense matrix.
template <class T>
class Compressed {
 public:
  Compressed(const T* dense, int64_t rows, int64_t dim, const Runtime& runtime)
      : starts_(rows + 1) {
    const auto for_nonzeros = [&](auto begin_row, auto use) {
      parallel_ranges(runtime, rows, 20 + dim / 4.0, [&](int64_t begin, int64_t end) {
        for (int64_t i = begin; i < end; ++i) {
          int64_t at = begin_row(i);
          along_row<T>(dim, [&](int64_t t, auto get, auto) {
            use(i, t, lane_bits(get(dense + i * dim) != 0), at);
          });
        }
      });
    };
    starts_[0] = 0;
    for_nonzeros([](int64_t) { return 0; },
                 [&](int64_t i, int64_t, uint32_t lanes, int64_t& count) {
                   starts_[i + 1] = count += __builtin_popcount(lanes);
                 });
    std::partial_sum(&starts_[0], &starts_[rows] + 1, &starts_[0]);
    // A sample can mislead, and the copy must not outgrow the matrix.
    if (starts_[rows] > rows * dim / 4) return;
    columns_.reserve(starts_[rows]);
    values_.reserve(starts_[rows]);
    for_nonzeros([&](int64_t i) { return starts_[i]; },
                 [&](int64_t i, int64_t t, uint32_t lanes, int64_t& at) {
                   for (; lanes; lanes &= lanes - 1, ++at) {
                     columns_[at] = t + __builtin_ctz(lanes);
                     values_[at] = dense[i * dim + columns_[at]];
                   }
                 });
  }

  // False if the matrix was not sparse after all.
  bool made() const { return values_.data(); }
  SparseRows<T> rows() const { return {starts_.data(), columns_.data(), values_.data()}; }

 private:
  Buffer<int64_t> starts_, columns_;
  Buffer<T> values_;
};

template <int Groups, class T>
void score_sparse_tiles(const Block<T>& block, const SparseRows<T>& keys, int64_t first) {
  for (int j = 0; j < block.keys; ++j) {
    Vec<T> sum[Groups] = {};
    for (int64_t at = keys.starts[first + j]; at < keys.starts[first + j + 1]; ++at) {
      const Vec<T>*query = block.panels + keys.columns[at], value = splat(keys.values[at]);
      GSL_UNROLL
      for (int g = 0; g < Groups; ++g)
        sum[g] = Math::fma(query[g * block.panel_stride], value, sum[g]);
    }
    GSL_UNROLL
    for (int g = 0; g < Groups; ++g) block.out[g * kBlock + j] = sum[g];
  }
}

// `score_block` for the inner product, with the keys from row `first` in place of `block.key`.
template <class T>
void score_sparse_block(const Block<T>& block, const SparseRows<T>& keys, int64_t first) {
  for_tile_shapes(block, [&](auto groups, const Block<T>& part) {
    score_sparse_tiles<groups()>(part, keys, first);
  });
}

}  // namespace gsl::cpu::GSL_ISA
