// The nonzeros route, for dense keys that are mostly zeros, such as bags of words: inner products
// and l2 at a cost that follows the keys' non-zeros.
//
// Adding q·0 changes no sum while q is finite, so skipping the zeros keeps the exact scan's bits.
#pragma once

#include "cpu/topk/parts/scheduler.h"

namespace gsl::cpu::GSL_ISA {

// It serves l2 only for small integers, such as counts: there 2q·k - ‖q‖² - ‖k‖² has no rounding,
// and so has the bits of the direct differences.
template <class T>
class NonzerosScorer final : public Scorer<T> {
 public:
  NonzerosScorer(const SelectJob& job, const Runtime& runtime)
      : Scorer<T>(job, job.dim + 1, job.k) {
    measure(job.query, job.heads * job.queries, runtime, query_squares_);
    if (this->usable && job.pair == Pair::kL2)
      measure(job.key, job.key_heads * job.keys, runtime, key_squares_);
    if (this->usable) this->usable = list_nonzeros(job.key_heads * job.keys, job.dim, runtime);
  }

  void pack(const Group<T>& group, Vec<T>* panel) const override {
    const SelectJob& job = this->job;
    group.pack(job, static_cast<const T*>(job.query), job.dim, panel);
    panel[job.dim] = group.gather(job, query_squares_.data(), 0);
  }

  void score(const Vec<T>* panels, int groups, int64_t key, int keys, Vec<T>* out) const override {
    const int64_t dim = this->job.dim;
    for_tile_shapes(Block<T>{panels, dim + 1, groups, nullptr, keys, dim, out},
                    [&](auto count, auto part) { multiply<count()>(part, key); });
    for (int g = 0; g < groups && this->job.pair == Pair::kL2; ++g) {
      const Vec<T> query_squares = panels[g * (dim + 1) + dim];
      for (int j = 0; j < keys; ++j) {
        Vec<T>& score = out[g * kBlock + j];
        score = score + score - query_squares - key_squares_[key + j];
      }
    }
  }

 private:
  // Inner products of a block's queries with the keys from row `first`, in place of `block.key`.
  template <int Groups>
  void multiply(const Block<T>& block, int64_t first) const {
    const int64_t *starts = &starts_[first], *columns = columns_.data();
    const T* values = values_.data();
    for (int j = 0; j < block.keys; ++j) {
      Vec<T> sum[Groups] = {};
      for (int64_t at = starts[j]; at < starts[j + 1]; ++at) {
        const Vec<T>*query = block.panels + columns[at], value = splat(values[at]);
        GSL_UNROLL
        for (int g = 0; g < Groups; ++g)
          sum[g] = Math::fma(query[g * block.panel_stride], value, sum[g]);
      }
      GSL_UNROLL
      for (int g = 0; g < Groups; ++g) block.out[g * kBlock + j] = sum[g];
    }
  }

  // Copies the keys' non-zeros, row by row with ascending columns. False if there are too many.
  bool list_nonzeros(int64_t rows, int64_t dim, const Runtime& runtime) {
    const T* dense = static_cast<const T*>(this->job.key);
    const double cycles = 20 + dim / 4.0;
    starts_.resize(rows + 1);
    parallel_each(runtime, rows, cycles, [&](int64_t i) {
      int64_t count = 0;
      along_row<T>(dim, [&](int64_t, auto get, auto) {
        count += __builtin_popcount(lane_bits(get(dense + i * dim) != 0));
      });
      starts_[i + 1] = count;
    });
    std::partial_sum(starts_.begin(), starts_.end(), starts_.begin());
    // A sample can mislead, and the copy must not outgrow the matrix.
    if (starts_[rows] > rows * dim / 4) return false;
    columns_.reserve(starts_[rows]);
    values_.reserve(starts_[rows]);
    parallel_each(runtime, rows, cycles, [&](int64_t i) {
      int64_t at = starts_[i];
      along_row<T>(dim, [&](int64_t t, auto get, auto) {
        for (uint32_t on = lane_bits(get(dense + i * dim) != 0); on; on &= on - 1, ++at) {
          columns_[at] = t + __builtin_ctz(on);
          values_[at] = dense[i * dim + columns_[at]];
        }
      });
    });
    return true;
  }

  // Each row's squared length. Rows must be finite and, for l2, small integers.
  void measure(const void* matrix, int64_t rows, const Runtime& runtime, Buffer<T>& squares) {
    const int64_t dim = this->job.dim;
    const bool l2 = this->job.pair == Pair::kL2;
    const T whole = T(1.5) / std::numeric_limits<T>::epsilon();  // adding it rounds to integers
    squares.reserve(rows);
    parallel_ranges(runtime, rows, 20 + dim / 4.0, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end && this->usable; ++i) {
        Vec<T> sum{}, fractions{};
        along_row<T>(dim, [&](int64_t, auto get, auto) {
          const Vec<T> x = get(static_cast<const T*>(matrix) + i * dim);
          sum = Math::fma(x, x, sum);
          fractions += Math::abs(x + whole - whole - x);
        });
        squares[i] = sum_lanes(sum);
        const bool exact = squares[i] < 0x1p22 && sum_lanes(fractions) == 0;
        if (!(l2 ? exact : squares[i] < kInfinity<T>)) this->usable = false;
      }
    });
  }

  Buffer<T> query_squares_, key_squares_, values_;
  Buffer<int64_t> columns_;
  std::vector<int64_t> starts_;
};

// Returns false if the rows turn out not to suit the scorer.
template <class T>
bool multiply_nonzeros(Scheduler<T>& scheduler) {
  const NonzerosScorer<T> scorer(scheduler.job, scheduler.runtime);
  if (!scorer.usable) return false;
  scheduler.job.record(Route::kNonzeros);
  scheduler.scan_all(scorer);
  return true;
}

}  // namespace gsl::cpu::GSL_ISA
