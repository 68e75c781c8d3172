// Weighted sums over given edges:
//
//   out[t] = Σ weight[e]·term(target[t], source[s]),  over the edges e = (t, s)
//
// Each output is summed by one thread in the order of the edges, so it does not depend on the
// number of threads.
#pragma once

#include "cpu/edges/batches.h"

namespace gsl::cpu::GSL_ISA {

// Fills the output rows `[first, last)` from the edges at `[begin, end)`.
template <class T, Term Kind>
void sum_edges(const EdgeSumJob& job, int64_t first, int64_t last, int64_t begin, int64_t end) {
  const T *weight = static_cast<const T*>(job.weight), *source = static_cast<const T*>(job.source);
  const T* target = static_cast<const T*>(job.target);
  T* out = static_cast<T*>(job.out);
  const int64_t dim = job.dim;
  const bool transpose = job.transpose;
  const auto to = transpose ? &Edge::col : &Edge::row, from = transpose ? &Edge::row : &Edge::col;
  std::fill(out + first * dim, out + last * dim, T(0));
  const auto owned = [=](int64_t row, int64_t col) {
    return uint64_t(transpose ? col : row) - first < uint64_t(last - first);
  };
  for_edges(job.edges, begin, end, owned, [&](const Edge* edges, int count) {
    if (Kind == Term::kCopy && dim == 1) {
      for (const Edge* e = edges; e < edges + count; ++e)
        out[e->*to] += weight[e->position] * source[e->*from];
      return;
    }
    for (int i = 0; i < count; ++i) {
      prefetch_row((transpose ? out : source) + edges[std::min(i + kAhead, count - 1)].col * dim,
                   dim);
      const int64_t at = edges[i].*to * dim;
      const T* other = source + edges[i].*from * dim;
      const Vec<T> w = splat(weight[edges[i].position]);
      along_row<T>(dim, [&](int64_t, auto get, auto put) {
        const Vec<T> own = Kind == Term::kCopy ? w : get(target + at);
        put(out + at, Math::fma(w, edge_term<Kind, Math>(own, get(other)), get(out + at)));
      });
    }
  });
}

template <class T>
void edge_sum(const EdgeSumJob& job, const Runtime& runtime) {
  constexpr decltype(&sum_edges<T, Term::kCopy>) by_term[] = {
      sum_edges<T, Term::kCopy>, sum_edges<T, Term::kDifference>, sum_edges<T, Term::kSign>,
      sum_edges<T, Term::kDistance>};
  const auto sum = by_term[int(job.term)];
  const Edges& edges = job.edges;
  const int64_t outputs = job.transpose ? edges.cols : edges.rows;
  prefer_huge_pages(job.out, outputs * job.dim * sizeof(T));
  const double cycles = 5 + job.dim / 4.0;
  if (!edges.row && !job.transpose) {
    const int64_t width = edges.count / edges.rows;
    return parallel_ranges(runtime, edges.rows, width * cycles, [&](int64_t first, int64_t last) {
      sum(job, first, last, first * width, last * width);
    });
  }
  // Edges reach their outputs in no order. Each thread owns a range of outputs and picks its edges
  // out of all those of its heads, which costs less than sorting them.
  const int64_t per_head = outputs / edges.key_heads,
                edges_per_head = edges.count / edges.key_heads;
  const int threads = std::min<int64_t>(outputs, threads_for(runtime, edges.count * cycles));
  parallel_for(runtime, threads, threads, [&](int64_t part, int) {
    const int64_t first = outputs * part / threads, last = outputs * (part + 1) / threads;
    sum(job, first, last, first / per_head * edges_per_head,
        ceil_div(last, per_head) * edges_per_head);
  });
}

}  // namespace gsl::cpu::GSL_ISA
