// Moves tiles between a matrix in memory and the lanes of a strip.
#pragma once

#include "cpu/formula/tile.h"

namespace gsl::cpu::GSL_ISA::formula {

// Entry (i, j) is `flat[rows[i] + cols[j]]`, or 0 if that is out of range.
template <class Item>
struct Matrix {
  const Item* flat;
  int64_t size;
  const int64_t *rows, *cols;

  bool holds(int64_t start, int count) const { return start >= 0 && start + count <= size; }
  // For a prefetch, which may point anywhere.
  const void* address(int64_t at) const {
    return reinterpret_cast<const void*>(uintptr_t(flat) + uintptr_t(at) * sizeof(Item));
  }
};

// Which entries are adjacent in memory: those of a row, those of a column, or neither.
enum class Layout { kByRows, kByColumns, kAny };

inline Layout layout_of(const int64_t* rows, int64_t n, const int64_t* cols, int64_t m) {
  const auto adjacent = [](const int64_t* x, int64_t size) {
    return std::adjacent_find(x, x + size, [](int64_t a, int64_t b) { return b != a + 1; }) ==
           x + size;
  };
  if (adjacent(cols, m)) return Layout::kByRows;
  return adjacent(rows, n) ? Layout::kByColumns : Layout::kAny;
}

// Reads a tile entry by entry, whatever the layout.
template <class T, class Item>
__attribute__((noinline)) void gather_tile(const Matrix<Item> x, const Window& at,
                                           const Tile<T> out) {
  for (int i = 0; i < G * kLanes<T>; ++i) {
    const int64_t start = x.rows[at.row_of(i)], *cols = x.cols + at.col;
    T* lane = &out.entry(i, 0);
    for (int j = 0; j < at.cols; ++j) {
      lane[j * kLanes<T>] = x.holds(start + cols[j], 1) ? T(x.flat[start + cols[j]]) : T(0);
    }
  }
}

// Reads a tile by vectors where it can, and prefetches the next one.
template <class T>
__attribute__((noinline)) void read_tile(const Matrix<T> x, Layout layout, const Window& at,
                                         const Tile<T> out) {
  constexpr int W = kLanes<T>, kRows = G * W, kLine = 64 / sizeof(T);
  if (layout == Layout::kByRows) {
    const T* rows[kRows];
    for (int i = 0; i < kRows; ++i) {
      const int64_t start = x.rows[at.row_of(i)] + x.cols[at.col];
      if (!x.holds(start, at.cols)) return gather_tile(x, at, out);
      rows[i] = x.flat + start;
      for (int j = kKeys; j < 2 * kKeys; j += kLine) __builtin_prefetch(x.address(start + j));
    }
    for (int g = 0; g < G; ++g) pack_panel(rows + g * W, at.cols, &out(g, 0));
  } else if (layout == Layout::kByColumns && at.rows == kRows) {
    const int64_t first = x.rows[at.row], ahead = at.last - at.col - kKeys, *cols = x.cols + at.col;
    for (int j = 0, count = at.cols; j < count; ++j) {
      if (!x.holds(first + cols[j], kRows)) return gather_tile(x, at, out);
      for (int i = 0; j < ahead && i < kRows; i += kLine) {
        __builtin_prefetch(x.address(first + cols[j + kKeys] + i), 0, 2);
      }
      for (int g = 0; g < G; ++g) out(g, j) = load(x.flat + first + cols[j] + g * W);
    }
  } else {
    gather_tile(x, at, out);
  }
}

// Writes group g of a tile as rows: that of lane i starts at `out[starts[i]]`.
template <class T>
__attribute__((noinline)) void write_group(const Tile<T> tile, int g, int cols, T* out,
                                           const int64_t* starts) {
  constexpr int W = kLanes<T>;
  along_row<T>(cols, [&](int t, auto, auto put) {
    Vec<T> square[W];
    load_transposed(square, [&](int i) { return tile(g, std::min(t + i, cols - 1)); });
    GSL_UNROLL
    for (int i = 0; i < W; ++i) put(out + starts[i], square[i]);
  });
}

}  // namespace gsl::cpu::GSL_ISA::formula
