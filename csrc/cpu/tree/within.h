// The keys within a radius of each query, by a walk of k-d trees.
//
// How many there are is not known until the walk ends. So `within` leaves each query's list
// wherever there is room, and `gather_lists` copies the lists to arrays of the right size.
#pragma once

#include "cpu/tree/kd_trees.h"
#include "cpu/tree/nearest_above.h"

namespace gsl::cpu::GSL_ISA {

// The search for the keys that beat each lane's level. It holds the keys that any lane keeps:
// nearby queries share most of them, so sorting these is less work than sorting each query's.
template <class T>
class AboveLevel {
 public:
  static constexpr bool kNearestFirst = false;

  // Returns the work done.
  int64_t find(const WithinJob&, const KdTrees<T>& trees, int64_t tree, const Group<T>& group,
               const Vec<T>* panel, Vec<T> level) {
    group_ = &group;
    level_ = level;
    counts_ = IntVec<T>{};
    size_ = 0;
    return trees.walk(tree, group, panel, *this);
  }

  GSL_INLINE IntVec<T> wants(Vec<T> score, int32_t) const { return ~(score <= level_); }

  GSL_INLINE void take(const Vec<T>* scores, int keys, KeyIds ids, uint32_t) {
    if (size_ + kLeaf > int64_t(scores_.size())) grow();
    const Vec<T> level = level_;
    uint32_t hits = 0;
    for (int j = keys - 1; j >= 0; --j) hits = 2 * hits + (beats(scores[j], level) != 0);
    Vec<T>* kept_scores = &scores_[size_];
    Key* kept_keys = &keys_[size_];
    IntVec<T> counts = counts_;
    const IntVec<T> self = group_->self;
    const uint32_t live = group_->live();
    int i = 0;
    for (; hits; hits &= hits - 1, ++i) {
      const int j = __builtin_ctz(hits);
      const int32_t key = ids.ids[j];
      const Vec<T> score = kept_scores[i] = scores[j];
      const IntVec<T> keeps = ~(score <= level) & (self != key) & (group_->last > key);
      kept_keys[i] = {key, lane_bits(keeps) & live};
      counts -= keeps;
    }
    counts_ = counts;
    size_ += i;
  }

  int64_t count(int lane) const { return counts_[lane]; }

  // Writes each lane's keys in ascending order from `starts[lane]`. It goes lane by lane through 64
  // keys at a time: a loop over one key's lanes would be mispredicted.
  void write(const WithinJob& job, const int64_t* starts) {
    int32_t* to_keys = job.lists.keys;
    T* to_scores = static_cast<T*>(job.lists.scores);
    int64_t next[kLanes<T>];
    std::copy_n(starts, group_->size, next);
    constexpr int kAtOnce = 64, kStep = kLanes<int32_t>;
    const Vec<T>* scores = scores_.data();
    const uint64_t* entries = sort(job.keys);
    for (int64_t left = size_; left > 0; left -= kAtOnce, entries += kAtOnce) {
      const int count = std::min<int64_t>(left, kAtOnce);
      int32_t lanes[kAtOnce] = {};
      for (int i = 0; i < count; ++i) lanes[i] = keys_[uint32_t(entries[i])].lanes;
      for (int lane = 0; lane < group_->size; ++lane) {
        uint64_t own = 0;
        for (int i = 0; i < kAtOnce; i += kStep)
          own |= uint64_t(lane_bits((load(lanes + i) & 1 << lane) != 0)) << i;
        int64_t at = next[lane];
        for (; own; own &= own - 1, ++at) {
          const uint64_t entry = entries[__builtin_ctzll(own)];
          to_keys[at] = entry >> 32;
          to_scores[at] = scores[uint32_t(entry)][lane];
        }
        next[lane] = at;
      }
    }
  }

 private:
  struct Key {
    int32_t index;
    uint32_t lanes;
  };

  __attribute__((noinline)) void grow() {
    scores_.resize(2 * size_ + 4 * kLeaf);
    keys_.resize(scores_.size());
  }

  // Each key's index above its place, sorted. It is a radix sort whose digits have about as many
  // values as there are keys.
  const uint64_t* sort(int64_t keys) {
    constexpr int kWidestDigit = 10;
    const auto bits_of = [](uint64_t x) { return 64 - __builtin_clzll(x | 1); };
    const int64_t size = size_;
    const int bits = bits_of(keys - 1);
    const int passes = ceil_div(bits, std::clamp(bits_of(size), 4, kWidestDigit));
    const int width = ceil_div(bits, passes);
    uint64_t *from = entries_.reserve(2 * keys_.size()), *to = from + size;
    for (int64_t i = 0; i < size; ++i) from[i] = uint64_t(keys_[i].index) << 32 | i;
    for (int shift = 32; shift < 32 + bits; shift += width, std::swap(from, to)) {
      const auto digit = [=](uint64_t entry) { return entry >> shift & ((1 << width) - 1); };
      uint32_t starts[1 << kWidestDigit];
      std::fill_n(starts, 1 << width, 0);
      for (int64_t i = 0; i < size; ++i) ++starts[digit(from[i])];
      for (uint32_t i = 0, sum = 0; i < 1u << width; ++i) sum += std::exchange(starts[i], sum);
      for (int64_t i = 0; i < size; ++i) to[starts[digit(from[i])]++] = from[i];
    }
    return from;
  }

  const Group<T>* group_;
  Vec<T> level_;
  IntVec<T> counts_;
  int64_t size_;
  std::vector<Vec<T>> scores_;
  std::vector<Key> keys_;
  Buffer<uint64_t> entries_;
};

// The job's pairs, as the trees and the groups read them.
inline SelectJob pairs_of(const WithinJob& job) {
  SelectJob pairs{};
  pairs.pair = Pair::kL2;
  pairs.heads = pairs.key_heads = 1;
  pairs.queries = job.queries, pairs.keys = job.keys, pairs.dim = job.dim;
  pairs.query = job.query, pairs.key = job.key;
  pairs.spans = job.spans, pairs.exclude_self = job.exclude_self;
  return pairs;
}

template <class T, class Search>
void list_keys(const WithinJob& job, const Runtime& runtime) {
  constexpr int W = kLanes<T>;
  const SelectJob pairs = pairs_of(job);
  const Graphs graphs(pairs);
  if (!graphs.are_disjoint()) throw std::invalid_argument("the keys of two graphs overlap");
  const KdTrees<T> trees(pairs, graphs, runtime);
  const Lists& lists = job.lists;
  prefer_huge_pages(lists.keys, job.room * sizeof(int32_t));
  prefer_huge_pages(lists.scores, job.room * sizeof(T));

  std::atomic<int64_t> used{0};
  const auto write = [&](const Group<T>& group, Search& search) {
    int64_t total = 0, starts[W];
    for (int lane = 0; lane < group.size; ++lane) total += search.count(lane);
    int64_t end = used.fetch_add(total);
    for (int lane = 0; lane < group.size; end += search.count(lane++)) starts[lane] = end;
    if (end <= job.room) search.write(job, starts);
    // These scattered writes come last, so that the next walk hides their cache misses.
    for (int lane = 0; lane < group.size; ++lane) {
      job.counts[group.query[lane]] = search.count(lane);
      lists.starts[group.query[lane]] = starts[lane];
    }
  };

  struct alignas(64) Scratch {
    Buffer<Vec<T>> panel;
    Search search;
  };
  std::vector<Scratch> scratch(runtime.threads);
  bool probing = true;
  const auto run = [&](const Task& task, int thread) {
    auto& [panel, search] = scratch[thread];
    int64_t work = 0;
    for (int64_t at = 0; at < task.queries.size(); at += W) {
      Group<T> group;
      group.load(pairs, task.queries.part(at, W));
      trees.scorer().pack(group, panel.reserve(job.dim));
      const Vec<T> level = group.gather(pairs, job.level, 0);
      work += search.find(job, trees, task.tree, group, panel.data(), level);
      if (!probing) write(group, search);
    }
    return work;
  };
  if (std::isfinite(job.most_work) && trees.probe(run) > job.most_work) return;
  probing = false;
  trees.for_each_task(run);
}

template <class T>
void within(const WithinJob& job, const Runtime& runtime) {
  (job.limit ? list_keys<T, NearestAboveLevel<T>> : list_keys<T, AboveLevel<T>>)(job, runtime);
}

template <class T>
void gather_lists(const GatherListsJob& job, const Runtime& runtime) {
  const Lists& lists = job.lists;
  const T* scores = static_cast<const T*>(lists.scores);
  T* values = static_cast<T*>(job.values);
  const int64_t edges = job.ptr[job.queries];
  for (int64_t* out : {job.row, job.col}) prefer_huge_pages(out, edges * sizeof(int64_t));
  prefer_huge_pages(values, edges * sizeof(T));
  parallel_each(runtime, job.queries, 20 + 2.0 * edges / job.queries, [&](int64_t i) {
    const int64_t later = lists.starts[std::min(i + 8, job.queries - 1)];
    __builtin_prefetch(lists.keys + later);
    if (values) __builtin_prefetch(scores + later);
    const int64_t from = lists.starts[i], to = job.ptr[i], count = job.ptr[i + 1] - to;
    std::fill_n(job.row + to, count, job.first_row + i);
    std::copy_n(lists.keys + from, count, job.col + to);
    if (values) std::copy_n(scores + from, count, values + to);
  });
}

}  // namespace gsl::cpu::GSL_ISA
