// Inner products and distances of sketches. They are integers, so they have no rounding.
#pragma once

#include "cpu/edges/batches.h"
#include "cpu/topk/parts/integers.h"

namespace gsl::cpu::GSL_ISA::cells {

using Ints = Vec<int32_t>;
constexpr int W = kLanes<int32_t>;
constexpr int kTile = kTileGroups * W;  // rows in the lanes of a tile
constexpr int32_t kFarthest = std::numeric_limits<int32_t>::max();

// Rows of int16, read two values to a word.
struct Sketches {
  Sketches(const int16_t* values, int64_t width)
      : data(reinterpret_cast<const int32_t*>(values)), words(width / 2) {}

  const int32_t* operator[](int64_t row) const { return data + row * words; }

  // Half of each row's squared length, rounded down.
  Buffer<int32_t> half_squares(int64_t rows, const Runtime& runtime) const {
    Buffer<int32_t> halves(rows + kBlock);
    std::fill_n(&halves[rows], kBlock, 0);  // for the last tile
    parallel_each(runtime, rows, 10 + words / 4.0, [&](int64_t row) {
      Ints sum{};
      along_row<int32_t>(words, [&](int64_t, auto get, auto) {
        sum = add_int16_products(sum, get((*this)[row]), get((*this)[row]));
      });
      halves[row] = sum_lanes(sum) / 2;
    });
    return halves;
  }

  const int32_t* data;
  int64_t words;
};

// Up to kTile rows, one in each lane.
class Lanes {
 public:
  // Takes the rows `row(0)` to `row(count - 1)`. Spare lanes repeat the last.
  template <class Row>
  void load(const Sketches& from, int count, Row row) {
    size = count;
    groups = ceil_div(count, W);
    panels_.reserve(kTileGroups * from.words);
    for (int g = 0; g < groups; ++g) {
      const int32_t* starts[W];
      for (int i = 0; i < W; ++i) {
        starts[i] = from[rows[g * W + i] = row(std::min(g * W + i, count - 1))];
      }
      pack_panel(starts, from.words, &panels_[g * from.words]);
    }
  }

  uint32_t live(int g) const { return (1u << std::min(W, size - g * W)) - 1; }

  // `value(row)` in each lane of group g.
  template <class Value>
  GSL_INLINE Ints gather(int g, Value value) const {
    return from_lanes<int32_t>([&](int i) { return value(rows[g * W + i]); });
  }

  // `out[g·kBlock + j] = finish(group g · keys[first + j], g, j)`, for `count <= kBlock` keys.
  template <class Finish = KeepSum>
  void multiply(const Sketches& keys, int64_t first, int count, Ints* out,
                Finish finish = {}) const {
    score_block({panels_.data(), keys.words, groups, keys[first], count, keys.words, out},
                Int16::AddProducts{0}, finish);
  }

  int size, groups;
  int32_t rows[kTile];

 private:
  Buffer<Ints> panels_;
};

// A copy of some rows, side by side as a tile reads them.
class Chosen {
 public:
  template <class Id>
  Sketches copy(const Sketches& from, const Id* ids, int64_t count) {
    words_.reserve(count * from.words);
    for (int64_t i = 0; i < count; ++i) {
      std::copy_n(from[ids[i]], from.words, &words_[i * from.words]);
    }
    return {reinterpret_cast<const int16_t*>(words_.data()), 2 * from.words};
  }

 private:
  Buffer<int32_t> words_;
};

// Calls `use(cell, begin, end)` for the part of each cell that lies in the places `[from, to)`.
template <class Use>
void for_cells(const int64_t* ptr, int64_t cells, int64_t from, int64_t to, Use use) {
  for (int64_t cell = std::upper_bound(ptr, ptr + cells + 1, from) - ptr - 1;
       cell < cells && ptr[cell] < to; ++cell) {
    const int64_t begin = std::max(from, ptr[cell]), end = std::min(to, ptr[cell + 1]);
    if (begin < end) use(cell, begin, end);
  }
}

}  // namespace gsl::cpu::GSL_ISA::cells
