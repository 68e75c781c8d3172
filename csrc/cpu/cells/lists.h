// Each query's best keys so far, for pairs that come in any order, from any thread, and perhaps
// more than once. A list's first k entries depend only on the set of pairs that it was offered.
//
// Queries are numbered by their *place* in an order that puts similar ones together.
#pragma once

#include <thread>

#include "cpu/cells/sketch.h"
#include "cpu/topk/parts/entry.h"

namespace gsl::cpu::GSL_ISA::cells {

// A key for the query in some place.
struct Offer {
  int32_t place, key;
  float score;
};

class BestLists {
  // An entry is one word of `Entry<float>`, which sorts as a double. 0 is the empty entry.
  using Entries = Vec<double>;
  static constexpr int kPerVector = kLanes<double>;

 public:
  // In an exact search, spare entries hold the keys that rounding may put among the first k.
  BestLists(const NeighboursJob& job, const int64_t* order, const Runtime& runtime)
      : order(order),
        size(ceil_div(job.select.k + (job.exact ? 2 : 0), kPerVector) * kPerVector),
        job_(job),
        entries_(job.select.queries * size),
        bars_(new std::atomic<float>[job.select.queries]),
        locks_(new std::atomic<bool>[job.select.queries]) {
    parallel_each(runtime, job.select.queries, size, [&](int64_t place) {
      std::fill_n(of(place), size, 0);
      std::atomic_init(&bars_[place], -kInfinity<float>);
      std::atomic_init(&locks_[place], false);
    });
  }

  // A key that scores less cannot be among the query's best k.
  float bar(int64_t place) const { return bars_[place].load(std::memory_order_relaxed); }

  int32_t key(int64_t place, int64_t rank) const {
    const auto bits = bit_cast<uint64_t>(of(place)[rank]);
    return bits ? ~bits & 0x7FFFFFFF : -1;
  }
  float score(int64_t place, int64_t rank) const { return score_of(of(place)[rank]); }

  void lock(int64_t place) {
    while (locks_[place].exchange(true, std::memory_order_acquire)) std::this_thread::yield();
  }
  void unlock(int64_t place) { locks_[place].store(false, std::memory_order_release); }

  // `Shared` says that other threads may reach the same lists.
  template <bool Shared>
  __attribute__((noinline)) void insert(const Offer* offers, int count) {
    double* const entries = entries_.data();
    const int64_t length = size, k = job_.select.k;
    const bool exact = job_.exact;
    for (int i = 0; i < count; ++i) {
      prefetch_row(entries + offers[std::min(i + kAhead, count - 1)].place * length, length);
      const auto [place, key, score] = offers[i];
      const auto bits =
          to_ordered<32>(bit_cast<uint32_t>(score == score ? score + 0 : kNaN<float>));
      const double entry = bit_cast<double>(uint64_t(bits) << 31 | (~key & 0x7FFFFFFF));
      double* list = entries + place * length;
      if (Shared) lock(place);
      length <= 8 * kPerVector ? merge(list, length, entry) : shift(list, length, entry);
      const float kth = score_of(list[k - 1]);
      bars_[place].store(exact ? kth - tolerance(place, kth) : kth, std::memory_order_relaxed);
      if (Shared) unlock(place);
    }
  }

  const int64_t* const order;  // the query in each place
  const int64_t size;          // of each list

 private:
  double* of(int64_t place) const { return &entries_[place * size]; }

  static float score_of(double entry) {
    const auto bits = bit_cast<uint64_t>(entry);
    return bits ? bit_cast<float>(from_ordered<32>(uint32_t(bits >> 31))) : -kInfinity<float>;
  }

  // Inserts with no branch. An entry that is listed already becomes the empty one.
  static GSL_INLINE void merge(double* list, int64_t length, double entry) {
    Vec<int64_t> listed{};
    for (int64_t i = 0; i < length; i += kPerVector) listed |= load(list + i) == entry;
    sink(list, list + length, bit_cast<double>(bit_cast<int64_t>(entry) & -!lane_bits(listed)));
  }

  // Inserts in a long list, of which most stays where it is.
  static GSL_INLINE void shift(double* list, int64_t length, double entry) {
    int64_t above = 0;  // whole vectors
    for (int64_t i = 2 * kPerVector - 1; i < length; i += 2 * kPerVector) above += list[i] > entry;
    double* at = list + above * 2 * kPerVector;
    double* const end = list + length;
    if (at == end) return;
    const Entries first = load(at), second = load(std::min(at + kPerVector, end - kPerVector));
    if (lane_bits((first == entry) | (second == entry))) return;
    sink(at, end, entry);
  }

  // Each place keeps its entry, or takes the lesser of the new one and the one before it.
  static GSL_INLINE void sink(double* at, double* end, double entry) {
    for (Entries before = splat(kInfinity<double>); at < end; at += kPerVector) {
      const Entries own = load(at);
      const Entries shifted = shift_in(before, own, std::make_index_sequence<kPerVector>());
      store(at, larger(own, smaller(shifted, splat(entry))));
      before = own;
    }
  }

  // The last lane of `before`, then all but the last of `own`.
  template <size_t... I>
  static GSL_INLINE Entries shift_in(Entries before, Entries own, std::index_sequence<I...>) {
#if defined(__clang__)
    return __builtin_shufflevector(before, own, (I + kPerVector - 1)...);
#else
    return __builtin_shuffle(before, own, Vec<int64_t>{(I + kPerVector - 1)...});
#endif
  }

  // Twice the most by which two orders of summing a score can differ, underflow included.
  float tolerance(int64_t place, float score) const {
    const float terms = job_.factor ? job_.offset / job_.factor[place] : job_.offset;
    return 2 * rounding(job_.select.dim) * (std::abs(score) + terms) + 1e-28f;
  }

  const NeighboursJob& job_;
  Buffer<double> entries_;
  std::unique_ptr<std::atomic<float>[]> bars_;
  std::unique_ptr<std::atomic<bool>[]> locks_;
};

}  // namespace gsl::cpu::GSL_ISA::cells
