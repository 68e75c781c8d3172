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
    for (int i = 0; i < count; ++i) {
      prefetch_row(key + edges[i + kAhead].col * dim, dim);
      const T *q = query + edges[i].row * dim, *k = key + edges[i].col * dim;
      Vec<T> sum{};
      along_row<T>(dim, [&](int64_t, auto get, auto) {
        sum = add_feature<P, Math>(sum, get(q), get(k), P == Pair::kL1 ? get(weight) : sum);
      });
      out[edges[i].position] = sum_lanes(sum);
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
