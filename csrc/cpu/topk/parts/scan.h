// A *scan*: one thread scores blocks of keys for a few groups of queries, and keeps each query's
// best. It applies the key bias, the mask and the spans, whichever scorer it is given.
#pragma once

#include <numeric>
#include <vector>

#include "cpu/topk/parts/mask.h"
#include "cpu/topk/parts/scorer.h"
#include "cpu/topk/parts/sieve.h"
#include "cpu/topk/tuning.h"

namespace gsl::cpu::GSL_ISA {

// A stride that visits each of `count` places once, in a scattered order. Visited in order, keys
// sorted from worst to best would all be hits; scattered, only O(log count) blocks have any.
inline int64_t scattering_stride(int64_t count) {
  int64_t stride = std::max<int64_t>(1, count * 0.618);
  while (std::gcd(stride, count) != 1) ++stride;
  return stride;
}

template <class T>
class Scan {
  static constexpr int W = kLanes<T>;

 public:
  void load(const Scorer<T>& scorer, const Queries& queries) {
    scorer_ = &scorer;
    size_ = ceil_div(queries.size(), W);
    groups_.reserve(size_);
    if (int64_t(best_.size()) < size_) best_.resize(size_);
    panels_.reserve(size_ * scorer.panel_size);
    for (int g = 0; g < size_; ++g) {
      groups_[g].load(scorer.job, queries.part(g * W, W));
      best_[g].reset(scorer.keep, &entries_, groups_[g].size);
      scorer.pack(groups_[g], panel(g));
    }
  }

  int size() const { return size_; }
  const Group<T>& group(int g) const { return groups_[g]; }
  Best<T>& best(int g) { return best_[g]; }
  Vec<T>* panel(int g) const { return &panels_[g * scorer_->panel_size]; }

  // Offers the groups all their keys, or one of `parts` shares of them.
  void run(int part = 0, int parts = 1) { run_groups(0, size_, part, parts); }

  // Offers them only the keys `[begin, end)`.
  void run_on(int64_t begin, int64_t end) { run_blocks(0, size_, begin, end, 0, 1); }

  // Offers group g its pair scores with `keys` keys from `first`. Overwrites them with the ranks.
  void offer(int g, Vec<T>* scores, int64_t head_start, int32_t first, int keys) {
    const auto ranks = [scores](int j) -> const Vec<T>& { return scores[j]; };
    const uint32_t live = groups_[g].live();
    rank(groups_[g], scores, head_start, first, keys, [&](auto eligible) {
      if constexpr (std::is_same_v<decltype(eligible), AllEligible>) {
        best_[g].offer(ranks, keys, {first}, live);
      } else {
        best_[g].offer_eligible(ranks, keys, {first}, live, eligible);
      }
    });
  }

  // Merges what another scan of the same queries found.
  void absorb(Scan& other) {
    for (int g = 0; g < size_; ++g) {
      other.best_[g].flush();
      best_[g].merge(scorer_->keep, [&](int64_t r) { return other.best_[g][r]; });
    }
  }

  // Writes the results. The queries that the scorer could not settle, counted over all heads, go
  // to `unsettled`.
  void finish(std::vector<int64_t>* unsettled = nullptr) {
    const SelectJob& job = scorer_->job;
    Slot<T>* slots = slots_.reserve(scorer_->keep);
    for (int g = 0; g < size_; ++g) {
      best_[g].flush();
      uint32_t lanes = scorer_->settle(groups_[g], best_[g], slots, exact_panel_);
      for (; lanes && unsettled; lanes &= lanes - 1) {
        unsettled->push_back(groups_[g].flat(job, __builtin_ctz(lanes)));
      }
      for (int64_t r = 0; r < job.k; ++r) slots[r] = best_[g][r];
      groups_[g].write(job, slots);
    }
  }

 private:
  // Turns a block's pair scores into ranks, and calls `use(eligible)`, where `eligible(j)` is true
  // in the lanes that may take key j.
  template <class Use>
  GSL_INLINE void rank(const Group<T>& group, Vec<T>* scores, int64_t head_start, int32_t first,
                       int keys, Use use) const {
    const SelectJob& job = scorer_->job;
    if (job.key_bias) {
      const T* bias = static_cast<const T*>(job.key_bias) + head_start + first;
      for (int j = 0; j < keys; ++j) scores[j] += bias[j];
    }
    if (job.mask) {
      Vec<T> mask[kBlock];
      load_mask(job, group, first, keys, mask);
      if (job.float_mask()) {
        const Vec<T> scale = group.scale(job);
        for (int j = 0; j < keys; ++j) scores[j] = masked_rank(scores[j], scale, mask[j]);
      }
      use([&](int j) { return group.sees(first + j) & (mask[j] != -kInfinity<T>); });
    } else if (group.sees_all(first, first + keys)) {
      group.key_ids ? use(group.other_ids(first)) : use(AllEligible());
    } else {
      use([&](int j) { return group.sees(first + j); });
    }
  }

  void run_groups(int from, int to, int part, int parts) {
    const SelectJob& job = scorer_->job;
    int64_t begin = job.keys, end = 0, needed = 0;
    for (int g = from; g < to; ++g) {
      begin = std::min(begin, groups_[g].begin);
      end = std::max(end, groups_[g].end);
      needed += std::max<int64_t>(0, groups_[g].end - groups_[g].begin);
    }
    if (begin >= end) return;
    // Groups with different spans, as in a batch of graphs, are scanned apart.
    if ((end - begin) * (to - from) > needed + needed / 8) {
      const int half = (to - from) / 2;
      const int middle = from + (half > kTileGroups ? half / kTileGroups * kTileGroups : half);
      run_groups(from, middle, part, parts);
      return run_groups(middle, to, part, parts);
    }
    run_blocks(from, to, begin, end, part, parts);
  }

  // Each part sieves some of the first keys, which sets a bar that few of the others pass.
  void run_blocks(int from, int to, int64_t begin, int64_t end, int part, int parts) {
    const int64_t sieved = keys_to_sieve(scorer_->keep, ceil_div(end - begin, parts));
    const int64_t own = begin + part * sieved;
    for (int g = from; g < to && sieved; g += kTileGroups) {
      sieve(g, std::min(kTileGroups, to - g), own, std::min(end, own + sieved));
    }
    begin += parts * sieved;
    if (begin < end) stream(from, to, begin, end, part, parts);
  }

  // Sieves the keys `[begin, end)` for the tile of `count` groups from `from`.
  void sieve(int from, int count, int64_t begin, int64_t end) {
    const Group<T>* groups = &groups_[from];
    int64_t first_seen = end, last_seen = begin;
    for (int g = 0; g < count; ++g) {
      first_seen = std::min(first_seen, groups[g].begin);
      last_seen = std::max(last_seen, groups[g].end);
    }
    begin = std::max(begin, first_seen), end = std::min(end, last_seen);
    if (begin >= end) return;
    const int64_t head_start = scorer_->job.key_head(groups->head) * scorer_->job.keys;
    sieve_.reset(scorer_->keep, begin, end);
    for (int64_t first = begin; first < end; first += kBlock) {
      const int keys = std::min<int64_t>(kBlock, end - first);
      Vec<T>* scores = sieve_.block(first);
      scorer_->score(panel(from), count, head_start + first, keys, scores);
      for (int g = 0; g < count; ++g) {
        rank(groups[g], scores + g * kBlock, head_start, first, keys,
             [&](auto eligible) { sieve_.hold(g, first, keys, eligible); });
      }
    }
    for (int g = 0; g < count; ++g) sieve_.pour(g, groups[g].size, best_[from + g]);
  }

  // Offers the keys to the running lists, a block at a time.
  void stream(int from, int to, int64_t begin, int64_t end, int part, int parts) {
    const SelectJob& job = scorer_->job;
    const int64_t head_start = job.key_head(groups_[from].head) * job.keys;
    // Many keys are visited a run of blocks at a time, which memory serves faster.
    const int64_t run = kBlock * std::clamp<int64_t>((end - begin) / (64 * kBlock), 1, 16);
    const int64_t runs = ceil_div(end - begin, run), stride = scattering_stride(runs);
    Vec<T> scores[kTileGroups * kBlock];
    for (int64_t visit = part; visit < runs; visit += parts) {
      const int64_t start = begin + visit * stride % runs * run;
      for (int64_t first = start; first < std::min(end, start + run); first += kBlock) {
        const int keys = std::min<int64_t>(kBlock, end - first);
        for (int g = from; g < to; g += kTileGroups) {
          const int count = std::min(kTileGroups, to - g);
          scorer_->score(panel(g), count, head_start + first, keys, scores);
          for (int i = 0; i < count; ++i)
            offer(g + i, scores + i * kBlock, head_start, first, keys);
        }
      }
    }
  }

  const Scorer<T>* scorer_;
  int size_;
  Buffer<Group<T>> groups_;
  std::vector<Best<T>> best_;
  Buffer<Vec<T>> panels_, exact_panel_;
  Buffer<Entry<T>> entries_;
  Buffer<Slot<T>> slots_;
  Sieve<T> sieve_;
};

}  // namespace gsl::cpu::GSL_ISA
