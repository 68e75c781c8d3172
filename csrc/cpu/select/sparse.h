// Scores for dense tensors that are mostly zeros, such as bags of words.
#pragma once

#include <optional>

#include "cpu/select/scorer.h"
#include "cpu/sparse.h"

namespace gsl::cpu::GSL_ISA {

// It serves l2 only for small integers, such as counts: there 2q·k - ‖q‖² - ‖k‖² has no rounding,
// and so has the bits of the direct differences.
template <class T>
class SparseScorer final : public Scorer<T> {
 public:
  // Whether a sample of the keys is sparse enough, for rows that each see about `keys` keys.
  static bool suits(const SelectJob& job, double keys) {
    if ((job.pair != Pair::kDot && job.pair != Pair::kL2) || job.dim < 64 || !job.reuses_keys(keys))
      return false;
    const int64_t rows = job.key_heads * job.keys, sample = std::min<int64_t>(rows, 32);
    int64_t nonzeros = 0;
    for (int64_t i = 0; i < sample; ++i) {
      const T* row = static_cast<const T*>(job.key) + i * rows / sample * job.dim;
      nonzeros += std::count_if(row, row + job.dim, [](T x) { return x != 0; });
    }
    return 12 * (nonzeros + 2 * sample) <= sample * job.dim;
  }

  SparseScorer(const SelectJob& job, const Runtime& runtime) : Scorer<T>(job, job.dim + 1, job.k) {
    measure(job.query, job.heads * job.queries, runtime, query_squares_);
    if (usable_ && job.pair == Pair::kL2)
      measure(job.key, job.key_heads * job.keys, runtime, key_squares_);
    if (!usable_) return;
    keys_.emplace(static_cast<const T*>(job.key), job.key_heads * job.keys, job.dim, runtime);
    usable_ = keys_->made();
  }

  bool usable() const { return usable_; }

  void pack(const Group<T>& group, Vec<T>* panel) const override {
    const SelectJob& job = this->job;
    group.pack(job, static_cast<const T*>(job.query), job.dim, panel);
    panel[job.dim] = group.gather(job, query_squares_.data(), 0);
  }

  void score(const Vec<T>* panels, int groups, int64_t key, int keys, Vec<T>* out) const override {
    const int64_t dim = this->job.dim;
    score_sparse_block<T>({panels, dim + 1, groups, nullptr, keys, dim, out}, keys_->rows(), key);
    for (int g = 0; g < groups && this->job.pair == Pair::kL2; ++g) {
      const Vec<T> query_squares = panels[g * (dim + 1) + dim];
      for (int j = 0; j < keys; ++j) {
        Vec<T>& score = out[g * kBlock + j];
        score = score + score - query_squares - key_squares_[key + j];
      }
    }
  }

 private:
  // Each row's squared length. Rows must be finite and, for l2, small integers.
  void measure(const void* matrix, int64_t rows, const Runtime& runtime, Buffer<T>& squares) {
    const int64_t dim = this->job.dim;
    const bool l2 = this->job.pair == Pair::kL2;
    const T whole = T(1.5) / std::numeric_limits<T>::epsilon();  // adding it rounds to integers
    squares.reserve(rows);
    parallel_ranges(runtime, rows, 20 + dim / 4.0, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end && usable_; ++i) {
        Vec<T> sum{}, fractions{};
        along_row<T>(dim, [&](int64_t, auto get, auto) {
          const Vec<T> x = get(static_cast<const T*>(matrix) + i * dim);
          sum = Math::fma(x, x, sum);
          fractions += Math::abs(x + whole - whole - x);
        });
        squares[i] = sum_lanes(sum);
        const bool exact = squares[i] < 0x1p22 && sum_lanes(fractions) == 0;
        if (!(l2 ? exact : squares[i] < kInfinity<T>)) usable_ = false;
      }
    });
  }

  Buffer<T> query_squares_, key_squares_;
  std::optional<Compressed<T>> keys_;
  std::atomic<bool> usable_{true};
};

}  // namespace gsl::cpu::GSL_ISA
