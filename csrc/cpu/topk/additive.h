// The additive route, for a score with no pair term and no mask: rank = key_bias[j].
//
// All queries rank keys alike, so one list of the best k + 1 (one may be the query itself) serves
// a whole graph. Under a causal mask the list is extended from each query to the next.
#pragma once

#include <vector>

#include "cpu/parallel.h"
#include "cpu/topk/parts/group.h"

namespace gsl::cpu::GSL_ISA {

template <class T>
class BestKeys {
 public:
  struct Key {
    T bias;
    int32_t index;
  };

  BestKeys(const T* bias, int64_t capacity) : bias_(bias), capacity_(capacity) {}

  // The best keys of `[first, last)`, best first. A range that extends the last one reuses it.
  const std::vector<Key>& of(int64_t first, int64_t last) {
    if (first != first_ || last < last_) {
      keys_.clear();
      first_ = last_ = first;
    }
    if (last == last_) return keys_;
    const auto before = [](Key a, Key b) {
      const bool a_nan = a.bias != a.bias, b_nan = b.bias != b.bias;
      if (a_nan != b_nan) return a_nan;
      return a_nan || a.bias == b.bias ? a.index < b.index : a.bias > b.bias;
    };
    for (; last_ < last; ++last_) {
      const Key key{bias_ ? bias_[last_] : 0, int32_t(last_)};
      if (int64_t(keys_.size()) == capacity_) {
        if (key.bias <= keys_.back().bias || !before(key, keys_.back())) continue;
        keys_.pop_back();
      }
      keys_.insert(std::upper_bound(keys_.begin(), keys_.end(), key, before), key);
    }
    return keys_;
  }

 private:
  const T* bias_;
  int64_t capacity_, first_ = 0, last_ = 0;
  std::vector<Key> keys_;
};

template <class T>
void rank_keys_once(const SelectJob& job, const Runtime& runtime) {
  job.record(Route::kAdditive);
  constexpr int W = kLanes<T>;
  const int threads =
      threads_for(runtime, job.heads * (job.queries * (20.0 + 5 * job.k) + job.keys));
  // Each piece may scan all keys again, so there are few of them.
  const int64_t pieces = ceil_div(threads, job.heads), step = ceil_div(job.queries, pieces);
  parallel_for(runtime, threads, job.heads * pieces, [&](int64_t task, int) {
    const Queries queries = Queries{task / pieces, 0, job.queries}.part(task % pieces * step, step);
    const T* bias = static_cast<const T*>(job.key_bias);
    BestKeys<T> best(bias ? bias + job.key_head(queries.head) * job.keys : bias, job.k + 1);
    Buffer<Slot<T>> slots(job.k);
    Group<T> group;
    for (int64_t i = 0; i < queries.size(); i += W) {
      group.load(job, queries.part(i, W));
      std::fill_n(slots.data(), job.k, Slot<T>{Vec<T>{}, splat<Int<T>>(-1)});
      for (int lane = 0; lane < group.size; ++lane) {
        int64_t r = 0;
        for (const auto key : best.of(group.first[lane], group.last[lane])) {
          if (key.index == group.self[lane] || r == job.k) continue;
          slots[r].score[lane] = key.bias;
          slots[r++].index[lane] = key.index;
        }
      }
      group.write(job, slots.data());
    }
  });
}

}  // namespace gsl::cpu::GSL_ISA
