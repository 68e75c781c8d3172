// Scores scattered pairs and offers them to the lists, in batches, so that rows are fetched ahead.
#pragma once

#include "cpu/cells/lists.h"

namespace gsl::cpu::GSL_ISA::cells {

// One thread's batch. Pairs are given by the places of their query and their key.
template <class T>
class Offers {
 public:
  // With `mutual`, queries and keys have the same places and ids, and a pair is offered to both its
  // rows.
  Offers(const SelectJob& job, BestLists& lists, const int64_t* key_order, bool mutual)
      : job_(job), lists_(lists), key_order_(key_order), mutual_(mutual) {}

  // Calls `find(add)`, which calls `add(place, key_place, wanted)` at most kRoom times.
  template <class Find>
  GSL_INLINE void collect(Find find) {
    Places* end = pairs_ + size_;
    find([&end](int32_t place, int32_t key_place, bool wanted) __attribute__((always_inline)) {
      *end = {place, key_place};
      end += wanted;
    });
    size_ = end - pairs_;
    if (size_ >= kBatch * 3 / 4) flush();
  }

  __attribute__((noinline)) void flush() {
    for (int first = 0; first < size_; first += kBatch) {
      const int count = std::min(kBatch, size_ - first);
      job_.pair == Pair::kL2 ? offer<Pair::kL2>(pairs_ + first, count)
                             : offer<Pair::kDot>(pairs_ + first, count);
    }
    size_ = 0;
  }

  static constexpr int kRoom = kBlock * W;

 private:
  static constexpr int kBatch = 256;
  struct Places {
    int32_t query, key;
  };

  // Sums along the rows in vectors, four pairs at a time. Swapping a pair's rows changes no bit.
  template <Pair P>
  void offer(const Places* pairs, int count) {
    constexpr int N = 4, kMost = kBatch + kAhead + N;
    const T *queries = static_cast<const T*>(job_.query), *keys = static_cast<const T*>(job_.key);
    const int64_t dim = job_.dim, *order = lists_.order, *key_order = key_order_;
    int32_t rows[kMost], columns[kMost];
    for (int i = 0; i < count; ++i) {
      rows[i] = order[pairs[i].query], columns[i] = key_order[pairs[i].key];
    }
    std::fill_n(rows + count, kAhead + N, rows[count - 1]);
    std::fill_n(columns + count, kAhead + N, columns[count - 1]);

    float scores[kMost];
    for (int first = 0; first < count; first += N) {
      const T *query[N], *key[N];
      Vec<T> sum[N] = {};
      GSL_UNROLL
      for (int i = 0; i < N; ++i) {
        query[i] = queries + rows[first + i] * dim;
        key[i] = keys + columns[first + i] * dim;
        GSL_UNROLL
        for (int line = 0; line < 4; ++line) {
          __builtin_prefetch(keys + columns[first + i + kAhead] * dim + line * 64 / sizeof(T));
          __builtin_prefetch(queries + rows[first + i + kAhead] * dim + line * 64 / sizeof(T));
        }
      }
      along_row<T>(dim, [&](int64_t, auto get, auto) __attribute__((always_inline)) {
        GSL_UNROLL
        for (int i = 0; i < N; ++i) {
          sum[i] = add_feature<P, Math>(sum[i], get(query[i]), get(key[i]), sum[i]);
        }
      });
      GSL_UNROLL
      for (int i = 0; i < N; ++i) scores[first + i] = sum_lanes(sum[i]);
    }

    // Bars are read into a mask first, so that no load waits for the address of a store.
    Offer passed[2 * kMost], *end = passed;
    const auto same_id = [&, ids = job_.groups, queries = job_.queries](int i) {
      return ids && ids[rows[i]] == ids[queries + columns[i]];
    };
    const auto pass = [&, &lists = lists_](auto offer, auto is_self) {
      for (int first = 0; first < count; first += 64) {
        uint64_t mask = 0;
        for (int i = first; i < std::min(count, first + 64); ++i) {
          const bool eligible = !is_self(i) & !same_id(i);
          mask |= uint64_t(eligible & !(scores[i] < lists.bar(offer(i).place))) << (i - first);
        }
        for (; mask; mask &= mask - 1) *end++ = offer(first + __builtin_ctzll(mask));
      }
    };
    pass([&](int i) { return Offer{pairs[i].query, columns[i], scores[i]}; },
         [&, exclude = job_.exclude_self != 0, own = job_.spans](int i) {
           return exclude & ((own ? own[rows[i]] : rows[i]) == columns[i]);
         });
    if (!mutual_) return lists_.insert<false>(passed, end - passed);
    pass([&](int i) { return Offer{pairs[i].key, rows[i], scores[i]}; },
         [&](int i) { return rows[i] == columns[i]; });
    lists_.insert<true>(passed, end - passed);
  }

  const SelectJob& job_;
  BestLists& lists_;
  const int64_t* key_order_;
  const bool mutual_;
  Places pairs_[kBatch + kRoom];
  int size_ = 0;
};

}  // namespace gsl::cpu::GSL_ISA::cells
