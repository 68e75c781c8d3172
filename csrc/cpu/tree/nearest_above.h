// The search for each lane's nearest keys among those that beat its level, up to a limit.
#pragma once

#include "cpu/topk/tree.h"

namespace gsl::cpu::GSL_ISA {

template <class T>
class NearestAboveLevel {
 public:
  // Returns the work done. Lists start as long as the last group needed, and grow while one
  // fills, so that a limit far above the counts costs nothing.
  int64_t find(const WithinJob& job, const KdTrees<T>& trees, int64_t tree, const Group<T>& group,
               const Vec<T>* panel, Vec<T> level) {
    int64_t work = 0;
    lanes_ = group.size;
    for (int64_t k = std::min(job.limit, first_k_);; k = std::min(job.limit, 4 * k)) {
      best_.reset(k, &scratch_, group.size);
      Search search{{group, best_, k}, level};
      work += trees.walk(tree, group, panel, search);
      best_.flush();
      if (k < job.limit && lane_bits(best_[k - 1].index >= 0) & group.live()) continue;
      IntVec<T>* keys = keys_.reserve(k);
      counts_ = IntVec<T>{};
      int64_t r = 0;
      for (; r < k; ++r) {
        keys[r] = best_[r].index;
        if (!(lane_bits(keys[r] >= 0) & group.live())) break;
        counts_ -= keys[r] >= 0;
      }
      for (first_k_ = kShortest; first_k_ < r + r / 8;) first_k_ *= 2;
      return work;
    }
  }

  int64_t count(int lane) const { return counts_[lane]; }

  // Writes each lane's keys, nearest first, from `starts[lane]`.
  void write(const WithinJob& job, const int64_t* starts) const {
    const IntVec<T>* keys = keys_.data();
    for (int lane = 0; lane < lanes_; ++lane) {
      int32_t* to = job.lists.keys + starts[lane];
      for (int64_t r = 0, size = count(lane); r < size; ++r) to[r] = keys[r][lane];
    }
  }

 private:
  struct Search {
    static constexpr bool kNearestFirst = true;
    Nearest<T> nearest;
    Vec<T> level;

    GSL_INLINE IntVec<T> wants(Vec<T> rank, int32_t index) const {
      return (rank > level) & nearest.wants(rank, index);
    }
    GSL_INLINE void take(const Vec<T>* ranks, int keys, KeyIds ids, uint32_t lanes) {
      nearest.take(ranks, keys, ids, lanes, [&](int j) { return ranks[j] > level; });
    }
  };

  static constexpr int64_t kShortest = 32;
  int64_t first_k_ = kShortest;
  Best<T> best_;
  IntVec<T> counts_;
  int lanes_;
  Buffer<Entry<T>> scratch_;
  Buffer<IntVec<T>> keys_;
};

}  // namespace gsl::cpu::GSL_ISA
