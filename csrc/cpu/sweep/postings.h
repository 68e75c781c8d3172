// A strip of CSR queries against many CSR keys, at a cost that follows the columns they share.
//
// The keys are turned round into a list for each column. A strip walks the lists of only its own
// columns, in ascending order, so a sum has the bits of the dense tile in cpu/tile.h, whichever
// row is the query. A row with a NaN or an infinity scores NaN against all.
#pragma once

#include <numeric>
#include <vector>

#include "cpu/parallel.h"
#include "cpu/tile.h"

namespace gsl::cpu::GSL_ISA {

template <class T>
bool all_finite(const T* x, int64_t size) {
  IntVec<T> bad{};
  along_row<T>(size, [&](int64_t, auto get, auto) { bad |= get(x) * 0 != 0; });
  return !lane_bits(bad);
}

// 0 if a row is finite, else NaN.
template <class T>
T poison(const Csr& x, int64_t row) {
  T sum = 0;
  for (int64_t p = x.ptr[row]; p < x.ptr[row + 1]; ++p)
    sum += static_cast<const T*>(x.values)[p] * 0;
  return sum;
}

// The keys' entries by column, and by row within a column.
template <class T>
class Postings {
 public:
  struct Entry {
    int32_t row;
    T value;
  };

  Postings(const Csr& key, int64_t rows, int64_t width) : key(key), rows(rows) {
    const T* values = static_cast<const T*>(key.values);
    const int64_t size = key.ptr[rows];
    finite = all_finite(values, size);
    const int64_t* lists = key.col;
    std::vector<int64_t> renumbered;
    if (width > 8 * size + 4096) {  // a vast, hashed vocabulary: only its columns in use get lists
      used_.assign(key.col, key.col + size);
      std::sort(used_.begin(), used_.end());
      used_.erase(std::unique(used_.begin(), used_.end()), used_.end());
      used_.push_back(width);
      width = used_.size();
      for (int64_t p = 0; p < size; ++p) renumbered.push_back(list(key.col[p]));
      lists = renumbered.data();
    }
    starts_.assign(width + 2, 0);
    for (int64_t p = 0; p < size; ++p) ++starts_[lists[p] + 2];
    std::partial_sum(starts_.begin(), starts_.end(), starts_.begin());
    entries_.reserve(size);
    for (int32_t j = 0; j < rows; ++j) {
      for (int64_t p = key.ptr[j], end = key.ptr[j + 1]; p < end; ++p) {
        entries_[starts_[lists[p] + 1]++] = {j, values[p]};
      }
    }
  }

  int64_t lists() const { return starts_.size() - 2; }

  // A column's list. Those of the columns that keys use ascend with them.
  int64_t list(int64_t col) const {
    if (used_.empty()) return col;
    const auto at = std::lower_bound(used_.begin(), used_.end(), col);
    return *at == col ? at - used_.begin() : used_.size() - 1;
  }
  const Entry* begin(int64_t list) const { return &entries_[starts_[list]]; }
  const Entry* end(int64_t list) const { return &entries_[starts_[list + 1]]; }

  const Csr key;
  const int64_t rows;
  bool finite;

 private:
  std::vector<int64_t> used_, starts_;
  Buffer<Entry> entries_;
};

// One thread's strip of queries, one in each lane, and its values for a chunk of the keys.
// Chunks must be taken in ascending order.
template <class T>
class CsrStrip {
  static constexpr int W = kLanes<T>, G = kTileGroups;
  using Entry = typename Postings<T>::Entry;

 public:
  // Keys in a chunk: it fits L2, and each list is entered seldom.
  static constexpr int64_t kChunk = 2048 * kBlock / (G * kBytes) / kBlock * kBlock;

  // Takes the columns of `lanes` queries from `row`, for the keys from `first` on.
  void load(const Postings<T>& keys, const Csr& query, int64_t row, int lanes, int64_t first) {
    keys_ = &keys, query_ = query, row_ = row, lanes_ = lanes;
    marks_.resize(ceil_div(keys.lists(), 64));
    slots_.reserve(keys.lists());
    chunk_.reserve(std::min(kChunk, keys.rows) * G);
    for (int64_t p = query.ptr[row]; p < query.ptr[row + lanes]; ++p) {
      const int64_t list = keys.list(query.col[p]);
      marks_[list / 64] |= uint64_t{1} << list % 64;
    }
    cursors_.clear();
    for (size_t word = 0; word < marks_.size(); ++word) {
      for (uint64_t& bits = marks_[word]; bits; bits &= bits - 1) {
        const int64_t list = 64 * word + __builtin_ctzll(bits);
        const Entry *begin = keys.begin(list), *end = keys.end(list);
        if (first) {
          begin = std::partition_point(begin, end, [=](const Entry& e) { return e.row < first; });
        }
        slots_[list] = cursors_.size();
        cursors_.push_back({begin, end});
      }
    }
    std::fill_n(panel_.reserve(cursors_.capacity() * G), cursors_.size() * G, Vec<T>{});
  }

  // After `load`: the panel takes the queries' values, for `score`.
  void fill() {
    for_entries([&](int64_t p, T& slot) { slot = static_cast<const T*>(query_.values)[p]; });
    std::fill_n(start_, G, Vec<T>{});
    for (int i = 0; i < lanes_; ++i) start_[i / W][i % W] = poison<T>(query_, row_ + i);
  }

  // `[keys, G]`.
  Vec<T>* chunk() const { return chunk_.data(); }

  // Fills the chunk with the scores of the keys `[first, last)`.
  __attribute__((noinline)) void score(int64_t first, int64_t last) {
    Vec<T>* const out = chunk();
    for (int64_t j = 0; j < last - first; ++j) {
      const T bad = keys_->finite ? 0 : poison<T>(keys_->key, first + j);
      GSL_UNROLL
      for (int g = 0; g < G; ++g) out[j * G + g] = start_[g] + bad;
    }
    for_lists(last, [=](Vec<T>* slot, const Entry* begin, const Entry* end) {
      Vec<T> query[G];
      std::copy_n(slot, G, query);
#pragma GCC unroll 2
      for (const Entry* e = begin; e < end; ++e) {
        Vec<T>*sum = out + (e->row - first) * G, key = splat(e->value);
        GSL_UNROLL
        for (int g = 0; g < G; ++g) sum[g] = Math::fma(query[g], key, sum[g]);
      }
    });
  }

  // After `load` alone: adds the keys `[first, last)` to the panel, with the chunk as weights.
  __attribute__((noinline)) void add(int64_t first, int64_t last) {
    const auto add_all = [&](auto guarded) {
      const auto step = [=, weights = chunk()](const Entry& e, Vec<T>* sum) {
        const Vec<T>*weight = weights + (e.row - first) * G, key = splat(e.value);
        GSL_UNROLL
        for (int g = 0; g < G; ++g) {
          sum[g] = Math::fma(weight[g], guarded ? (weight[g] != 0 ? key : Vec<T>{}) : key, sum[g]);
        }
      };
      for_lists(last, [=](Vec<T>* slot, const Entry* e, const Entry* end) {
        Vec<T> even[G] = {}, odd[G] = {};
        for (; e + 1 < end; e += 2) step(e[0], even), step(e[1], odd);
        if (e < end) step(*e, even);
        GSL_UNROLL
        for (int g = 0; g < G; ++g) slot[g] += even[g] + odd[g];
      });
    };
    keys_->finite ? add_all(std::false_type()) : add_all(std::true_type());
  }

  // Calls `use(p, x)` for each entry p of the queries and its place x in the panel.
  template <class Use>
  void for_entries(Use use) {
    for (int i = 0; i < lanes_; ++i) {
      for (int64_t p = query_.ptr[row_ + i]; p < query_.ptr[row_ + i + 1]; ++p) {
        use(p, reinterpret_cast<T*>(&panel_[int64_t(slots_[keys_->list(query_.col[p])]) * G])[i]);
      }
    }
  }

 private:
  struct Cursor {
    const Entry *next, *end;
  };

  // Calls `use(slot, begin, end)` for what remains of each list before the key `last`.
  template <class Use>
  GSL_INLINE void for_lists(int64_t last, Use use) {
    Vec<T>* slot = panel_.data();
    for (Cursor& cursor : cursors_) {
      const Entry *begin = cursor.next, *end = cursor.end;
      if (begin < end && end[-1].row >= last) {  // a search without branches
        int64_t count = std::min<int64_t>(end - begin, kChunk + 1);
        for (end = begin; count > 1; count -= count / 2) {
          end += end[count / 2 - 1].row < last ? count / 2 : 0;
        }
      }
      use(slot, begin, cursor.next = end);
      slot += G;
    }
  }

  const Postings<T>* keys_;
  Csr query_;
  int64_t row_;
  int lanes_;
  std::vector<uint64_t> marks_;  // a bit for each list; all 0 between calls
  Buffer<int32_t> slots_;        // of each list that the strip uses
  std::vector<Cursor> cursors_;  // of each slot
  Buffer<Vec<T>> panel_, chunk_;
  Vec<T> start_[G];
};

}  // namespace gsl::cpu::GSL_ISA
