// Inner products of a *strip* of CSR queries (kTileGroups groups) with many CSR keys, at a cost
// that follows the columns that they share.
//
// The keys are transposed into an inverted index: a posting list for each column. A strip walks
// the lists of only its own columns, in ascending order, so a sum has the same bits as the dense
// one in simd/pairs.h, whichever row is the query. A row with a NaN or an infinity scores NaN
// against every row.
#pragma once

#include <numeric>
#include <utility>
#include <vector>

#include "cpu/parallel.h"
#include "cpu/simd/pairs.h"

namespace gsl::cpu::GSL_ISA {

// 0 if a row is finite, else NaN.
template <class T>
T nan_unless_finite(const Csr& x, int64_t row) {
  T sum = 0;
  for (int64_t p = x.ptr[row]; p < x.ptr[row + 1]; ++p)
    sum += static_cast<const T*>(x.values)[p] * 0;
  return sum;
}

// The keys' entries by column, and by row within a column.
//
// A weighted cosine's heads are adjacent columns that are non-zero in the same rows. Such a run
// of columns shares one list, with `run` values an entry, so a score is loaded once for them all.
template <class T>
class Postings {
 public:
  static constexpr int32_t kEnd = std::numeric_limits<int32_t>::max();  // the row after a list

  Postings(const Csr& key, int64_t rows) : key(key), rows(rows) {
    int64_t width = key.width;
    const T* given = static_cast<const T*>(key.values);
    finite = all_within(given, key.ptr[rows], std::numeric_limits<T>::max());
    for (run = kWidest; run > 1; --run) {
      bool found = false;
      for_width(run, [&](auto H) { found = width % H == 0 && has_runs<H>(); });
      if (found) break;
    }
    const int64_t size = key.ptr[rows] / run;
    Buffer<int32_t> lists(size);
    for_width(run, [&](auto H) {
      for (int64_t e = 0; e < size; ++e) lists[e] = uint32_t(key.col[e * H]) / H;
    });
    width /= run;
    if (width > 8 * size + 4096) {  // a vast, hashed vocabulary: only its columns in use get lists
      used_.assign(lists.data(), lists.data() + size);
      std::sort(used_.begin(), used_.end());
      used_.erase(std::unique(used_.begin(), used_.end()), used_.end());
      used_.push_back(width);
      width = used_.size();
      for (int64_t e = 0; e < size; ++e) lists[e] = list(lists[e]);
    }
    starts_.assign(width + 1, 1);
    starts_[0] = 0;
    for (int64_t e = 0; e < size; ++e) ++starts_[lists[e] + 1];
    std::partial_sum(starts_.begin(), starts_.end(), starts_.begin());
    row.reserve(size + width), values.reserve((size + width) * run);
    std::vector<int64_t> next = starts_;
    for_width(run, [&](auto H) {
      for (int32_t j = 0; j < rows; ++j) {
        for (int64_t e = key.ptr[j] / H, end = key.ptr[j + 1] / H; e < end; ++e) {
          const int64_t at = next[lists[e]]++;
          row[at] = j;
          std::memcpy(&values[at * H], given + e * H, H * sizeof(T));
        }
      }
    });
    for (int64_t i = 0; i < width; ++i) row[next[i]] = kEnd;
  }

  int64_t lists() const { return starts_.size() - 1; }

  // The list of a column, which is given divided by `run`. Lists ascend with their columns, except
  // that all columns which no key uses may share one empty list.
  int64_t list(int32_t own) const {
    if (used_.empty()) return own;
    const auto at = std::lower_bound(used_.begin(), used_.end(), own);
    return *at == own ? at - used_.begin() : used_.size() - 1;
  }

  // A list's first entry from the key `first` on.
  int64_t find(int64_t list, int64_t first) const {
    if (!first) return starts_[list];
    return std::lower_bound(&row[starts_[list]], &row[starts_[list + 1] - 1], first) - row.data();
  }

  const Csr key;
  const int64_t rows;
  bool finite;
  uint32_t run;
  Buffer<int32_t> row;  // of each entry
  Buffer<T> values;     // [entries, run]

 private:
  template <uint32_t length>
  bool has_runs() const {
    for (int64_t j = 0; j < rows; ++j) {
      if (key.ptr[j + 1] % length) return false;
      for (int64_t p = key.ptr[j]; p < key.ptr[j + 1]; p += length) {
        const uint32_t first = key.col[p];
        if (first % length || key.col[p + length - 1] != first + length - 1) return false;
      }
    }
    return true;
  }

  std::vector<int32_t> used_;
  std::vector<int64_t> starts_;
};

// One thread's strip of queries, one in each lane, and its values for a chunk of the keys.
// Chunks must be taken in ascending order.
template <class T>
class CsrStrip {
  static constexpr int W = kLanes<T>, G = kTileGroups;

 public:
  // Keys in a chunk: few enough to fit L2, and enough that each visit to a list does some work.
  static constexpr int64_t kChunk = 2048 * kBlock / (G * kBytes) / kBlock * kBlock;

  // Finds the columns that `lanes` queries from `row` use, and points a cursor into each one's
  // list, at the key `first`. The panel, which has only those columns, starts as zeros.
  void load(const Postings<T>& keys, const Csr& query, int64_t row, int lanes, int64_t first) {
    keys_ = &keys, query_ = query, row_ = row, lanes_ = lanes;
    marks_.resize(ceil_div(keys.lists(), 64));
    slots_.reserve(keys.lists());
    chunk_.reserve(std::min(kChunk, keys.rows) * G);
    for_runs([marks = marks_.data()](int, uint64_t list, auto...) {
      marks[list / 64] |= uint64_t{1} << list % 64;
    });
    cursors_.clear();
    for (size_t word = 0; word < marks_.size(); ++word) {
      for (uint64_t& bits = marks_[word]; bits; bits &= bits - 1) {
        const int64_t list = 64 * word + __builtin_ctzll(bits);
        slots_[list] = cursors_.size();
        cursors_.push_back(keys.find(list, first));
      }
    }
    panel_.reserve(cursors_.capacity() * keys.run * G);
    std::fill_n(panel_.data(), cursors_.size() * keys.run * G, Vec<T>{});
  }

  // Copies the queries' values into the panel. Call it between `load` and `score`.
  void fill() {
    const T* values = static_cast<const T*>(query_.values);
    for_entries([values](int64_t p, T& slot) { slot = values[p]; });
    std::fill_n(start_, G, Vec<T>{});
    const int64_t first = query_.ptr[row_], size = query_.ptr[row_ + lanes_] - first;
    if (all_within(values + first, size, std::numeric_limits<T>::max())) return;
    for (int i = 0; i < lanes_; ++i) start_[i / W][i % W] = nan_unless_finite<T>(query_, row_ + i);
  }

  // `[keys, G]`.
  Vec<T>* chunk() const { return chunk_.data(); }

  // Fills the chunk with the scores of the keys `[first, last)`.
  __attribute__((noinline)) void score(int64_t first, int64_t last) {
    Vec<T>* const out = chunk();
    for (int64_t j = 0; j < last - first; ++j) {
      const T bad = keys_->finite ? 0 : nan_unless_finite<T>(keys_->key, first + j);
      GSL_UNROLL
      for (int g = 0; g < G; ++g) out[j * G + g] = start_[g] + bad;
    }
    for_width(keys_->run, [&](auto H) { walk<H, Walk::kScore>(first, last); });
  }

  // For gradients, after `load` and with no `fill`: adds the keys `[first, last)` to the panel,
  // weighted by the chunk.
  void add(int64_t first, int64_t last) {
    for_width(keys_->run, [&](auto H) {
      keys_->finite ? walk<H, Walk::kAdd>(first, last) : walk<H, Walk::kAddGuarded>(first, last);
    });
  }

  // Calls `use(p, x)` for each entry p of the queries and its place x in the panel.
  template <class Use>
  void for_entries(Use use) {
    T* const panel = reinterpret_cast<T*>(panel_.data());
    for_runs(
        [=, slots = slots_.data()](int lane, int64_t list, int64_t p, int h, auto count, int H) {
          T* const to = panel + (int64_t(slots[list]) * H + h) * G * W + lane;
          for (int i = 0; i < count; ++i) use(p + i, to[i * G * W]);
        });
  }

 private:
  // Calls `use(lane, list, p, h, count, H)` for `count` entries of a query from p on, which are
  // those from h on in a list's run of H columns: the whole run if the query has it, else one.
  template <class Use>
  GSL_INLINE void for_runs(Use use) const {
    for_width(keys_->run, [=, keys = keys_, ptr = query_.ptr + row_, cols = query_.col,
                           lanes = lanes_](auto H) {
      for (int lane = 0; lane < lanes; ++lane) {
        for (int64_t p = ptr[lane], end = ptr[lane + 1]; p < end;) {
          const uint32_t col = cols[p], h = col % H;
          const int64_t list = keys->list(col / H);
          if (H == 1 || (!h && p + H <= end && cols[p + H - 1] == col + H - 1)) {
            use(lane, list, p, 0, H, H), p += H;
          } else {
            use(lane, list, p++, h, 1, H);
          }
        }
      }
    });
  }

  enum class Walk { kScore, kAdd, kAddGuarded };  // guarded: a weight of 0 ignores its key

  // Advances each list's cursor to the key `last`, with its `H` columns of the panel in registers.
  template <int H, Walk Kind>
  __attribute__((noinline)) void walk(int64_t first, int64_t last) {
    Vec<T>*slot = panel_.data(), *const chunk = chunk_.data();
    const int32_t* const rows = keys_->row.data();
    const T* const values = keys_->values.data();
    for (int64_t& cursor : cursors_) {
      Vec<T> own[H * G];
      GSL_UNROLL
      for (int r = 0; r < H * G; ++r) own[r] = slot[r];
      int64_t e = cursor;
      for (; rows[e] < last; ++e) {
        Vec<T>*const at = chunk + (rows[e] - first) * G, pair[G];
        GSL_UNROLL
        for (int g = 0; g < G; ++g) pair[g] = at[g];
        GSL_UNROLL
        for (int h = 0; h < H; ++h) {
          const Vec<T> key = splat(values[e * H + h]);
          GSL_UNROLL
          for (int g = 0; g < G; ++g) {
            Vec<T>& x = own[h * G + g];
            if constexpr (Kind == Walk::kScore) {
              pair[g] = Math::fma(x, key, pair[g]);
            } else {
              x = Math::fma(pair[g], Kind == Walk::kAdd ? key : pair[g] != 0 ? key : Vec<T>{}, x);
            }
          }
        }
        GSL_UNROLL
        for (int g = 0; g < G; ++g) {
          if (Kind == Walk::kScore) at[g] = pair[g];
        }
      }
      cursor = e;
      GSL_UNROLL
      for (int r = 0; r < H * G; ++r) {
        if (Kind != Walk::kScore) slot[r] = own[r];
      }
      slot += H * G;
    }
  }

  const Postings<T>* keys_;
  Csr query_;
  int64_t row_;
  int lanes_;
  std::vector<uint64_t> marks_;   // a bit for each list; all 0 between calls
  Buffer<int32_t> slots_;         // of each list that the strip uses
  std::vector<int64_t> cursors_;  // of each slot
  Buffer<Vec<T>> panel_, chunk_;
  Vec<T> start_[G];
};

}  // namespace gsl::cpu::GSL_ISA
