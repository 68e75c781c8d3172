// The float32 screen: float64's exact top k, found by a select in float32.
//
// That select keeps k + 2 candidates, which are then scored in float64. A row is settled if its
// exact k-th beats the last candidate's float32 score by more than rounding can explain.
#pragma once

#include "cpu/topk/int_screen.h"

namespace gsl::cpu::GSL_ISA {

class FloatScreen final : public ExactScorer<double> {
 public:
  FloatScreen(const SelectJob& job, const Runtime& runtime)
      : ExactScorer(job, job.key), inner(job) {
    keep = inner.k = std::min(job.keys, job.k + 2);
    has_candidates = true;
    inner.dtype = Dtype::kFloat32;
    longest_query_ = longest_key_ = narrow(job.key, job.key_heads * job.keys, runtime, keys_);
    inner.query = inner.key = keys_.data();
    if (!job.is_self()) {
      longest_query_ = narrow(job.query, job.heads * job.queries, runtime, queries_);
      inner.query = queries_.data();
    }
    inner.query_bias = inner.row_scale = inner.value = inner.weights = nullptr;
    inner.routes = nullptr;
    inner.scale = inner.slope = 1;
    inner.values = values_.reserve(job.heads * job.queries * keep);
    inner.indices = indices_.reserve(job.heads * job.queries * keep);
    usable = std::max(longest_query_, longest_key_) <= kLongest;
  }

  // Takes its candidates from the results of `inner`, not from `best`.
  uint32_t settle(const Group<double>& group, Best<double>& best, Slot<double>* slots,
                  Buffer<Vec<double>>& scratch) const override {
    Vec<double>* panel = scratch.reserve(job.dim);
    pack(group, panel);
    for (int64_t r = 0; r < keep; ++r) {
      for (int lane = 0; lane < kLanes<double>; ++lane) {
        slots[r].index[lane] = indices_[group.flat(job, lane) * keep + r];
      }
    }
    rescore(job, group, panel, slots, keep);
    best.merge(keep, [&](int64_t r) { return slots[r]; });

    const double rounding = (job.dim + 16) * 0x1p-23, underflow = 1e-25;
    const Vec<double> kth = best[job.k - 1].score;
    uint32_t failed = 0;
    for (int lane = 0; lane < group.size; ++lane) {
      const double last = values_[(group.flat(job, lane) + 1) * keep - 1];
      // Narrowing moves each row by at most 2⁻²⁴ of its length.
      const bool safe =
          job.pair == Pair::kL2
              ? std::sqrt(-kth[lane] + underflow) + (longest_query_ + longest_key_) * 0x1p-23 <
                    std::sqrt(-last * (1 - rounding))
              : kth[lane] > last + rounding * longest_query_ * longest_key_ + underflow;
      failed |= uint32_t(!safe && slots[keep - 1].index[lane] >= 0) << lane;
    }
    return failed;
  }

  SelectJob inner;  // the select in float32, which must run before `settle`

 private:
  // Converts rows to float32, and returns the length of the longest.
  double narrow(const void* from, int64_t rows, const Runtime& runtime, Buffer<float>& to) {
    const double* x = static_cast<const double*>(from);
    const int64_t dim = job.dim;
    to.reserve(rows * dim);
    std::atomic<double> longest{0};
    parallel_each(runtime, rows, 20.0 + dim, [&](int64_t i) {
      Vec<double> squares{};
      along_row<double>(dim, [&](int64_t, auto get, auto) {
        squares = Math::fma(get(x + i * dim), get(x + i * dim), squares);
      });
      const double length = std::sqrt(sum_lanes(squares));
      raise_to(longest, length == length ? length : kInfinity<double>);
      if (length <= kLongest) std::copy_n(x + i * dim, dim, &to[i * dim]);
    });
    return longest;
  }

  Buffer<float> queries_, keys_, values_;
  Buffer<int64_t> indices_;
  double longest_query_, longest_key_;
};

// Returns false if the screen would not pay, or some row is too long for float32.
inline bool screen_in_float32(Scheduler<double>& scheduler,
                              void (*select_floats)(const SelectJob&, const Runtime&)) {
  const Product product = exact_product<float>(scheduler.job.pair);
  if (!scheduler.tuning.screen_pays(Route::kFloat32Screen, product, scheduler.job.k + 2))
    return false;
  const FloatScreen screen(scheduler.job, scheduler.runtime);
  if (!screen.usable) return false;
  scheduler.job.record(Route::kFloat32Screen);
  select_floats(screen.inner, scheduler.runtime);
  scheduler.scan_all(screen);
  return true;
}

}  // namespace gsl::cpu::GSL_ISA
