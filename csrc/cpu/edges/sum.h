// Weighted sums over given edges:
//
//   out[t] = Σ weight[e]·term(target[t], source[s]),  over the edges e = (t, s)
//
// Each output is summed by one thread in the order of the edges, so it does not depend on the
// number of threads.
#pragma once

#include "cpu/edges/batches.h"

namespace gsl::cpu::GSL_ISA {

// Adds batches of edges to their outputs.
template <class T, Term Kind>
class EdgeAdder {
  static constexpr int W = kLanes<T>;
  static constexpr int kHeld = 12;  // the most vectors of an output that fit in registers

 public:
  explicit EdgeAdder(const EdgeSumJob& job)
      : weight_(static_cast<const T*>(job.weight)),
        source_(static_cast<const T*>(job.source)),
        target_(static_cast<const T*>(job.target)),
        out_(static_cast<T*>(job.out)),
        scattered_(job.transpose ? out_ : source_),
        dim_(job.dim),
        to_(job.transpose ? &Edge::col : &Edge::row),
        from_(job.transpose ? &Edge::row : &Edge::col) {}

  void operator()(const Edge* edges, int count) const {
    if (Kind == Term::kCopy && dim_ == 1) {
      for (const Edge* e = edges; e < edges + count; ++e)
        out_[e->*to_] += weight_[e->position] * source_[e->*from_];
    } else if (dim_ <= kHeld * W) {
      for_width<kHeld>(ceil_div(dim_, W), [&](auto n) { add_narrow<n()>(*this, edges, count); });
    } else {
      add_wide(*this, edges, count);
    }
  }

 private:
  // Consecutive edges into one output are summed in N registers. The adder comes by value, so that
  // the compiler knows that no store changes it.
  template <int N>
  __attribute__((noinline)) static void add_narrow(const EdgeAdder a, const Edge* edge, int count) {
    for (const Edge* end = edge + count; edge < end;) {
      const int64_t output = edge->*a.to_, at = output * a.dim_;
      RowSum<T, N> sum(a.out_ + at, a.dim_ - (N - 1) * W);
      do {
        prefetch_row(a.scattered_ + edge[kAhead].col * a.dim_, N * W);
        const T* other = a.source_ + edge->*a.from_ * a.dim_;
        sum.add(a.weight_[edge->position], [&](int v) __attribute__((always_inline)) {
          const Vec<T> own = Kind == Term::kCopy ? Vec<T>{} : sum.get(a.target_ + at, v);
          return edge_term<Kind, Math>(own, sum.get(other, v));
        });
      } while (++edge < end && edge->*a.to_ == output);
      sum.put(a.out_ + at);
    }
  }

  __attribute__((noinline)) static void add_wide(const EdgeAdder a, const Edge* edge, int count) {
    for (const Edge* end = edge + count; edge < end; ++edge) {
      prefetch_row(a.scattered_ + edge[kAhead].col * a.dim_, a.dim_);
      const int64_t at = edge->*a.to_ * a.dim_;
      const T* other = a.source_ + edge->*a.from_ * a.dim_;
      const Vec<T> w = splat(a.weight_[edge->position]);
      along_row<T>(a.dim_, [&](int64_t, auto get, auto put) {
        const Vec<T> own = Kind == Term::kCopy ? w : get(a.target_ + at);
        put(a.out_ + at, Math::fma(w, edge_term<Kind, Math>(own, get(other)), get(a.out_ + at)));
      });
    }
  }

  const T *weight_, *source_, *target_;
  T* out_;
  const T* scattered_;  // the side that `col` points into
  int64_t dim_;
  int64_t Edge::*to_, Edge::*from_;
};

// Fills the output rows `[first, last)` from the edges at `[begin, end)`.
template <class T, Term Kind>
void sum_edges(const EdgeSumJob& job, int64_t first, int64_t last, int64_t begin, int64_t end) {
  T* out = static_cast<T*>(job.out);
  std::fill(out + first * job.dim, out + last * job.dim, T(0));
  const auto owned = [=, transpose = bool(job.transpose)](int64_t row, int64_t col) {
    return uint64_t(transpose ? col : row) - first < uint64_t(last - first);
  };
  for_edges(job.edges, begin, end, owned, EdgeAdder<T, Kind>(job));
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
