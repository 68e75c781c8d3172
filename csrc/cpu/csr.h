// Inner products of CSR rows, at a cost that follows their entries.
//
// A sum runs over the shared columns in ascending order, so it has the bits of the dense tile in
// cpu/tile.h, whichever row is the query. A row with a NaN or an infinity scores NaN against all.
#pragma once

#include <cstdlib>

#include "cpu/parallel.h"
#include "cpu/tile.h"

namespace gsl::cpu::GSL_ISA {

// A panel for up to `Groups` groups of CSR queries, over only the columns that they use.
template <class T, int Groups = kTileGroups>
class CsrPanel {
  static constexpr int W = kLanes<T>;
  static constexpr int kSpare = 8;  // leading slots, which stand for all the unused columns

 public:
  // `row(lane)` is the query of each of `lanes` lanes.
  template <class Row>
  void load(const Csr& query, int64_t width, int lanes, Row row) {
    // calloc leaves untouched pages unmapped, so a vast, hashed vocabulary costs little.
    if (!slot_) slot_.reset(static_cast<int32_t*>(std::calloc(width + 1, sizeof(int32_t))));
    if (!slot_) throw std::bad_alloc();
    for (const int64_t col : used_) slot_[col] = 0;
    used_.clear();
    for (int lane = 0; lane < lanes; ++lane) {
      for (int64_t p = query.ptr[row(lane)]; p < query.ptr[row(lane) + 1]; ++p) {
        if (slot_[query.col[p]]) continue;
        slot_[query.col[p]] = kSpare + used_.size();
        used_.push_back(query.col[p]);
      }
    }
    const int64_t size = (kSpare + used_.size()) * Groups;
    if (size > capacity_) panel_.reserve(capacity_ = size + size / 4);
    std::fill_n(panel_.data(), size, Vec<T>{});
  }

  // After `load`: the panel holds the queries' values, for `score`.
  template <class Row>
  void fill(const Csr& query, int lanes, Row row) {
    const T* values = static_cast<const T*>(query.values);
    std::fill_n(start_, Groups, Vec<T>{});
    for (int lane = 0; lane < lanes; ++lane) {
      T poison = 0;
      for (int64_t p = query.ptr[row(lane)]; p < query.ptr[row(lane) + 1]; ++p) {
        at(query.col[p], lane) = values[p];
        poison += values[p] * 0;
      }
      start_[lane / W][lane % W] = poison;
    }
  }

  // `out[g·kBlock + j]` for `keys` keys from `first`.
  __attribute__((noinline)) void score(const Csr& key, int64_t first, int keys, bool finite,
                                       Vec<T>* out) const {
    const T* values = static_cast<const T*>(key.values);
    const int64_t* col = key.col;
    const int32_t* slot = slot_.get();
    const Vec<T>* panel = panel_.data();
    for (int j = 0; j < keys; ++j) {
      const int64_t begin = key.ptr[first + j], end = key.ptr[first + j + 1];
      T poison = 0;
      for (int64_t p = begin; !finite && p < end; ++p) poison += values[p] * 0;
      Vec<T> sum[Groups];
      GSL_UNROLL
      for (int g = 0; g < Groups; ++g) sum[g] = start_[g] + poison;
      for (int64_t p = begin; p < end; ++p) {
        const Vec<T>*query = panel + int64_t(slot[col[p]]) * Groups, k = splat(values[p]);
        GSL_UNROLL
        for (int g = 0; g < Groups; ++g) sum[g] = Math::fma(query[g], k, sum[g]);
      }
      GSL_UNROLL
      for (int g = 0; g < Groups; ++g) out[g * kBlock + j] = sum[g];
    }
  }

  // After `load` alone: adds `weight(g, j)·key[first + j]` to the panel, which `at` reads.
  template <class Weight>
  __attribute__((noinline)) void add(const Csr& key, int64_t first, int keys, bool finite,
                                     const Weight weight) {
    const T* values = static_cast<const T*>(key.values);
    const int64_t* col = key.col;
    const int32_t* slot = slot_.get();
    Vec<T>* panel = panel_.data();
    for (int j = 0; j < keys; ++j) {
      Vec<T> w[Groups];
      GSL_UNROLL
      for (int g = 0; g < Groups; ++g) w[g] = weight(g, j);
      for (int64_t p = key.ptr[first + j], end = key.ptr[first + j + 1]; p < end; ++p) {
        // Spreading the unused columns over the spare slots keeps their sums from queueing.
        Vec<T>* sum = panel + std::max<int64_t>(slot[col[p]], p & (kSpare - 1)) * Groups;
        const Vec<T> k = splat(values[p]);
        GSL_UNROLL
        for (int g = 0; g < Groups; ++g) {
          sum[g] = Math::fma(w[g], finite ? k : w[g] != 0 ? k : Vec<T>{}, sum[g]);
        }
      }
    }
  }

  T& at(int64_t col, int lane) const {
    return reinterpret_cast<T*>(panel_.data() + int64_t(slot_[col]) * Groups)[lane];
  }

 private:
  struct Free {
    void operator()(int32_t* data) const { std::free(data); }
  };
  std::unique_ptr<int32_t[], Free> slot_;  // of each column; 0 if no query uses it
  std::vector<int64_t> used_;
  Buffer<Vec<T>> panel_;  // [slots, Groups]
  int64_t capacity_ = 0;
  Vec<T> start_[Groups];
};

// Calls `use(p, r, shared)` along a merge of two rows; `shared` says that the columns are equal.
template <class Use>
GSL_INLINE void merge_rows(const Csr& a, int64_t i, const Csr& b, int64_t j, Use use) {
  const int64_t p_end = a.ptr[i + 1], r_end = b.ptr[j + 1];
  for (int64_t p = a.ptr[i], r = b.ptr[j]; p < p_end && r < r_end;) {
    const int64_t left = a.col[p], right = b.col[r];
    use(p, r, left == right);
    p += left <= right;
    r += right <= left;
  }
}

template <class T>
void sparse_products(const SparseProductsJob& job, const Runtime& runtime) {
  const T* query = static_cast<const T*>(job.query.values);
  const T *key = static_cast<const T*>(job.key.values), *weight = static_cast<const T*>(job.weight);
  T* out = static_cast<T*>(job.out);
  const Edges& edges = job.edges;
  const auto valid = [&](int64_t e) {
    return uint64_t(edges.row[e]) < uint64_t(edges.rows) &&
           uint64_t(edges.col[e]) < uint64_t(edges.cols);
  };
  const double cycles =
      20 + 6.0 * (job.query.ptr[edges.rows] / edges.rows + job.key.ptr[edges.cols] / edges.cols);
  if (!weight) {
    return parallel_ranges(runtime, edges.count, cycles, [&](int64_t begin, int64_t end) {
      for (int64_t e = begin; e < end; ++e) {
        if (!valid(e)) continue;
        T sum = 0;
        merge_rows(
            job.query, edges.row[e], job.key, edges.col[e],
            [&](int64_t p, int64_t r, bool shared) { sum += shared ? query[p] * key[r] : 0; });
        out[e] = sum;
      }
    });
  }
  // As in `edge_sum`, each thread owns a range of rows and picks out their edges.
  const int threads = std::min<int64_t>(edges.rows, threads_for(runtime, edges.count * cycles));
  parallel_for(runtime, threads, threads, [&](int64_t part, int) {
    const int64_t first = edges.rows * part / threads, last = edges.rows * (part + 1) / threads;
    for (int64_t e = 0; e < edges.count; ++e) {
      if (edges.row[e] < first || edges.row[e] >= last || !valid(e)) continue;
      merge_rows(
          job.query, edges.row[e], job.key, edges.col[e],
          [&](int64_t p, int64_t r, bool shared) { out[p] += shared ? weight[e] * key[r] : 0; });
    }
  });
}

}  // namespace gsl::cpu::GSL_ISA
