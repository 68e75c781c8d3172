// Scores on given edges: out[e] = pair(query[row[e]], key[col[e]]), and 0 in padding.
#pragma once

#include "cpu/edges/batches.h"

namespace gsl::cpu::GSL_ISA {

template <class T, Pair P>
void score_edges(const EdgePairsJob& job, int64_t begin, int64_t end) {
  const T *query = static_cast<const T*>(job.query), *key = static_cast<const T*>(job.key);
  const T* weight = static_cast<const T*>(job.weight);
  T* out = static_cast<T*>(job.out);
  const int64_t dim = job.dim;
  std::fill(out + begin, out + end, T(0));
  const auto all = [](int64_t, int64_t) { return true; };
  for_edges(job.edges, begin, end, all, [&](const Edge* edges, int count) {
    // A few edges share a loop, and as many as there are lanes share the sums across lanes.
    constexpr int W = kLanes<T>, N = std::min(W, 4);
    for (int first = 0; first < count; first += W) {
      Vec<T> sums[W];
      for (int set = 0; set < W; set += N) {
        const T *q[N], *k[N];
        Vec<T> sum[N] = {};
        GSL_UNROLL
        for (int i = 0; i < N; ++i) {
          const Edge* edge = edges + std::min(first + set + i, count - 1);
          prefetch_row(key + edge[kAhead].col * dim, dim);
          q[i] = query + edge->row * dim, k[i] = key + edge->col * dim;
        }
        along_row<T>(dim, [&](int64_t, auto get, auto) __attribute__((always_inline)) {
          GSL_UNROLL
          for (int i = 0; i < N; ++i) {
            sum[i] = add_feature<P, Math>(sum[i], get(q[i]), get(k[i]),
                                          P == Pair::kL1 ? get(weight) : sum[i]);
          }
        });
        std::copy_n(sum, N, sums + set);
      }
      const Vec<T> totals = sum_each(sums);
      for (int i = 0; i < std::min(W, count - first); ++i)
        out[edges[first + i].position] = totals[i];
    }
  });
}

template <class T>
void edge_pairs(const EdgePairsJob& job, const Runtime& runtime) {
  parallel_ranges(runtime, job.edges.count, 10 + job.dim / 4.0, [&](int64_t begin, int64_t end) {
    with_pair(job.pair, [&](auto pair) { score_edges<T, pair()>(job, begin, end); });
  });
}

}  // namespace gsl::cpu::GSL_ISA
