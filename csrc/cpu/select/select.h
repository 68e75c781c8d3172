// Select: chooses a route and shares the work among threads. All routes give the same bits, so
// the choice may depend on sizes, data and timing without changing a result.
#pragma once

#include "cpu/select/linear.h"
#include "cpu/select/narrowed.h"
#include "cpu/select/screen.h"
#include "cpu/select/sparse.h"
#include "cpu/select/sweep.h"
#include "cpu/select/tree.h"
#include "cpu/select/triangle.h"

namespace gsl::cpu::GSL_ISA {

template <class T>
class Selector {
  static constexpr int W = kLanes<T>;

 public:
  Selector(const SelectJob& job, const Runtime& runtime)
      : job_(job), runtime_(runtime), exact_(job, job.key) {
    double pairs = job.spans ? 0 : double(job.queries) * job.keys;
    for (int64_t i = 0; job.spans && i < job.queries; ++i) pairs += job.last(i) - job.first(i);
    mean_keys_ = pairs / job.queries;
    const double groups = job.heads * ceil_div(job.queries, W);
    threads_ =
        threads_for(runtime, groups * (mean_keys_ * (job.dim / 2 + 4) + 150 * job.k + 8 * job.dim));
    unsettled_.resize(runtime.threads);
  }

  void run() {
    std::vector<Queries> all;
    for (int64_t head = 0; head < job_.heads; ++head) all.push_back({head, 0, job_.queries});
    if (Forest<T>::try_select(job_, runtime_, mean_keys_)) return;
    if (SparseScorer<T>::suits(job_, mean_keys_)) {
      if (const SparseScorer<T> sparse(job_, runtime_); sparse.usable()) return sweep(sparse, all);
    }
    if constexpr (std::is_same_v<T, float>) {
      if (can_screen(job_, mean_keys_) && (screen_in_int8(all) || screen_in_int16(all))) {
        return sweep_unsettled();
      }
    } else if (can_screen(job_, mean_keys_) && screen_in_float32(all)) {
      return sweep_unsettled();
    }
    sweep_all(exact_, all);
  }

 private:
  static constexpr int64_t kProbed = 16;

  // Whether a row has enough keys to gain from a screen that keeps this many.
  bool repays_rescoring(int64_t keep) const { return mean_keys_ >= 24 * keep + 16000 / job_.dim; }

  bool can_probe() const {
    return job_.heads * job_.queries >= 60 * kProbed && job_.queries >= kProbed;
  }

  // Near-duplicates defeat a screen, so it is tried first on a few rows from all over.
  int64_t failures_in_probe(const Scorer<T>& screen) {
    int64_t rows[kProbed], failed = 0;
    for (int64_t i = 0; i < kProbed; ++i) rows[i] = (2 * i + 1) * job_.queries / (2 * kProbed);
    sweep(screen, {{job_.heads / 2, 0, kProbed, rows}});
    for (auto& own : unsettled_) failed += std::exchange(own, {}).size();
    return failed;
  }

  bool screen_in_float32(const std::vector<Queries>& all) {
    if (!repays_rescoring(job_.k + 2)) return false;
    const Narrowed screen(job_, runtime_);
    if (!screen.usable()) return false;
    Selector<float>(screen.inner, runtime_).run();
    const std::vector<Queries> tasks = tasks_for(screen, all, threads_);
    std::vector<Sweep<T>> sweeps(threads_);
    parallel_for(runtime_, threads_, tasks.size(), [&](int64_t task, int thread) {
      sweeps[thread].load(screen, tasks[task]);
      sweeps[thread].finish(&unsettled_[thread]);
    });
    return true;
  }

  bool screen_in_int16(const std::vector<Queries>& all) {
    // The margin grows with d, beside the spread of the scores, and so do the keys within it.
    const int64_t k = job_.k, keep = k + std::max<int64_t>(3, k / 4) + (k + 4) * job_.dim / 2048;
    if (!repays_rescoring(keep)) return false;
    const Screen<Int16> screen(job_, runtime_, keep);
    if (!screen.usable() || (can_probe() && failures_in_probe(screen) > kProbed / 4)) return false;
    sweep_all(screen, all);
    return true;
  }

  // Its margin is wide, so the probe finds how many entries a row must keep, among as many as the
  // cheaper products can pay for.
  bool screen_in_int8([[maybe_unused]] const std::vector<Queries>& all) {
#ifdef GSL_INT8
    const int64_t k = job_.k, dim = job_.dim;
    // The triangle has half the products to save, and holds every row's list at once.
    const bool halved = Triangle<T>::suits(job_, runtime_.threads);
    const double repaid = mean_keys_ * (dim - 16) / (11000 + 12 * dim) / (halved ? 4 : 1);
    const int64_t most = std::min<double>(k + repaid, std::max<int64_t>(halved ? 64 : 512, dim));
    const double typical = k + (k + 4) * std::sqrt(dim) / 4;
    if (!can_probe() || dim > 2048 || most < typical) return false;
    Screen<Int8> screen(job_, runtime_, most);
    if (!screen.usable() || failures_in_probe(screen) > 0) return false;
    screen.keep = std::min(most, screen.deepest() + (screen.deepest() - k) / 5 + 3);
    sweep_all(screen, all);
    return true;
#else
    return false;
#endif
  }

  void sweep_all(const Scorer<T>& scorer, const std::vector<Queries>& all) {
    if (!Triangle<T>::suits(job_, runtime_.threads)) return sweep(scorer, all);
    Triangle<T> triangle(scorer, runtime_);
    for (int64_t head = 0; head < job_.heads; ++head) triangle.run(head, unsettled_);
  }

  // Cuts the work into tasks: large enough to reuse each block of keys from cache, small enough
  // for their panels to stay there, and for each of `threads` to get several.
  static std::vector<Queries> tasks_for(const Scorer<T>& scorer, const std::vector<Queries>& work,
                                        int threads) {
    int64_t total = 0;
    for (const Queries& queries : work) total += queries.size();
    constexpr int64_t tile = kTileGroups * W;
    const int64_t cached = (400 << 10) / (scorer.panel_size * sizeof(T) + 32 * scorer.keep);
    const int64_t shared = threads == 1 ? total : total / (8 * threads);
    const int64_t step = std::max(tile, std::min({cached, shared, int64_t{256}}) / tile * tile);
    std::vector<Queries> tasks;
    for (const Queries& queries : work) {
      for (int64_t i = 0; i < queries.size(); i += step) tasks.push_back(queries.part(i, step));
    }
    std::reverse(tasks.begin(), tasks.end());  // causal rows cost most at the end: start there
    return tasks;
  }

  void sweep(const Scorer<T>& scorer, const std::vector<Queries>& work) {
    const std::vector<Queries> tasks = tasks_for(scorer, work, threads_);
    std::vector<Sweep<T>> sweeps(threads_);
    // Threads share the keys when there are too few queries to share out, or so few that small
    // tasks would each read many keys from memory for little work.
    const double keys_per_entry = mean_keys_ / (threads_ * scorer.keep);
    const bool idle = int64_t(tasks.size()) < 2 * threads_ && keys_per_entry >= 64;
    const bool thin =
        work.size() == 1 && work[0].size() < 256 * threads_ && keys_per_entry * job_.dim >= 30000;
    if (threads_ > 1 && (idle || thin)) {
      for (const Queries& queries : tasks_for(scorer, work, 1)) {
        parallel_for(runtime_, threads_, threads_, [&](int64_t part, int) {
          sweeps[part].load(scorer, queries);
          sweeps[part].run(part, threads_);
        });
        for (int part = 1; part < threads_; ++part) sweeps[0].absorb(sweeps[part]);
        sweeps[0].finish(&unsettled_[0]);
      }
      return;
    }
    parallel_for(runtime_, threads_, tasks.size(), [&](int64_t task, int thread) {
      sweeps[thread].load(scorer, tasks[task]);
      sweeps[thread].run();
      sweeps[thread].finish(&unsettled_[thread]);
    });
  }

  void sweep_unsettled() {
    std::vector<int64_t> rows;
    for (const auto& own : unsettled_) rows.insert(rows.end(), own.begin(), own.end());
    std::sort(rows.begin(), rows.end());
    std::vector<Queries> work;
    for (int64_t i = 0; i < int64_t(rows.size()); ++i) {
      const int64_t head = rows[i] / job_.queries;
      if (work.empty() || work.back().head != head) work.push_back({head, i, i, rows.data()});
      rows[i] %= job_.queries;
      ++work.back().end;
    }
    sweep(exact_, work);
  }

  const SelectJob& job_;
  const Runtime& runtime_;
  const ExactScorer<T> exact_;
  double mean_keys_;
  int threads_;
  std::vector<std::vector<int64_t>> unsettled_;  // for each thread
};

template <class T>
void select(const SelectJob& job, const Runtime& runtime) {
  const int64_t entries = job.heads * job.queries * job.k;
  prefer_huge_pages(job.indices, entries * sizeof(int64_t));
  for (void* out : {job.values, job.weights}) prefer_huge_pages(out, entries * sizeof(T));
  if (job.pair == Pair::kNone && !job.mask) return select_linear<T>(job, runtime);
  Selector<T>(job, runtime).run();
}

}  // namespace gsl::cpu::GSL_ISA
