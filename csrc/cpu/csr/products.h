// Inner products of CSR rows on given edges, at a cost that follows their entries:
//
//   out[e] = query[row[e]]·key[col[e]]
//
// With weights, the gradient of those in the queries: Σ weight[e]·key[col[e]] over each row's
// edges, at the entries of `query`.
#pragma once

#include "cpu/parallel.h"

namespace gsl::cpu::GSL_ISA {

// Calls `use(p, r, shared)` along a merge of edge e's two rows; `shared` says that the columns of
// the query's entry p and the key's entry r are equal. Padding is skipped.
template <class Use>
GSL_INLINE void merge_rows(const SparseProductsJob& job, int64_t e, Use use) {
  const Csr &a = job.query, &b = job.key;
  const uint64_t i = job.edges.row[e], j = job.edges.col[e];
  if (i >= uint64_t(job.edges.rows) || j >= uint64_t(job.edges.cols)) return;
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
  const double cycles =
      20 + 6.0 * (job.query.ptr[edges.rows] / edges.rows + job.key.ptr[edges.cols] / edges.cols);
  if (!weight) {
    return parallel_each(runtime, edges.count, cycles, [&](int64_t e) {
      T sum = 0;
      merge_rows(job, e,
                 [&](int64_t p, int64_t r, bool shared) { sum += shared ? query[p] * key[r] : 0; });
      out[e] = sum;
    });
  }
  // As in `edge_sum`, each thread owns a range of rows and picks out their edges.
  const int threads = std::min<int64_t>(edges.rows, threads_for(runtime, edges.count * cycles));
  parallel_for(runtime, threads, threads, [&](int64_t part, int) {
    const int64_t first = edges.rows * part / threads, last = edges.rows * (part + 1) / threads;
    for (int64_t e = 0; e < edges.count; ++e) {
      if (edges.row[e] < first || edges.row[e] >= last) continue;
      merge_rows(job, e, [&](int64_t p, int64_t r, bool shared) {
        out[p] += shared ? weight[e] * key[r] : 0;
      });
    }
  });
}

}  // namespace gsl::cpu::GSL_ISA
