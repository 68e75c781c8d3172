// Interprets one step of a program on the tiles of a strip of rows.
//
// A step is one tight loop over a tile, so the cost of interpreting it is spread over thousands
// of pairs. gsl_kernels/backends/opcodes.py defines what each opcode computes.
#pragma once

#include "cpu/csr/postings.h"
#include "cpu/formula/matrix.h"
#include "cpu/formula/products.h"

namespace gsl::cpu::GSL_ISA::formula {

// The sparse side whose three arrays start at `step.data[first]`.
inline Csr csr(const SweepJob& job, const Step& step, int first) {
  const auto indices = [&](int i) { return static_cast<const int64_t*>(job.arrays[step.data[i]]); };
  return {job.arrays[step.data[first]], indices(first + 1), indices(first + 2),
          int64_t(step.number)};
}

// True for scores of a matrix against itself that cost more to compute than to transpose.
inline bool is_mirrored(const Step& step) {
  return is_dense_pair(step.op) && step.data[0] == step.data[1] && step.width >= 40;
}

// True for steps that keep a cursor in a list, and so must see a row's columns in ascending order.
inline bool takes_whole_rows(const Step& step) {
  return step.op == Op::kSparseDot || step.op == Op::kEdges ||
         (step.op >= Op::kSparseCopy && step.op != Op::kCount);
}

// What is prepared once from a step's keys, and shared by all threads.
template <class T>
struct Source {
  bool finite = true;            // no term of its product is NaN or infinite
  Layout layout = Layout::kAny;  // of a matrix in memory
  std::shared_ptr<const Postings<T>> postings;
};

// One step, as one thread runs it: `begin` for each strip, `run` for each tile, then `end`.
template <class T>
class Runner {
  static constexpr int W = kLanes<T>, kRows = G * W;
  static constexpr int64_t kChunk = CsrStrip<T>::kChunk;
  static_assert(kChunk % kKeys == 0 && kSide % kKeys == 0 && kSide % kRows == 0 && kKeys % W == 0);

 public:
  // Finds the step's arguments among `all` the runners, and its own place among `tiles`.
  void bind(const SweepJob& job, const Step& step, const Source<T>& source, Runner* all,
            Vec<T>* tiles) {
    job_ = &job, step_ = &step, source_ = &source;
    for (int i = 0; i < 3; ++i) args_[i] = &all[step.args[i]].tile_;
    const T number = T(step.number);
    if (step.op == Op::kNumber && number != 0 && std::isfinite(number)) kind_ = Factor::kOrdinary;
    if (step.boolean || is_mask(step.op)) kind_ = Factor::kMask;
    if (step.op == Op::kMul || step.op == Op::kSum) {
      const Factor a = all[step.args[0]].kind_, b = all[step.args[1]].kind_;
      if (a == Factor::kMask && b == Factor::kMask) kind_ = Factor::kMask;
      if (b > a) std::swap(args_[0], args_[1]);
      first_ = step.args[0] == step.args[1] ? Factor::kOrdinary : std::max(a, b);  // 0·0 is 0
    }
    if (step.tile >= 0) {  // two tiles share the kBlock columns that `score_tiles` strides over
      constexpr int kShare = kBlock / kKeys;
      own_ =
          tile_ = {tiles + step.tile / kShare * G * kBlock + step.tile % kShare * kKeys, kBlock, 1};
    } else if (step.op == Op::kCol || step.op == Op::kColId) {
      tile_ = {panel_.reserve(kKeys), 0, 1};
    } else {
      tile_ = {lanes_, 1, 0};
    }
  }

  void begin(const Window& at) {
    const int64_t dim = step_->width;
    switch (step_->op) {
      case Op::kNumber:
      case Op::kSum:
        std::fill_n(lanes_, G, splat(T(step_->number)));
        break;
      case Op::kRow:
      case Op::kRowId:
        for (int i = 0; i < kRows; ++i) tile_.entry(i, 0) = element(at.row_of(i));
        break;
      case Op::kDot:
      case Op::kL2:
      case Op::kL1:
        if (!mirrors(at, Mirror::kRead)) pack(data<T>(0), at);
        break;
      case Op::kDifference:
      case Op::kSign:
      case Op::kDistance:
        pack(data<T>(1), at);
        [[fallthrough]];
      case Op::kCopy:
        std::fill_n(total_.reserve(G * dim), G * dim, Vec<T>{});
        break;
      case Op::kSparseDot:
      case Op::kSparseCopy:
        sparse_.load(*source_->postings, csr(*job_, *step_, 0), at.row, at.rows, at.first);
        if (step_->op == Op::kSparseDot) sparse_.fill();
        break;
      case Op::kEdges:
      case Op::kSample:
      case Op::kColumns:
      case Op::kValues:
        std::copy_n(data<int64_t>(1) + at.row, at.rows, next_);
        break;
      default:
        if (is_entrywise(step_->op) && step_->tile < 0) combined(1);
    }
  }

  // False for a step that is constant along each row, which `begin` computes once for the strip.
  bool varies() const { return tile_.col_stride || is_output(step_->op); }

  void run(const Window& at) {
    const int64_t dim = step_->width;
    const Tile<T>&a = *args_[0], &b = *args_[1];
    const auto product = [&]() -> Product<T> {
      return {a, data<T>(0) + at.col * dim, at.cols, dim, panel_.data(), total_.data()};
    };
    switch (step_->op) {
      case Op::kCol:
      case Op::kColId:
        return step_->op == Op::kCol ? broadcast(data<T>(0), at) : broadcast(data<uint32_t>(0), at);
      case Op::kDot:
      case Op::kL2:
      case Op::kL1:
        return score(at);
      case Op::kSparseDot:
        if (!in_chunk(at)) sparse_.score(at.col, std::min(at.last, at.col + kChunk));
        tile_ = chunk_tile(at);
        break;
      case Op::kEdges:
        for (int g = 0; g < G; ++g) std::fill_n(&tile_(g, 0), at.cols, Vec<T>{});
        return for_edges(at, [&](int i, int j, int64_t e) { tile_.entry(i, j) += data<T>(0)[e]; });
      case Op::kMatrix:
        return step_->boolean ? gather_tile(matrix<uint8_t>(), at, tile_)
                              : read_tile(matrix<T>(), source_->layout, at, tile_);
      case Op::kSum:
        return add_row_sums(first_, a, b, at.cols, lanes_);
      case Op::kCopy:
        return source_->finite ? add_product<Term::kCopy, false>(product())
                               : add_product<Term::kCopy, true>(product());
      case Op::kDifference:
        return source_->finite ? add_product<Term::kDifference, false>(product())
                               : add_product<Term::kDifference, true>(product());
      case Op::kSign:
        return add_product<Term::kSign, true>(product());
      case Op::kDistance:
        return add_product<Term::kDistance, true>(product());
      case Op::kSparseCopy:
        for_entries(chunk_tile(at), at.cols, [a](int g, int j) { return a(g, j); });
        if (const int64_t end = at.col + at.cols;
            end == at.last || in_chunk(at) + kKeys == kChunk) {
          sparse_.add(at.col - in_chunk(at), end);
        }
        break;
      case Op::kSample:
        return for_edges(at, [&](int i, int j, int64_t e) { out<T>()[e] = a.entry(i, j); });
      case Op::kCount:
        return count(at);
      case Op::kColumns:
        return list(
            at, out<int64_t>(), [&](int, int j) { return at.col + j; },
            [&](int g) {
              for (int i = g * W; i < (g + 1) * W; ++i) {
                std::iota(out<int64_t>() + next_[i], out<int64_t>() + next_[i] + at.cols, at.col);
              }
            });
      case Op::kValues:
        return list(
            at, out<T>(), [b](int i, int j) { return b.entry(i, j); },
            [&](int g) { write_group(b, g, at.cols, out<T>(), next_ + g * W); });
      default:
        combined(at.cols);
    }
  }

  void end(const Window& at) {
    const int64_t dim = step_->width;
    if (step_->op == Op::kSum) {
      for (int i = 0; i < at.rows; ++i) out<T>()[at.row + i] += lanes_[i / W][i % W];
    } else if (is_product(step_->op)) {
      for (int i = 0; i < at.rows; i += W) {
        T* rows = out<T>() + (at.row + i) * dim;
        add_panel(&total_[i / W * dim], dim, rows, std::min(W, at.rows - i));
      }
    } else if (step_->op == Op::kSparseCopy) {
      sparse_.for_entries([sums = out<T>()](int64_t p, T sum) { sums[p] = sum; });
    }
  }

 private:
  template <class Item>
  const Item* data(int i) const {
    return static_cast<const Item*>(job_->arrays[step_->data[i]]);
  }
  template <class Item>
  Item* out() const {
    return static_cast<Item*>(job_->arrays[step_->out]);
  }

  static int64_t in_chunk(const Window& at) { return (at.col - at.first) % kChunk; }
  Tile<T> chunk_tile(const Window& at) const { return {sparse_.chunk() + in_chunk(at) * G, 1, G}; }

  T element(int64_t i) const {
    return step_->op == Op::kRowId ? bit_cast<T>(Int<T>(data<uint32_t>(0)[i])) : data<T>(0)[i];
  }

  // Fills the tile with a value for each column: as integers, since an id's bits may be a NaN's.
  template <class Item>
  void broadcast(const Item* values, const Window at) {
    using Word = std::conditional_t<sizeof(Item) == sizeof(T), Int<T>, uint32_t>;
    Vec<T>* const out = tile_.data;
#pragma GCC unroll 4
    for (int j = 0; j < at.cols; ++j)
      out[j] = Vec<T>(splat(Int<T>(bit_cast<Word>(values[at.col + j]))));
  }

  void combined(int cols) { combine(*step_, first_, tile_, *args_[0], *args_[1], *args_[2], cols); }

  void pack(const T* features, const Window& at) {
    const int64_t dim = step_->width;
    panel_.reserve(G * dim);
    for (int g = 0; g < G; ++g) {
      const T* rows[W];
      for (int i = 0; i < W; ++i) rows[i] = features + at.row_of(g * W + i) * dim;
      pack_panel(rows, dim, &panel_[g * dim]);
    }
  }

  bool mirrors(const Window& at, Mirror how) const {
    return at.mirror == how && is_mirrored(*step_);
  }

  void score(const Window& at) {
    const int64_t dim = step_->width, across = at.col - at.first;
    if (mirrors(at, Mirror::kRead)) {
      tile_ = {&mirror_[(at.row % at.side / kRows * at.side + across) * G], 1, G};
      return;
    }
    tile_ = own_;
    with_pair(Pair(int(step_->op) - int(Op::kDot)), [&](auto pair) {
      const T* key = data<T>(1) + at.col * dim;
      score_tiles<G>(Block<T>{panel_.data(), dim, G, key, at.cols, dim, tile_.data},
                     AddFeature<T, pair()>{data<T>(2)}, KeepSum());
    });
    if (mirrors(at, Mirror::kWrite)) write_mirror(at);
  }

  // Stores the tile transposed, for the block on the other side of the diagonal.
  void write_mirror(const Window& at) {
    Vec<T>* const mirror = mirror_.reserve(at.side * at.side / W) + at.row % at.side * G;
    const int64_t across = at.col - at.first, side = at.side;
    const int cols = at.cols;  // the last tile also fills the spare lanes of the last strip
    const int end =
        at.col + cols < at.last ? cols : ceil_div(across + cols, kRows) * kRows - across;
    for (int j = 0; j < end; j += W) {
      Vec<T>* to = mirror + (across + j) / kRows * side * G + (across + j) % kRows / W;
      for (int g = 0; g < G; ++g) {
        const Vec<T>* from = &own_(g, 0);
        Vec<T> square[W];
        load_transposed(square, [&](int i) { return from[std::min(j + i, cols - 1)]; });
        GSL_UNROLL
        for (int i = 0; i < W; ++i) to[(g * W + i) * G] = square[i];
      }
    }
  }

  // Calls `use(lane, column, edge)` for the step's edges that lie in the tile.
  template <class Use>
  void for_edges(const Window& at, Use use) {
    const int64_t *ptr = data<int64_t>(1), *col = data<int64_t>(2), *order = data<int64_t>(3);
    for (int i = 0; i < at.rows; ++i) {
      for (int64_t& p = next_[i]; p < ptr[at.row + i + 1] && col[p] < at.col + at.cols; ++p) {
        if (col[p] >= at.col) use(i, col[p] - at.col, order[p]);
      }
    }
  }

  template <class Item>
  Matrix<Item> matrix() const {
    return {data<Item>(0), job_->sizes[step_->data[0]], data<int64_t>(1), data<int64_t>(2)};
  }

  void count(const Window& at) {
    for (int g = 0; g * W < at.rows; ++g) {
      IntVec<T> found{};
      const Tile<T> a = *args_[0];
      for (int j = 0, cols = at.cols; j < cols; ++j) found -= a(g, j) != 0;
      for (int i = 0; i < std::min(W, at.rows - g * W); ++i) {
        out<int64_t>()[at.row + g * W + i] += found[i];
      }
    }
  }

  // Appends `item(lane, column)` to its row, for each entry that is not 0 and has room. Where that
  // is every entry of a group g, `whole(g)` writes them at once.
  template <class Item, class Make, class Whole>
  void list(const Window at, Item* items, Make item, Whole whole) {
    const Tile<T> keep = *args_[0];
    const int64_t* ends = data<int64_t>(1) + at.row + 1;
    for (int g = 0; g * W < at.rows; ++g) {
      bool full = (g + 1) * W <= at.rows;
      for (int j = 0; full && j < (keep.col_stride ? at.cols : 1); ++j) {
        full = !lane_bits(keep(g, j) == 0);
      }
      for (int i = g * W; full && i < (g + 1) * W; ++i) full = next_[i] + at.cols <= ends[i];
      if (full) {
        whole(g);
        for (int i = g * W; i < (g + 1) * W; ++i) next_[i] += at.cols;
        continue;
      }
      IntVec<T> low{}, high{};  // each lane's columns, as bits
      constexpr int kHalf = kKeys / 2;
      for (int j = at.cols - 1; j >= kHalf; --j) high += high - (keep(g, j) != 0);
      for (int j = std::min(at.cols, kHalf) - 1; j >= 0; --j) low += low - (keep(g, j) != 0);
      for (uint32_t lanes = lane_bits((low | high) != 0); lanes; lanes &= lanes - 1) {
        const int lane = __builtin_ctz(lanes), i = g * W + lane;
        if (i >= at.rows) break;
        int64_t next = next_[i];
        uint64_t found = low[lane] | uint64_t(high[lane]) << kHalf;
        for (; found && next < ends[i]; found &= found - 1) {
          items[next++] = item(i, __builtin_ctzll(found));
        }
        next_[i] = next;
      }
    }
  }

  Vec<T> lanes_[G];  // a value for each row
  const SweepJob* job_;
  const Step* step_;
  const Source<T>* source_;
  const Tile<T>* args_[3];
  Factor kind_ = Factor::kAny, first_ = Factor::kAny;  // of its result and first argument
  Tile<T> tile_, own_;  // where its result is now, and the tile that the program gave it
  Buffer<Vec<T>> panel_, total_;
  Buffer<Vec<T>> mirror_;  // [strips, side, G]
  CsrStrip<T> sparse_;
  int64_t next_[kRows];  // each row's place in a list
};

}  // namespace gsl::cpu::GSL_ISA::formula
