// The route for a few queries a head, as in a step of decoding.
//
// With a query in each lane, most lanes would idle. Here the keys are transposed into the lanes and
// the queries are broadcast. Each pair is still summed in one lane and in order, so it has the bits
// of the exact scan.
#pragma once

#include "cpu/topk/parts/scheduler.h"

namespace gsl::cpu::GSL_ISA {

template <class T>
class FewQueriesScorer final : public ExactScorer<T> {
  static constexpr int W = kLanes<T>;

 public:
  explicit FewQueriesScorer(const SelectJob& job) : ExactScorer<T>(job, job.key) {}

  // There is one group, as a head has fewer queries than lanes.
  void score(const Vec<T>* panel, int, int64_t key, int keys, Vec<T>* out) const override {
    const SelectJob& job = this->job;
    const T* rows = static_cast<const T*>(job.key) + key * job.dim;
    const int whole = keys / kStep * kStep;
    with_pair(job.pair, [&](auto pair) {
      const AddFeature<T, pair()> add{static_cast<const T*>(job.weight)};
      for_width<kFewQueries<T>>(
          job.queries, [&](auto queries) { multiply<queries()>(panel, rows, whole, add, out); });
    });
    if (whole < keys) ExactScorer<T>::score(panel, 1, key + whole, keys - whole, out + whole);
  }

 private:
  static constexpr int kSets = 2, kStep = kSets * W;  // keys at a time

  template <int Queries, class Adder>
  __attribute__((noinline)) void multiply(const Vec<T>* panel, const T* rows, int keys, Adder add,
                                          Vec<T>* out) const {
    const int64_t dim = this->job.dim, ahead = std::max<int64_t>(1024, kStep * dim);
    for (int j = 0; j < keys; j += kStep, rows += kStep * dim) {
      Vec<T> sum[kSets][Queries] = {};
      const auto add_column = [&](int set, int64_t t, Vec<T> column)
                                  __attribute__((always_inline)) {
                                    // Rows further on are fetched in the order of memory, which the
                                    // transposition does not keep.
                                    if (set * kBytes % 64 == 0)
                                      __builtin_prefetch(rows + ahead + t * kStep + set * W);
                                    GSL_UNROLL
                                    for (int q = 0; q < Queries; ++q)
                                      sum[set][q] = add(sum[set][q], splat(panel[t][q]), column, t);
                                  };
      for_column_sets<T, kSets>([=](int set, int i) { return rows + (set * W + i) * dim; }, dim,
                                add_column);
      GSL_UNROLL
      for (int set = 0; set < kSets; ++set) {
        Vec<T> square[W];
        load_transposed(square, [&](int lane) { return sum[set][std::min(lane, Queries - 1)]; });
        GSL_UNROLL
        for (int i = 0; i < W; ++i) out[j + set * W + i] = square[i];
      }
    }
  }
};

template <class T>
bool transpose_keys(Scheduler<T>& scheduler) {
  scheduler.job.record(Route::kFewQueries);
  scheduler.scan_all(FewQueriesScorer<T>(scheduler.job));
  return true;
}

}  // namespace gsl::cpu::GSL_ISA
