// Shares a job's scans among threads, and collects the rows that a screen leaves unsettled.
#pragma once

#include <optional>

#include "cpu/topk/parts/triangle.h"

namespace gsl::cpu::GSL_ISA {

template <class T>
class Scheduler {
 public:
  Scheduler(const SelectJob& job, const Runtime& runtime)
      : job(job), runtime(runtime), tuning(job, runtime), unsettled_(runtime.threads) {}

  // Scans for every query. A scorer that may serve the triangle gives the cost of its products.
  void scan_all(const Scorer<T>& scorer, std::optional<Product> symmetric = {}) {
    if (symmetric && tuning.triangle_pays(*symmetric, scorer.keep)) {
      job.record(Route::kTriangle);
      scan_triangle(scorer, runtime, unsettled_);
    } else {
      std::vector<Queries> all;
      for (int64_t head = 0; head < job.heads; ++head) all.push_back({head, 0, job.queries});
      if (!unprobed_.empty())
        all[job.heads / 2] = {job.heads / 2, 0, int64_t(unprobed_.size()), unprobed_.data()};
      scan(scorer, all);
    }
    rescan_unsettled();
  }

  // Tries a screen on kProbed evenly spaced queries.
  void probe(const Scorer<T>& screen) {
    int64_t rows[kProbed], failed = 0;
    for (int64_t i = 0; i < kProbed; ++i) rows[i] = (2 * i + 1) * job.queries / (2 * kProbed);
    scan(screen, {{job.heads / 2, 0, kProbed, rows}});
    for (auto& own : unsettled_) failed += std::exchange(own, {}).size();
    // Where they are a good share of all, their results stand.
    unprobed_.clear();
    for (int64_t i = 0; !failed && job.queries < kManyQueries && i < job.queries; ++i) {
      if (!std::binary_search(rows, rows + kProbed, i)) unprobed_.push_back(i);
    }
  }

  const SelectJob& job;
  const Runtime& runtime;
  const Tuning<T> tuning;

 private:
  // Cuts the work into tasks: large enough to reuse each block of keys from cache, small enough
  // for their panels to stay there, and for each of `threads` to get several.
  static std::vector<Queries> tasks_for(const Scorer<T>& scorer, const std::vector<Queries>& work,
                                        int threads) {
    int64_t total = 0;
    for (const Queries& queries : work) total += queries.size();
    constexpr int64_t tile = kTileGroups * kLanes<T>;
    const int64_t cached = (400 << 10) / (scorer.panel_size * sizeof(T) + 32 * scorer.keep);
    const int64_t largest = std::min<int64_t>(cached, 256);
    // Causal rows cost most at the end, so start there. The last tasks shrink, so that all threads
    // finish together.
    std::vector<Queries> tasks;
    for (auto queries = work.rbegin(); queries != work.rend(); ++queries) {
      for (int64_t end = queries->size(); end > 0;) {
        const int64_t size = threads == 1 ? largest : std::min(largest, total / (4 * threads));
        const int64_t begin =
            std::max<int64_t>(0, ceil_div(end, tile) - std::max<int64_t>(1, size / tile)) * tile;
        tasks.push_back(queries->part(begin, end - begin));
        total -= end - begin;
        end = begin;
      }
    }
    return tasks;
  }

  void scan(const Scorer<T>& scorer, const std::vector<Queries>& work) {
    const int threads = tuning.threads;
    const std::vector<Queries> tasks = tasks_for(scorer, work, threads);
    std::vector<Scan<T>> scans(threads);
    // Threads share the keys when there are too few queries to share out, or so few that small
    // tasks would each read many keys from memory for little work.
    const double keys_per_entry = tuning.mean_keys / (threads * scorer.keep);
    const bool idle = int64_t(tasks.size()) < 2 * threads && tuning.mean_keys >= 256 * threads &&
                      keys_per_entry * (job.dim + 16) >= 1500;
    const bool thin =
        work.size() == 1 && work[0].size() < 256 * threads && keys_per_entry * job.dim >= 30000;
    if (!scorer.has_candidates && threads > 1 && (idle || thin)) {
      job.record(Route::kSplitKeys);
      for (const Queries& queries : tasks_for(scorer, work, 1)) {
        parallel_for(runtime, threads, threads, [&](int64_t part, int) {
          scans[part].load(scorer, queries);
          scans[part].run(part, threads);
        });
        for (int part = 1; part < threads; ++part) scans[0].absorb(scans[part]);
        scans[0].finish(&unsettled_[0]);
      }
      return;
    }
    parallel_for(runtime, threads, tasks.size(), [&](int64_t task, int thread) {
      scans[thread].load(scorer, tasks[task]);
      if (!scorer.has_candidates) scans[thread].run();
      scans[thread].finish(&unsettled_[thread]);
    });
  }

  // Recomputes the unsettled rows with exact scores.
  void rescan_unsettled() {
    std::vector<int64_t> rows;
    for (const auto& own : unsettled_) rows.insert(rows.end(), own.begin(), own.end());
    if (rows.empty()) return;
    job.record(Route::kUnsettled);
    std::sort(rows.begin(), rows.end());
    std::vector<Queries> work;
    for (int64_t i = 0; i < int64_t(rows.size()); ++i) {
      const int64_t head = rows[i] / job.queries;
      if (work.empty() || work.back().head != head) work.push_back({head, i, i, rows.data()});
      rows[i] %= job.queries;
      ++work.back().end;
    }
    scan(ExactScorer<T>(job, job.key), work);
  }

  std::vector<int64_t> unprobed_;  // the queries that a probe left of its head; empty for all
  std::vector<std::vector<int64_t>> unsettled_;  // for each thread, counted over all heads
};

}  // namespace gsl::cpu::GSL_ISA
