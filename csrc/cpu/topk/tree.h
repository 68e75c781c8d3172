// The tree route, for l2 and inner products in few dimensions. Groups of nearby queries walk a k-d
// tree of their keys, and skip each box that can improve no lane's list.
#pragma once

#include "cpu/topk/parts/scan.h"
#include "cpu/topk/tuning.h"
#include "cpu/tree/kd_trees.h"

namespace gsl::cpu::GSL_ISA {

constexpr int kTreeDims = 15;

// A tree skips fewer boxes as k and the dimension grow. From this many keys, one pays even on
// noise.
inline double keys_for_any_tree(const SelectJob& job) {
  return (400 + 55.0 * job.k) * std::exp2((std::max<int64_t>(job.dim, 2) - 3) * 0.95);
}

// True if a probe's work, in keys scored for a query, promises to beat the scan.
inline bool walk_pays(const SelectJob& job, double work, double keys) {
  return 1.7 * work + (1500 + 150.0 * job.k) / (job.dim + 3) < keys;
}

// True if most keys of a sample are about as long as the next, as under a cosine. Otherwise boxes
// bound inner products too loosely.
template <class T>
bool has_even_norms(const SelectJob& job) {
  constexpr int kSample = 16;
  T last = 0;
  int even = 0;
  for (int64_t i = 0; i < kSample; ++i) {
    const T* key = static_cast<const T*>(job.key) + i * job.keys / kSample * job.dim;
    const T norm = std::inner_product(key, key + job.dim, key, T(0));
    even += std::abs(norm - std::exchange(last, norm)) < norm / 32;
  }
  return 2 * even > kSample;
}

// True if a tree is sure to pay, or if building one to find out costs little beside a scan.
template <class T>
bool tree_pays(const Tuning<T>& tuning) {
  const SelectJob& job = tuning.job;
  if (job.dim > kTreeDims || !KdTrees<T>::serves(job)) return false;
  if (tuning.demands(Route::kTree)) return true;
  const double any = keys_for_any_tree(job), enough = std::min(any, 5000 + 55.0 * job.k);
  // Among far more keys than that a walk costs next to nothing, and only the building counts.
  const double reuse = tuning.mean_keys >= 4 * any ? 900 : enough;
  return tuning.mean_keys >= enough && tuning.reuses_keys(reuse) &&
         (job.pair == Pair::kL2 || has_even_norms<T>(job));
}

// The search for each lane's best k keys.
template <class T>
class Nearest {
 public:
  static constexpr bool kNearestFirst = true;

  Nearest(const Group<T>& group, Best<T>& best, int64_t k) : group_(group), best_(best), k_(k) {}

  // The order of selection, exactly, so that ties among NaN, -inf or subnormals are skipped too.
  GSL_INLINE IntVec<T> wants(Vec<T> rank, int32_t index) const {
    const IntVec<T> wins_tie = kth_.index > index;
    const IntVec<T> lanes = ~(rank <= kth_.score) | ((rank == kth_.score) & wins_tie);
    if (__builtin_expect(!any_nan_, 1)) return lanes;
    return lanes & (~kth_is_nan() | ((rank != rank) & wins_tie));
  }

  GSL_INLINE void take(const Vec<T>* ranks, int keys, KeyIds ids, uint32_t lanes) {
    take(ranks, keys, ids, lanes, [](int) { return ~IntVec<T>{}; });
  }

  // The same, where only the lanes of `allowed(j)` may take key j.
  template <class Allowed>
  GSL_INLINE void take(const Vec<T>* ranks, int keys, KeyIds ids, uint32_t lanes, Allowed allowed) {
    const auto rank = [ranks](int j) -> const Vec<T>& { return ranks[j]; };
    const auto sees = [&](int j) { return group_.sees(ids.ids[j]) & allowed(j); };
    if (bar_is_loose()) {
      best_.offer(rank, keys, ids, lanes,
                  [&](int j) { return lane_bits(wants(ranks[j], ids[j]) & sees(j)); });
    } else {
      best_.offer(rank, keys, ids, lanes, [&](int j) { return lane_bits(sees(j)); });
    }
    kth_ = best_[k_ - 1];
    any_nan_ = lane_bits(kth_is_nan());
  }

 private:
  // True if some k-th rank is tiny or NaN. Then keys that lose to it may still beat `Best`'s bar.
  bool bar_is_loose() const {
    const Vec<T> tiny = splat(1024 * std::numeric_limits<T>::min());
    return lane_bits(~(Math::abs(kth_.score) > tiny) & (kth_.index >= 0));
  }
  IntVec<T> kth_is_nan() const { return (kth_.score != kth_.score) & (kth_.index >= 0); }

  const Group<T>& group_;
  Best<T>& best_;
  const int64_t k_;
  Slot<T> kth_{splat(kNaN<T>), splat<Int<T>>(-1)};  // an empty entry, which everything beats
  bool any_nan_ = false;
};

template <class T>
struct Forest {
  // Returns false, with no result, if spans overlap or a probe finds that few boxes are skipped.
  static bool search_trees(const SelectJob& job, const Runtime& runtime) {
    const Graphs graphs(job);
    if (!graphs.are_disjoint()) return false;
    const KdTrees<T> trees(job, graphs, runtime);
    std::vector<Scan<T>> scans(runtime.threads);
    const auto run = [&](const Task& task, int thread) {
      Scan<T>& scan = scans[thread];
      scan.load(trees.scorer(), task.queries);
      int64_t work = 0;
      for (int g = 0; g < scan.size(); ++g) {
        Nearest<T> nearest(scan.group(g), scan.best(g), job.k);
        work += trees.walk(task.tree, scan.group(g), scan.panel(g), nearest);
      }
      scan.finish();
      return work;
    };
    const bool sure = (job.pair == Pair::kL2 && graphs.mean_keys >= keys_for_any_tree(job)) ||
                      Tuning<T>(job, runtime).demands(Route::kTree);
    if (!sure && !walk_pays(job, trees.probe(run), graphs.mean_keys)) return false;
    job.record(Route::kTree);
    trees.for_each_task(run);
    return true;
  }
};

}  // namespace gsl::cpu::GSL_ISA
