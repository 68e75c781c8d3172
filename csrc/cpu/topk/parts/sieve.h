// The *sieve*: a tile's best keys in a range, from ranks that are held until all are known.
//
// A running list takes in about k·ln(keys / k) keys on the way to its best k. The sieve instead
// deals the keys into 2k bins. The k-th highest of the bins' maxima is a floor that at least k keys
// reach, and typically 1.4·k. Only those are listed and sorted.
//
// Where few keys will reach the floor, it deals and searches the maxima of *quads*, four keys in a
// row, and reads the ranks again only in the quads that reach it.
#pragma once

#include <array>

#include "cpu/topk/parts/best.h"

namespace gsl::cpu::GSL_ISA {

// In place of a function that gives the lanes in which key j is eligible.
struct AllEligible {};

// For each byte, the places of its set bits.
alignas(32) inline constexpr auto kSetBits = [] {
  std::array<std::array<int32_t, 8>, 256> places{};
  for (int byte = 0; byte < 256; ++byte) {
    for (int bit = 0, count = 0; bit < 8; ++bit) {
      if (byte >> bit & 1) places[byte][count++] = bit;
    }
  }
  return places;
}();

// The maxima of at least 2k bins, for each lane.
template <class T>
class Bins {
 public:
  void reset(int64_t k) {
    k_ = k;
    half_ = ceil_div(std::max<int64_t>(k, 16), kRun) * kRun;
    second_ = network_size(half_);
    next_ = 0;
    std::fill_n(bins_.reserve(2 * second_), 2 * second_, Bin{-splat(kInfinity<T>)});
  }

  // Neighbours go to different bins, so sorted keys do no harm. `count` is a multiple of kRun.
  GSL_INLINE void deal(const Vec<T>* ranks, int count) {
    const int64_t half = half_, second = second_;
    Bin* bins = bins_.data();
    int64_t at = next_;
    for (int j = 0; j < count; j += kRun) {
      GSL_UNROLL
      for (int i = 0; i < kRun; ++i) {
        Vec<T>& highest = bins[at + i].highest;
        highest = ranks[j + i] > highest ? ranks[j + i] : highest;
      }
      at = at < second ? at + second : at - second + kRun == half ? 0 : at - second + kRun;
    }
    next_ = at;
  }

  // The k-th highest maximum of the first `lanes` lanes. `tied` gets those where it is the lowest.
  Vec<T> floor(int lanes, uint32_t& tied) {
    Bin *a = &bins_[0], *b = &bins_[second_];
    sort_lanes(a, half_, lanes);
    sort_lanes(b, half_, lanes);
    Vec<T> kth = splat(kInfinity<T>);
    for (int64_t i = 0; i < k_; ++i)
      kth = smaller(kth, larger(a[i].highest, b[k_ - 1 - i].highest));
    tied = lane_bits(smaller(a[half_ - 1].highest, b[half_ - 1].highest) == kth);
    return kth;
  }

 private:
  struct Bin {
    using Word = T;
    Vec<T> highest;  // never NaN

    static GSL_INLINE void order(Bin& high, Bin& low) {
      const Vec<T> a = high.highest, b = low.highest;
      high.highest = larger(a, b);
      low.highest = smaller(a, b);
    }
  };

  int64_t k_, half_, second_, next_;  // two halves of `half_` bins, from 0 and from `second_`
  Buffer<Bin> bins_;
};

template <class T>
class Sieve {
  static constexpr int W = kLanes<T>;
  static constexpr int kWord = 32, kWords = kBlock / kWord;  // keys in a word; words in a block
  static constexpr int kQuads = kBlock / 4;                  // in a block; they share a word
  static constexpr int kStride = kTileGroups * kBlock;       // from a group's block to its next
  static constexpr int kPiece = 32;                          // blocks that are listed at a time
  using Bits = Vec<std::make_unsigned_t<Int<T>>>;            // a word for each lane

 public:
  // Starts again, for the best `keep` of the keys `[begin, end)`.
  void reset(int64_t keep, int64_t begin, int64_t end) {
    const int64_t keys = end - begin;
    keep_ = keep;
    begin_ = begin;
    blocks_ = ceil_div(keys, kBlock);
    has_floor_ = keys > 2 * keep;
    has_quads_ = keys >= 16 * std::max<int64_t>(keep, 16);
    ranks_.reserve(blocks_ * kStride);
    eligible_.reserve(kTileGroups * blocks_ * kWords);
    if (has_quads_) quads_.reserve(kTileGroups * blocks_ * kQuads);
    for (int g = 0; g < kTileGroups && has_floor_; ++g) bins_[g].reset(keep);
    list_size_ = (std::min(keys, 2 * keep + kPiece * kBlock) / 32 + 1) * 32 + 16;
    lists_.reserve(W * list_size_);
  }

  // Where the tile's ranks of the block from key `first` belong, as a scorer lays them out.
  Vec<T>* block(int64_t first) const { return &ranks_[(first - begin_) * kTileGroups]; }

  // Takes note of group g's ranks in that block.
  template <class Eligible>
  GSL_INLINE void hold(int g, int64_t first, int keys, Eligible eligible) {
    const int64_t number = g * blocks_ + (first - begin_) / kBlock;
    Vec<T>* ranks = block(first) + g * kBlock;
    const Vec<T> lowest = -splat(kInfinity<T>);
    const bool whole = std::is_same_v<Eligible, AllEligible> && keys == kBlock;
    if (whole) std::fill_n(&eligible_[number * kWords], kWords, ~Bits{});
    for (int w = 0; w < kWords && !whole; ++w) {
      const int count = std::clamp(keys - w * kWord, 0, kWord);
      Bits word{};
      if constexpr (std::is_same_v<Eligible, AllEligible>) {
        word += uint32_t((uint64_t{1} << count) - 1);
      } else {
        for (int j = w * kWord + count - 1; j >= w * kWord; --j) {
          const IntVec<T> on = eligible(j);
          word += word - Bits(on);
          ranks[j] = on ? ranks[j] : lowest;
        }
      }
      eligible_[number * kWords + w] = word;
    }
    std::fill(ranks + keys, ranks + kBlock, lowest);
    if (has_floor_) deal(bins_[g], ranks, keys, number);
  }

  // Merges into `best` the keys that may be among the best of group g's first `lanes` lanes.
  __attribute__((noinline)) void pour(int g, int lanes, Best<T>& best) {
    const uint32_t live = (1u << lanes) - 1;
    uint32_t tied = 0;
    Vec<T> bar = has_floor_ ? just_below(bins_[g].floor(lanes, tied)) : splat(kNaN<T>);
    const int64_t piece = tied & live ? 2 : kPiece;
    IntVec<T> count{};
    for (int64_t from = 0; from < blocks_; from += piece) {
      const int64_t to = std::min(blocks_, from + piece);
      // Ineligible keys rank -inf, which keeps them out of a quad's search unless the bar is NaN.
      const bool by_quads = has_quads_ && !(lane_bits(bar != bar) & live);
      by_quads ? list_quads(g, lanes, from, to, bar, count)
               : list_keys(g, lanes, from, to, bar, count);
      // Ties, or keys whose order defeats the bins, can leave many more than `keep` above the
      // floor. The list's k-th is then the higher bar.
      if (to < blocks_ && max_lanes(count) <= 2 * keep_) continue;
      merge(g, std::exchange(count, IntVec<T>{}), best);
      const Vec<T> kth = best.bar(begin_ + to * kBlock);
      bar = (kth > bar) | (bar != bar) ? kth : bar;
    }
  }

 private:
  int32_t* list(int lane) const { return &lists_[lane * list_size_]; }

  __attribute__((noinline)) void deal(Bins<T>& bins, const Vec<T>* ranks, int keys, int64_t block) {
    if (!has_quads_) return bins.deal(ranks, ceil_div(keys, kRun) * kRun);
    Vec<T>* quads = &quads_[block * kQuads];
    GSL_UNROLL
    for (int i = 0; i < kQuads; ++i) {
      const Vec<T> a = ranks[4 * i], b = ranks[4 * i + 1], c = ranks[4 * i + 2],
                   d = ranks[4 * i + 3];
      const auto highest = IntVec<T>(larger(larger(a, b), larger(c, d)));
      quads[i] = Vec<T>(highest | either_nan(a, b) | either_nan(c, d));  // all ones is a NaN
    }
    bins.deal(quads, kQuads);
  }

  // A word of the `Size` ranks that beat `bar`.
  template <int Size>
  static GSL_INLINE Bits beating(const Vec<T>* ranks, Vec<T> bar) {
    Bits missed = ~Bits{};
    GSL_UNROLL
    for (int j = Size - 1; j >= 0; --j) missed += missed - Bits(ranks[j] <= bar);
    return ~missed;
  }

  // Adds to the lanes' lists the eligible keys of the blocks `[from, to)` that beat `bar`.
  void list_keys(int g, int lanes, int64_t from, int64_t to, Vec<T> bar, IntVec<T>& count) const {
    Bits words[kPiece * kWords];
    int32_t starts[kPiece * kWords];
    int size = 0;
    for (int64_t block = from; block < to; ++block) {
      for (int w = 0; w < kWords; ++w, ++size) {
        starts[size] = block * kStride + w * kWord;
        words[size] = beating<kWord>(&ranks_[g * kBlock + starts[size]], bar) &
                      eligible_[(g * blocks_ + block) * kWords + w];
      }
    }
    for (int lane = 0; lane < lanes; ++lane) {
      int32_t* end = list(lane) + count[lane];
      for (int w = 0; w < size; ++w) end = list_bits<kWord>(words[w][lane], starts[w], end);
      count[lane] = end - list(lane);
    }
  }

  // The same, looking only into the quads that beat `bar`.
  void list_quads(int g, int lanes, int64_t from, int64_t to, Vec<T> bar, IntVec<T>& count) const {
    Bits words[kPiece];
    for (int64_t block = from; block < to; ++block) {
      words[block - from] = beating<kQuads>(&quads_[(g * blocks_ + block) * kQuads], bar);
    }
    for (int lane = 0; lane < lanes; ++lane) {
      int32_t quads[kPiece * kQuads + 8], *last = quads, *end = list(lane) + count[lane];
      for (int64_t block = from; block < to; ++block) {
        last = list_bits<kQuads>(words[block - from][lane], block * (kStride / 4), last);
      }
      const T *ranks = reinterpret_cast<const T*>(&ranks_[g * kBlock]) + lane, own = bar[lane];
      // Two loops, so that the loads, which miss the cache, wait for no store.
      uint8_t found[kPiece * kQuads];
      for (int64_t q = 0; q < last - quads; ++q) {
        const T* four = ranks + int64_t{quads[q]} * 4 * W;
        const Vec<T, 4 * sizeof(T)> v{four[0], four[W], four[2 * W], four[3 * W]};
        found[q] = bits_of_four(v <= own) ^ 15;
      }
      for (int64_t q = 0; q < last - quads; ++q) end = list_bits<4>(found[q], 4 * quads[q], end);
      count[lane] = end - list(lane);
    }
  }

  // Writes the places of a word's set bits, counted from `first`, with no branch. Returns their
  // end, past which up to 8 more numbers are overwritten.
  template <int Size>
  static GSL_INLINE int32_t* list_bits(uint32_t word, int32_t first, int32_t* to) {
    constexpr int kStep = std::min(Size, 8);
    using Places = Vec<int32_t, 4 * kStep>;
    const Places start = Places{} + first;
    GSL_UNROLL
    for (int bit = 0; bit < Size; bit += kStep) {
      const uint8_t byte = word >> bit;
      const Places places = bit_cast<Places>(kSetBits[byte]) + (start + bit);
      std::memcpy(to, &places, sizeof places);
      to += __builtin_popcount(byte);
    }
    return to;
  }

  void merge(int g, IntVec<T> count, Best<T>& best) const {
    const int64_t longest = max_lanes(count), stride = list_size_;
    for (int lane = 0; lane < W; ++lane)
      std::fill(list(lane) + count[lane], list(lane) + longest, 0);
    const Vec<T>* ranks = &ranks_[g * kBlock];
    best.merge(longest, [=, lists = list(0), begin = Int<T>(begin_)](int64_t i) {
      const auto place = [&](int lane) { return lists[lane * stride + i]; };
      const auto score = [&](int lane) { return ranks[place(lane)][lane]; };
      const Bits at = Bits(from_lanes<Int<T>>(place));
      const auto index = IntVec<T>(at - at / kStride * (kStride - kBlock)) + begin;
      return Slot<T>{from_lanes<T>(score), count > Int<T>(i) ? index : splat<Int<T>>(-1)};
    });
  }

  int64_t keep_, begin_, blocks_, list_size_;
  bool has_floor_, has_quads_;
  Buffer<Vec<T>> ranks_;   // [blocks, kTileGroups, kBlock]
  Buffer<Vec<T>> quads_;   // [kTileGroups, blocks, kQuads]: NaN if any of the four is
  Buffer<Bits> eligible_;  // [kTileGroups, blocks, kWords]
  Buffer<int32_t> lists_;  // [lanes, list_size]: places among a group's `ranks_`
  Bins<T> bins_[kTileGroups];
};

}  // namespace gsl::cpu::GSL_ISA
