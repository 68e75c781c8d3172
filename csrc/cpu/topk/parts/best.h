// The running top k of a group of queries, one query in each lane.
//
// A score that beats its lane's k-th is a hit. Hits wait in a buffer, and when one lane's is full
// a sorting network merges all lanes at once. Keys may come in any order.
#pragma once

#include "cpu/parallel.h"
#include "cpu/simd/pairs.h"
#include "cpu/topk/parts/entry.h"
#include "cpu/topk/parts/network.h"

namespace gsl::cpu::GSL_ISA {

// The indices of a block's keys: `ids[j]`, or `lowest + j` without them.
struct KeyIds {
  int32_t lowest;
  const int32_t* ids = nullptr;

  int32_t operator[](int j) const { return ids ? ids[j] : lowest + j; }
};

struct AnyLane {
  uint32_t operator()(int) const { return ~0u; }
};

// The keys of a block that some lane hit. Each entry is `position << 16 | a bit for each lane`.
struct Hits {
  uint32_t queue[kBlock * kLanes<float> + 1];
  int size;

  // Finds where `score(j)` beats `bar(j)`, in the `live` lanes that `allowed(j)` has too. Most
  // runs of keys hold no hit, and a first pass drops those without a branch.
  template <class Score, class Bar, class Allowed>
  GSL_INLINE void find(int keys, uint32_t live, Score score, Bar bar, Allowed allowed) {
    constexpr int kKeysAtOnce = 6;
    int runs[kBlock / kKeysAtOnce + 1], count = 0, found = 0, j = 0;
    for (; j + kKeysAtOnce <= keys; j += kKeysAtOnce) {
      runs[count] = j;
      count += (any_beats<kKeysAtOnce>([&](int i) { return score(j + i); },
                                       [&](int i) { return bar(j + i); }) &
                live) != 0;
    }
    const auto check = [&](int at) __attribute__((always_inline)) {
      const uint32_t lanes = beats(score(at), bar(at)) & allowed(at) & live;
      queue[found] = at << 16 | lanes;
      found += lanes != 0;
    };
    for (int run = 0; run < count; ++run) {
      GSL_UNROLL
      for (int i = 0; i < kKeysAtOnce; ++i) check(runs[run] + i);
    }
    for (; j < keys; ++j) check(j);
    size = found;
  }

  // Calls `use(position, lane)` for each hit. A vector's other hits go to the back of the queue,
  // because an inner loop over them would be mispredicted.
  template <class Use>
  GSL_INLINE void drain(Use use) {
    for (int at = 0, end = size; at < end; ++at) {
      const uint32_t hit = queue[at], rest = hit & (hit - 1);
      queue[end] = rest;
      end += uint16_t(rest) != 0;
      use(hit >> 16, __builtin_ctz(hit));
    }
  }
};

template <class T>
class Best {
  using E = Entry<T>;
  static constexpr int W = kLanes<T>;

 public:
  // Starts again, for the best `k`. Lists that one thread holds may share `scratch`.
  void reset(int64_t k, Buffer<E>* scratch) {
    k_ = k;
    size_ = network_size(k);
    scratch_ = scratch;
    list_.reserve(E::kParts * size_);
    waiting_.reserve(size_);
    restart();
  }

  void restart() {
    std::fill_n(count_, W, 0);
    empty_ = true;
    kth_ = {splat(kNaN<T>), splat<Int<T>>(-1)};
    below_kth_ = kth_.score;
  }

  // The score that a key of index `lowest` or more must exceed to enter. A key that might win a
  // tie, by a lower index, gets a bar just below the k-th score. While a lane has fewer than k
  // keys its bar is NaN, which everything beats.
  Vec<T> bar(int32_t lowest) const { return kth_.index < lowest ? kth_.score : below_kth_; }

  // Offers a block of scores to the `live` lanes. `allowed(j)` gives those that may take key j.
  template <class Score, class Allowed = AnyLane>
  GSL_INLINE void offer(Score score, int keys, KeyIds ids, uint32_t live, Allowed allowed = {}) {
    Hits hits;
    hits.find(keys, live, score, [to_beat = bar(ids.lowest)](int) { return to_beat; }, allowed);
    if (hits.size) take(score, ids, hits);
  }

  GSL_INLINE void push(int lane, T score, int32_t index) {
    const int64_t place = count_[lane]++;
    Slot<T>& slot = waiting_[place];
    slot.score[lane] = score;
    slot.index[lane] = index;
    if (__builtin_expect(place + 1 == size_, 0)) flush();
  }

  // Merges the buffered hits into the lists.
  __attribute__((noinline)) void flush() {
    const IntVec<T> count = load(count_);
    merge(*std::max_element(count_, count_ + W), [&](int64_t i) {
      return Slot<T>{waiting_[i].score, count > Int<T>(i) ? waiting_[i].index : splat<Int<T>>(-1)};
    });
    std::fill_n(count_, W, 0);
  }

  // Merges the slots `slot(0)` to `slot(count - 1)`; `count <= network_size(k)`.
  template <class Slots>
  GSL_INLINE void merge(int64_t count, Slots slot) {
    if (count == 0) return;
    E* to = empty_ ? list_.data() : scratch_->reserve(E::kParts * size_);
    for (int64_t i = 0; i < count; ++i) E::pack(slot(i), to + i, size_);
    merge_packed(to, count);
  }

  // Each lane's entry in this place, counted from the best. Call `flush` first.
  Slot<T> operator[](int64_t r) const { return empty_ ? kth_ : E::unpack(&list_[r], size_); }

 private:
  template <class Score>
  __attribute__((noinline)) void take(Score score, KeyIds ids, Hits& hits) {
    // Where most lanes hit, as in the first block or on sorted keys, merging whole vectors is
    // cheaper than buffering hit by hit. A sample of the hits decides.
    int sample = 0;
    if (hits.size >= kRun) {
      for (int i = 0; i < kRun; ++i) {
        sample += __builtin_popcount(uint16_t(hits.queue[i * hits.size / kRun]));
      }
    }
    if (sample <= kRun * std::max(1, size_ <= 32 ? W / 4 : W / 2)) {
      return hits.drain([&](int j, int lane) { push(lane, score(j)[lane], ids[j]); });
    }
    const IntVec<T> lane_bit = 1 << lane_numbers<T>();
    for (int64_t done = 0; done < hits.size; done += size_) {
      merge(std::min(size_, hits.size - done), [&](int64_t i) {
        const Int<T> hit = hits.queue[done + i], j = hit >> 16;
        return Slot<T>{score(j), (lane_bit & hit) != 0 ? splat<Int<T>>(ids[j]) : splat<Int<T>>(-1)};
      });
    }
  }

  __attribute__((noinline)) void merge_packed(E* entries, int64_t count) {
    const int64_t sorted = network_size(count);
    for (int64_t part = 0; part < E::kParts * size_; part += size_) {
      for (int64_t i = count; i < (empty_ ? size_ : sorted); ++i) entries[part + i] = E{};
      sort_entries(entries + part, sorted);
      if (!empty_) merge_entries(&list_[part], size_, entries + part, count);
    }
    empty_ = false;
    kth_ = (*this)[k_ - 1];
    // Strictly below the k-th score; NaN if that is infinite, where nothing is strictly below.
    const Vec<T> s = kth_.score;
    using Limits = std::numeric_limits<T>;
    below_kth_ = s - (Math::abs(s) * Limits::epsilon() + Limits::min()) + (s - s);
  }

  Slot<T> kth_;  // an empty entry's score is NaN
  Vec<T> below_kth_;
  Int<T> count_[W];
  int64_t k_, size_;
  bool empty_;
  Buffer<E> list_;  // [parts, size], sorted
  Buffer<Slot<T>> waiting_;
  Buffer<E>* scratch_;
};

}  // namespace gsl::cpu::GSL_ISA
