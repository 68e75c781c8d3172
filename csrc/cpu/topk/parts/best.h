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

// A bar that `score` beats. It is NaN, which everything beats, where the score is infinite.
template <class V>
GSL_INLINE V just_below(V score) {
  using Limits = std::numeric_limits<Lane<V>>;
  return score - (Math::abs(score) * Limits::epsilon() + Limits::min()) + (score - score);
}

struct AnyLane {
  uint32_t operator()(int) const { return ~0u; }
};

// A bit for each key of a block and each lane.
template <class T>
class Hits {
  static constexpr int W = kLanes<T>, kKeys = 64 / W;  // in a word

 public:
  // Finds where `score(j)` beats `bar(j)`, in the `live` lanes that `allowed(j)` has too. No branch
  // and no address depends on a score, as it would stall the CPU.
  template <class Score, class Bar, class Allowed>
  GSL_INLINE void find(int keys, uint32_t live, Score score, Bar bar, Allowed allowed) {
    constexpr uint32_t kAll = (1u << W) - 1;
    const uint64_t all_live = ~uint64_t{0} / kAll * live;
    uint32_t filled = 0;
    const auto put = [&](int w, uint64_t word) __attribute__((always_inline)) {
      filled |= uint32_t{(words_[w] = word & all_live) != 0} << w;
    };
    for (int w = 0, j = 0; j + kKeys <= keys; ++w, j += kKeys) {
      uint64_t on = 0;
      GSL_UNROLL
      for (int i = 0; i < kKeys; ++i) on |= uint64_t{allowed(j + i) & kAll} << i * W;
      put(w,
          on & each_beats([&](int i) { return score(j + i); }, [&](int i) { return bar(j + i); }));
    }
    if (const int rest = keys % kKeys) {
      uint64_t word = 0;
      for (int j = keys - 1; j >= keys - rest; --j)
        word = word << W | (beats(score(j), bar(j)) & allowed(j));
      put(keys / kKeys, word);
    }
    filled_ = filled;
  }

  bool any() const { return filled_; }
  uint32_t lanes(uint32_t j) const { return words_[j / kKeys] >> j % kKeys * W & ((1u << W) - 1); }

  int count(int keys) const {
    int total = 0;
    for (int w = 0; w * kKeys < keys; ++w) total += __builtin_popcountll(words_[w]);
    return total;
  }

  // Calls `use(j, lane)` for each hit. One loop, as an inner one would be mispredicted.
  template <class Use>
  GSL_INLINE void drain(Use use) {
    for (uint32_t filled = filled_; filled;) {
      const uint32_t w = __builtin_ctz(filled), bit = __builtin_ctzll(words_[w]);
      words_[w] &= words_[w] - 1;
      filled &= filled - (words_[w] == 0);
      use(w * kKeys + bit / W, bit % W);
    }
  }

 private:
  uint64_t words_[kBlock / kKeys];
  uint32_t filled_;  // a bit for each word that is not 0
};

template <class T>
class Best {
  using E = Entry<T>;
  static constexpr int W = kLanes<T>;

 public:
  // Starts again, for the best `k` in the first `lanes` lanes. Lists that one thread holds may
  // share `scratch`.
  void reset(int64_t k, Buffer<E>* scratch, int lanes = W) {
    k_ = k;
    lanes_ = lanes;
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
    Hits<T> hits;
    hits.find(keys, live, score, [to_beat = bar(ids.lowest)](int) { return to_beat; }, allowed);
    if (hits.any()) take(score, keys, ids, hits);
  }

  // The same, where `eligible(j)` is true in the lanes that may take key j.
  template <class Score, class Eligible>
  GSL_INLINE void offer_eligible(Score score, int keys, KeyIds ids, uint32_t live,
                                 Eligible eligible) {
    // A score of -inf beats no bar but NaN, and is cheaper than a second test.
    const Vec<T> to_beat = bar(ids.lowest);
    if (lane_bits(to_beat != to_beat) & live) {
      return offer(score, keys, ids, live, [=](int j) { return lane_bits(eligible(j)); });
    }
    offer([=](int j) { return eligible(j) ? score(j) : -splat(kInfinity<T>); }, keys, ids, live);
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

  // Merges the slots `slot(0)` to `slot(count - 1)`.
  template <class Slots>
  GSL_INLINE void merge(int64_t count, Slots slot) {
    for (int64_t done = 0; done < count; done += size_) {
      const int64_t size = size_, now = std::min(size, count - done);
      E* to = empty_ ? list_.data() : scratch_->reserve(E::kParts * size);
      for (int64_t i = 0; i < now; ++i) E::pack(slot(done + i), to + i, size);
      merge_packed(to, now);
    }
  }

  // Each lane's entry in this place, counted from the best. Call `flush` first.
  Slot<T> operator[](int64_t r) const { return empty_ ? kth_ : E::unpack(&list_[r], size_); }

 private:
  template <class Score>
  __attribute__((noinline)) void take(Score score, int keys, KeyIds ids, Hits<T>& hits) {
    // Where most lanes hit, as on sorted keys, merging whole vectors is cheaper than buffering hit
    // by hit, unless the list is far longer.
    const int count = hits.count(keys), most = std::max(1, size_ <= 32 ? W / 4 : W / 2);
    const int fewest = std::max<int64_t>(kRun, size_ / 2);
    int hit[kBlock + 1], size = 0;
    if (count > fewest * most && 2 * count > keys) {
      for (int j = 0; j < keys; ++j) hit[size] = j, size += hits.lanes(j) != 0;
    }
    if (size < fewest || count <= size * most) {
      return hits.drain([&](int j, int lane) { push(lane, score(j)[lane], ids[j]); });
    }
    const IntVec<T> lane_bit = 1 << lane_numbers<T>();
    merge(size, [&](int64_t i) {
      const int j = hit[i];
      const auto on = (lane_bit & Int<T>(hits.lanes(j))) != 0;
      return Slot<T>{score(j), on ? splat<Int<T>>(ids[j]) : splat<Int<T>>(-1)};
    });
  }

  __attribute__((noinline)) void merge_packed(E* entries, int64_t count) {
    const int64_t sorted = network_size(count);
    for (int part = 0; part < E::kParts; ++part) {
      E* own = entries + part * size_;
      for (int64_t i = count; i < (empty_ ? size_ : sorted); ++i) own[i] = E{};
      if (part >= lanes_) continue;
      sort_lanes(own, count, ceil_div(lanes_ - part, E::kParts));
      if (!empty_) merge_entries(&list_[part * size_], size_, own, count);
    }
    empty_ = false;
    kth_ = (*this)[k_ - 1];
    below_kth_ = just_below(kth_.score);
  }

  Slot<T> kth_;  // an empty entry's score is NaN
  Vec<T> below_kth_;
  Int<T> count_[W];
  int64_t k_, size_;
  int lanes_;
  bool empty_;
  Buffer<E> list_;  // [parts, size], sorted
  Buffer<Slot<T>> waiting_;
  Buffer<E>* scratch_;
};

}  // namespace gsl::cpu::GSL_ISA
