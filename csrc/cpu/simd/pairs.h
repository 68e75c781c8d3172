// Pair scores of a block of queries and keys, summed in a tile of registers. A *group* is one
// query in each lane, and keys are broadcast to all lanes, so keys need no packing:
//
//   out[g][j][lane] = Σ_t term(panel[g][t][lane], key[j][t])
//
// Each sum runs over t in order, in one lane. A pair's bits therefore depend on its two rows
// alone: not on the tile's shape, the thread, or which of the two is the query.
#pragma once

#include "cpu/simd/vec.h"

namespace gsl::cpu::GSL_ISA {

constexpr int kBlock = 96;                             // keys in a block
constexpr int kTileGroups = kRegisters == 32 ? 4 : 2;  // groups of queries in a tile

constexpr int kWidest = 6;  // the most rows of kTileGroups vectors that fit in registers

// Calls `use` with a width from 1 to kWidest as a compile-time constant.
template <int Width = kWidest, class Use>
GSL_INLINE void for_width(int width, Use use) {
  if constexpr (Width > 1) {
    if (width < Width) return for_width<Width - 1>(width, use);
  }
  use(std::integral_constant<int, Width>());
}

// Calls `use(t, column)` for each t < dim, where lane i of `column` is `rows[i][t]`.
template <class T, class Use>
GSL_INLINE void for_columns(const T* const* rows, int64_t dim, Use use) {
  constexpr int W = kLanes<T>;
  along_row<T>(dim, [&](int64_t t, auto get, auto) __attribute__((always_inline)) {
    Vec<T> square[W];
    load_transposed(square, [&](int i) { return get(rows[i]); });
    GSL_UNROLL
    for (int i = 0; i < W; ++i) {
      if (t + i < dim) use(t + i, square[i]);
    }
  });
}

// The same for several sets of rows, of at least 16 bytes: calls `use(set, t, column)`, where lane
// i is `row(set, i)[t]`. Sets take turns, so that a sum along one of them seldom waits for itself.
template <class T, int Sets, class Row, class Use>
GSL_INLINE void for_column_sets(Row row, int64_t dim, Use use) {
  constexpr int kPiece = 16 / sizeof(T);
  const auto step = [&](int64_t t, int done) __attribute__((always_inline)) {
    GSL_UNROLL
    for (int set = 0; set < Sets; ++set) {
      Vec<T> columns[kPiece];
      GSL_UNROLL
      for (int i = 0; i < kPiece; ++i) {
        columns[i] = load_pieces<T>([&](int piece) { return row(set, piece * kPiece + i) + t; });
      }
      transpose<Vec<T>, kPiece>(columns);
      GSL_UNROLL
      for (int i = 0; i < kPiece; ++i) {
        if (i >= done) use(set, t + i, columns[i]);
      }
    }
  };
  int64_t t = 0;
  for (; t + kPiece <= dim; t += kPiece) step(t, 0);
  if (t < dim) step(dim - kPiece, t + kPiece - dim);
}

// Transposes a group's rows into a *panel*: one vector for each feature.
template <class T>
__attribute__((noinline)) void pack_panel(const T* const* rows, int64_t dim, Vec<T>* panel) {
  for_columns(rows, dim, [panel](int64_t t, Vec<T> column) { panel[t] = column; });
}

// Adds feature t to the sums of a pair score. The integer screens have their own such type.
template <class T, Pair P>
struct AddFeature {
  using Word = T;
  static constexpr bool kNeedsSpareRegister = P != Pair::kDot || kBytes == 16;
  const T* weight;

  GSL_INLINE Vec<T> start() const { return Vec<T>{}; }
  GSL_INLINE Vec<T> operator()(Vec<T> sum, Vec<T> q, Vec<T> k, int64_t t) const {
    return add_feature<P, Math>(sum, q, k, P == Pair::kL1 ? splat(weight[t]) : Vec<T>{});
  }
};

// Calls `use` with the pair as a compile-time constant. "None" has no features, so any will do.
template <class Use>
GSL_INLINE auto with_pair(Pair pair, Use use) {
  if (pair == Pair::kL2) return use(std::integral_constant<Pair, Pair::kL2>());
  if (pair == Pair::kL1) return use(std::integral_constant<Pair, Pair::kL1>());
  return use(std::integral_constant<Pair, Pair::kDot>());
}

// Some groups of queries and some keys. `Word` is a float, or 32 bits of packed integers.
template <class Word>
struct Block {
  const Vec<Word>* panels;
  int64_t panel_stride;
  int groups;       // at most kTileGroups
  const Word* key;  // [keys, dim]
  int keys;         // at most kBlock
  int64_t dim;
  Vec<Word>* out;  // [groups, kBlock]
};

struct KeepSum {
  template <class V>
  GSL_INLINE V operator()(V sum, int, int64_t) const {
    return sum;
  }
};

// Calls `use(sum[r][g], r, g)` on each of a tile's sums.
template <class Sum, int Keys, int Groups, class Use>
GSL_INLINE void for_tile(Sum (&sum)[Keys][Groups], Use use) {
  GSL_UNROLL
  for (int r = 0; r < Keys; ++r) {
    GSL_UNROLL
    for (int g = 0; g < Groups; ++g) use(sum[r][g], r, g);
  }
}

// Points `key` at the rows of the tile that starts at key j. Returns an address further on, to
// prefetch from, since keys are seldom in cache.
template <class Word, int Keys>
GSL_INLINE const Word* tile_keys(const Block<Word>& block, int64_t j, const Word* (&key)[Keys]) {
  static_assert(kBlock % Keys == 0);
  const Word* last = block.key + (block.keys - 1) * block.dim;
  key[0] = block.key + j * block.dim;
  GSL_UNROLL
  for (int r = 1; r < Keys; ++r) key[r] = key[r - 1] == last ? last : key[r - 1] + block.dim;
  return key[0] + std::max<int64_t>(1024, Keys * block.dim);
}

template <class Word, class Sum, int Keys, int Groups, class Adder>
GSL_INLINE void add_features(const Block<Word>& block, const Word* (&key)[Keys], const Word* ahead,
                             int64_t begin, int64_t end, Sum (&sum)[Keys][Groups], Adder add) {
  for (int64_t t = begin; t < end; ++t) {
    __builtin_prefetch(ahead + t * Keys);
    Vec<Word> query[Groups];
    GSL_UNROLL
    for (int g = 0; g < Groups; ++g) query[g] = block.panels[g * block.panel_stride + t];
    GSL_UNROLL
    for (int r = 0; r < Keys; ++r) {
      const Vec<Word> k = splat(key[r][t]);
      GSL_UNROLL
      for (int g = 0; g < Groups; ++g) sum[r][g] = add(sum[r][g], query[g], k, t);
    }
  }
}

template <int Groups, class Adder, class Finish = KeepSum>
__attribute__((noinline)) void score_tiles(const Block<typename Adder::Word>& given,
                                           const Adder add, const Finish& given_finish = {}) {
  // Copies that no store can change. Passed by value, they would be copied through memory.
  const auto block = given;
  const Finish finish = given_finish;
  using Word = typename Adder::Word;
  constexpr int Keys = Groups == 1 ? 8 : kRegisters == 16 && Adder::kNeedsSpareRegister ? 4 : 6;
  for (int64_t j = 0; j < block.keys; j += Keys) {
    const Word* key[Keys];
    const Word* ahead = tile_keys(block, j, key);
    Vec<Word> sum[Keys][Groups];
    for_tile(sum, [&](auto& own, int, int) __attribute__((always_inline)) { own = add.start(); });
    add_features(block, key, ahead, 0, block.dim, sum, add);
    for_tile(sum, [&](auto& own, int r, int g) __attribute__((always_inline)) {
      block.out[g * kBlock + j + r] = finish(own, g, j + r);
    });
  }
}

// Calls `use(groups, part)` on parts of a block whose number of groups is a compile-time constant.
template <class Word, class Use>
GSL_INLINE void for_tile_shapes(const Block<Word>& block, Use use) {
  if (block.groups == kTileGroups) return use(std::integral_constant<int, kTileGroups>(), block);
  Block<Word> rest = block;
  if constexpr (kTileGroups == 4) {
    if (block.groups >= 2) {
      use(std::integral_constant<int, 2>(), block);
      rest.panels += 2 * block.panel_stride;
      rest.out += 2 * kBlock;
    }
  }
  if (block.groups % 2) use(std::integral_constant<int, 1>(), rest);
}

// Scores a block. `finish(sum, g, j)` turns each whole sum into what is stored, while it is still
// in a register. The last tile is filled with repeats, so j may pass the last key, though never
// kBlock.
template <class Adder, class Finish = KeepSum>
GSL_INLINE void score_block(const Block<typename Adder::Word>& block, const Adder& add,
                            Finish finish = {}) {
  for_tile_shapes(block, [&](auto groups, const auto& part) {
    const int first = (part.out - block.out) / kBlock;
    score_tiles<groups()>(part, add,
                          [=](auto sum, int g, int64_t j) { return finish(sum, first + g, j); });
  });
}

}  // namespace gsl::cpu::GSL_ISA
