// Reads edges in batches, so that a kernel can prefetch the rows of those to come.
#pragma once

#include "cpu/parallel.h"
#include "cpu/simd/pairs.h"

namespace gsl::cpu::GSL_ISA {

struct Edge {
  int64_t position, row, col;
};

constexpr int kAhead = 8;  // edges between a row's prefetch and its use

// Calls `use(edges, count)` on batches of the edges at `[begin, end)` that pass `wanted(row, col)`,
// with rows and columns counted over all heads. Padding and indices out of range are left out.
// A batch is followed by kAhead edges that are only good for prefetching.
template <class Wanted, class Use>
GSL_INLINE void for_edges(const Edges& edges, int64_t begin, int64_t end, Wanted wanted, Use use) {
  constexpr int kBatch = 256;
  Edge batch[kBatch + kAhead];
  const uint64_t rows = edges.rows, keys = edges.cols / edges.key_heads;
  const int64_t width = std::max<int64_t>(1, edges.count / edges.rows);
  const int64_t per_head = std::max<int64_t>(1, edges.count / edges.key_heads);
  const auto fits = [&](uint64_t row, uint64_t own, int64_t col) {
    return (row < rows) & (own < keys) & wanted(row, col);
  };
  // Reads a batch from `at`, with `add(edge, fits)` for each edge, and returns where it ends.
  const auto read = [&](int64_t at, auto add) __attribute__((always_inline)) {
    if (edges.row) {
      for (const int64_t stop = std::min(end, at + kBatch); at < stop; ++at) {
        const int64_t row = edges.row[at], col = edges.col[at];
        add(Edge{at, row, col}, fits(row, col, col));
      }
      return at;
    }
    const int64_t head = at / per_head, stop = std::min({end, at + kBatch, (head + 1) * per_head});
    for (int64_t row = at / width; at < stop; ++row) {
      for (const int64_t row_end = std::min(stop, (row + 1) * width); at < row_end; ++at) {
        const int64_t own = edges.col[at], col = own + head * keys;
        add(Edge{at, row, col}, fits(row, own, col));
      }
    }
    return at;
  };
  // Leaving edges out makes each wait for the one before, so while batches are whole, the next is
  // first read in the hope that it is too.
  for (bool whole = true; begin < end;) {
    int count = 0;
    int64_t next = begin;
    if (whole) next = read(begin, [&](Edge edge, bool on) { batch[count++] = edge, whole &= on; });
    if (!whole) {
      count = 0;
      next = read(begin, [&](Edge edge, bool on) { batch[count] = edge, count += on; });
      whole = count == next - begin;
    }
    begin = next;
    if (count == 0) continue;
    std::fill_n(batch + count, kAhead, batch[count - 1]);
    use(batch, count);
  }
}

template <class T>
GSL_INLINE void prefetch_row(const T* row, int64_t dim) {
  const int64_t bytes = std::min<int64_t>(dim * sizeof(T), 512);
  for (int64_t at = 0; at < bytes; at += 64)
    __builtin_prefetch(reinterpret_cast<const char*>(row) + at);
}

// A sum of rows, held in N vectors of which the last has `rest` lanes.
template <class T, int N>
class RowSum {
  static constexpr int W = kLanes<T>;

 public:
  GSL_INLINE RowSum(const T* start, int rest) : rest_(rest) {
    GSL_UNROLL
    for (int v = 0; v < N; ++v) sum_[v] = get(start, v);
  }

  GSL_INLINE Vec<T> get(const T* row, int v) const {
    return v < N - 1 || rest_ == W ? load(row + v * W) : load_first(row + v * W, rest_);
  }

  // Adds `weight·term(v)` to each vector v.
  template <class Vectors>
  GSL_INLINE void add(T weight, Vectors term) {
    GSL_UNROLL
    for (int v = 0; v < N; ++v) sum_[v] = Math::fma(splat(weight), term(v), sum_[v]);
  }

  GSL_INLINE void put(T* row) const {
    GSL_UNROLL
    for (int v = 0; v < N - 1; ++v) store(row + v * W, sum_[v]);
    store_first(row + (N - 1) * W, sum_[N - 1], rest_);
  }

 private:
  int rest_;
  Vec<T> sum_[N];
};

}  // namespace gsl::cpu::GSL_ISA
