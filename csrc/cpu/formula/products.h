// The outputs that sum along a tile's rows:
//
//   total[i] += Σ_j a[i, j]·b[i, j]                      (sum)
//   total[i] += Σ_j a[i, j]·term(own[i], source[j])      (the products)
//
// Each row is summed in its own lane, by tiles in a fixed order, so the result does not depend on
// the number of threads.
#pragma once

#include "cpu/formula/tile.h"
#include "cpu/parallel.h"

namespace gsl::cpu::GSL_ISA::formula {

template <class T>
__attribute__((noinline)) void add_row_sums(Factor first, const Tile<T> a, const Tile<T> b,
                                            int cols, Vec<T>* total) {
  with_product<Vec<T>>(first, [=](auto times) {
    Vec<T> even[G] = {}, odd[G] = {};
    const auto add = [=](int j, Vec<T>* sum) {
      GSL_UNROLL
      for (int g = 0; g < G; ++g) sum[g] += times(a(g, j), b(g, j));
    };
    for (int j = 0; j + 1 < cols; j += 2) add(j, even), add(j + 1, odd);
    if (cols % 2) add(cols - 1, even);
    for (int g = 0; g < G; ++g) total[g] += even[g] + odd[g];
  });
}

template <class T>
struct Product {
  Tile<T> weights;
  const T* source;  // [cols, dim]
  int cols;
  int64_t dim;
  const Vec<T>* own;  // [G, dim], like `total`; unused by kCopy
  Vec<T>* total;
};

// Adds `Features` features from t. With `Guarded`, a weight of 0 ignores even a NaN or an infinity.
template <Term Kind, bool Guarded, int Features, class T>
GSL_INLINE void add_features(const Product<T>& p, int64_t t) {
  Vec<T> sum[Features][G] = {};
  for (int j = 0; j < p.cols; ++j) {
    Vec<T> weight[G];
    GSL_UNROLL
    for (int g = 0; g < G; ++g) weight[g] = p.weights(g, j);
    GSL_UNROLL
    for (int r = 0; r < Features; ++r) {
      const Vec<T> x = splat(p.source[j * p.dim + t + r]);
      GSL_UNROLL
      for (int g = 0; g < G; ++g) {
        const Vec<T> own = Kind == Term::kCopy ? x : p.own[g * p.dim + t + r];
        const Vec<T> next = Math::fma(weight[g], edge_term<Kind, Math>(own, x), sum[r][g]);
        sum[r][g] = Guarded ? (weight[g] != 0 ? next : sum[r][g]) : next;
      }
    }
  }
  for_tile(sum, [&](auto& own, int r, int g) { p.total[g * p.dim + t + r] += own; });
}

template <Term Kind, bool Guarded, class T>
__attribute__((noinline)) void add_product(const Product<T> p) {
  constexpr int kMost = Guarded ? 2 : Kind == Term::kCopy ? kWidest : 4;
  // The last passes share the features evenly: one with a single feature would be latency-bound.
  for (int64_t t = 0, passes = ceil_div(p.dim, kMost); passes; --passes) {
    const int features = p.dim - t > 2 * kMost ? kMost : ceil_div(p.dim - t, passes);
    for_width<kMost>(features, [&](auto count) { add_features<Kind, Guarded, count>(p, t); });
    t += features;
  }
}

// Adds a panel to a group's first `count` rows, which start at `rows`.
template <class T>
__attribute__((noinline)) void add_panel(const Vec<T>* panel, int64_t dim, T* rows, int count) {
  constexpr int W = kLanes<T>;
  along_row<T>(dim, [&](int64_t t, auto get, auto put) {
    Vec<T> square[W];
    load_transposed(square, [&](int i) { return panel[std::min(t + i, dim - 1)]; });
    GSL_UNROLL
    for (int i = 0; i < W; ++i) {
      if (i < count) put(rows + i * dim, get(rows + i * dim) + square[i]);
    }
  });
}

}  // namespace gsl::cpu::GSL_ISA::formula
