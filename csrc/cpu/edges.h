// The sparse products: scores on given edges, and weighted sums over them.
//
// Each output is summed by one thread in the order of the edges, so it does not depend on the
// number of threads.
#pragma once

#include "cpu/parallel.h"
#include "cpu/tile.h"

namespace gsl::cpu::GSL_ISA {

struct Edge {
  int64_t position, row, col;
};

// Calls `use(edges, count)` on batches of the edges at `[begin, end)` that pass `wanted(row, col)`,
// with rows and columns counted over all heads. Padding and indices out of range are left out.
template <class Wanted, class Use>
GSL_INLINE void for_edges(const Edges& edges, int64_t begin, int64_t end, Wanted wanted, Use use) {
  constexpr int kBatch = 256;
  Edge batch[kBatch];
  const uint64_t rows = edges.rows, keys = edges.cols / edges.key_heads;
  const int64_t width = std::max<int64_t>(1, edges.count / edges.rows);
  const int64_t per_head = std::max<int64_t>(1, edges.count / edges.key_heads);
  while (begin < end) {
    int count = 0;
    if (edges.row) {
      for (const int64_t stop = std::min(end, begin + kBatch); begin < stop; ++begin) {
        const int64_t row = edges.row[begin], col = edges.col[begin];
        batch[count] = {begin, row, col};
        count += (uint64_t(row) < rows) & (uint64_t(col) < keys) & wanted(row, col);
      }
    } else {
      const int64_t head = begin / per_head;
      const int64_t stop = std::min({end, begin + kBatch, (head + 1) * per_head});
      for (int64_t row = begin / width; begin < stop; ++row) {
        for (const int64_t row_end = std::min(stop, (row + 1) * width); begin < row_end; ++begin) {
          const uint64_t own = edges.col[begin];
          const int64_t col = own + head * keys;
          batch[count] = {begin, row, col};
          count += (own < keys) & wanted(row, col);
        }
      }
    }
    use(batch, count);
  }
}

constexpr int kAhead = 8;  // edges between a row's prefetch and its use

template <class T>
GSL_INLINE void prefetch_row(const T* row, int64_t dim) {
  const int64_t bytes = std::min<int64_t>(dim * sizeof(T), 512);
  for (int64_t at = 0; at < bytes; at += 64)
    __builtin_prefetch(reinterpret_cast<const char*>(row) + at);
}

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
      prefetch_row(key + edges[std::min(i + kAhead, count - 1)].col * dim, dim);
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
