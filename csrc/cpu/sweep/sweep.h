// Runs a program of gsl_kernels/tiles: each task takes a strip of rows across its tiles.
//
// A step is one tight loop over a tile, so the cost of interpreting it is spread over thousands
// of pairs. tiles/formula.py defines the steps.
#pragma once

#include "cpu/parallel.h"
#include "cpu/sweep/postings.h"
#include "cpu/sweep/products.h"

namespace gsl::cpu::GSL_ISA::sweeps {

inline Csr csr(const SweepJob& job, const Step& step, int first) {
  const auto indices = [&](int i) { return static_cast<const int64_t*>(job.arrays[step.data[i]]); };
  return {job.arrays[step.data[first]], indices(first + 1), indices(first + 2)};
}

// What a step knows of its key side, for all threads.
template <class T>
struct Source {
  bool finite = true;  // no term of its product is NaN or infinite
  std::shared_ptr<const Postings<T>> postings;
};

// One step, as one thread runs it: `begin` for each strip, `run` for each tile, then `end`.
template <class T>
class Runner {
  static constexpr int W = kLanes<T>, kRows = G * W;
  static constexpr int64_t kChunk = CsrStrip<T>::kChunk;
  static_assert(kChunk % kKeys == 0);

 public:
  void bind(const SweepJob& job, const Step& step, const Source<T>& source, Runner* all,
            Vec<T>* tiles) {
    job_ = &job, step_ = &step, source_ = &source;
    for (int i = 0; i < 3; ++i) args_[i] = &all[step.args[i]].tile_;
    const T number = T(step.number);
    if (step.op == Op::kNumber && number != 0 && std::isfinite(number)) kind_ = Factor::kOrdinary;
    if (step.op == Op::kFlags || (step.op >= Op::kAbove && step.op <= Op::kWithin))
      kind_ = Factor::kMask;
    if (step.op == Op::kMul || step.op == Op::kSum) {
      const Factor a = all[step.args[0]].kind_, b = all[step.args[1]].kind_;
      if (a == Factor::kMask && b == Factor::kMask) kind_ = Factor::kMask;
      if (b > a) std::swap(args_[0], args_[1]);
      first_ = step.args[0] == step.args[1] ? Factor::kOrdinary : std::max(a, b);  // 0·0 is 0
    }
    if (step.tile >= 0) {  // two tiles share the kBlock columns that `score_block` strides over
      constexpr int kShare = kBlock / kKeys;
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
        pack(data<T>(0), at);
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
        if (step_->op >= Op::kAdd && step_->op <= Op::kWithin && step_->tile < 0) combined(1);
    }
  }

  // Whether `run` has work: the other steps are the same all along a row.
  bool varies() const { return tile_.col_stride || step_->op >= Op::kSum; }

  void run(const Window& at) {
    const int64_t dim = step_->width;
    const Tile<T>&a = *args_[0], &b = *args_[1];
    const auto product = [&]() -> Product<T> {
      return {a, data<T>(0) + at.col * dim, at.cols, dim, panel_.data(), total_.data()};
    };
    switch (step_->op) {
      case Op::kCol:
      case Op::kColId:
        for (int j = 0; j < at.cols; ++j) {
          const T x = element(at.col + j);  // spread as an integer, since an id may spell a NaN
          Int<T> bits;
          std::memcpy(&bits, &x, sizeof x);
          tile_(0, j) = Vec<T>(splat(bits));
        }
        break;
      case Op::kDot:
      case Op::kL2:
      case Op::kL1:
        return with_pair(Pair(int(step_->op) - int(Op::kDot)), [&](auto pair) {
          const T* key = data<T>(1) + at.col * dim;
          score_tiles<G>(Block<T>{panel_.data(), dim, G, key, at.cols, dim, tile_.data},
                         PairStep<T, pair()>{data<T>(2)}, KeepSum());
        });
      case Op::kSparseDot:
        if (!in_chunk(at)) sparse_.score(at.col, std::min(at.last, at.col + kChunk));
        tile_ = chunk_tile(at);
        break;
      case Op::kEdges:
        for (int g = 0; g < G; ++g) std::fill_n(&tile_(g, 0), at.cols, Vec<T>{});
        return for_edges(at, [&](int i, int j, int64_t e) { tile_.entry(i, j) += data<T>(0)[e]; });
      case Op::kMatrix:
        return read_matrix(data<T>(0), at);
      case Op::kFlags:
        return read_matrix(data<uint8_t>(0), at);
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
        return list(at, out<int64_t>(), [&](int, int j) { return at.col + j; });
      case Op::kValues:
        return list(at, out<T>(), [b](int i, int j) { return b.entry(i, j); });
      default:
        combined(at.cols);
    }
  }

  void end(const Window& at) {
    const int64_t dim = step_->width;
    if (step_->op == Op::kSum) {
      std::memcpy(out<T>() + at.row, lanes_, at.rows * sizeof(T));
    } else if (step_->op >= Op::kCopy && step_->op <= Op::kDistance) {
      for (int i = 0; i < at.rows; i += W) {
        T* rows = out<T>() + (at.row + i) * dim;
        unpack_panel(&total_[i / W * dim], dim, rows, std::min(W, at.rows - i));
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
    const bool id = step_->op == Op::kRowId || step_->op == Op::kColId;
    return id ? from_id<T>(data<int32_t>(0)[i]) : data<T>(0)[i];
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

  // Calls `use(lane, column, edge)` for the edges of a `Pattern` that lie in the tile.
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
  void read_matrix(const Item* flat, const Window& at) {
    const int64_t *rows = data<int64_t>(1), *cols = data<int64_t>(2) + at.col;
    const uint64_t size = job_->sizes[step_->data[0]];
    for (int i = 0; i < kRows; ++i) {
      const int64_t start = rows[at.row_of(i)];
      T* lane = &tile_.entry(i, 0);
      for (int j = 0; j < at.cols; ++j) {
        lane[j * W] = uint64_t(start + cols[j]) < size ? T(flat[start + cols[j]]) : T(0);
      }
    }
  }

  void count(const Window& at) {
    for (int g = 0; g * W < at.rows; ++g) {
      IntVec<T> found{};
      for (int j = 0; j < at.cols; ++j) found -= (*args_[0])(g, j) != 0;
      for (int i = 0; i < std::min(W, at.rows - g * W); ++i) {
        out<int64_t>()[at.row + g * W + i] += found[i];
      }
    }
  }

  // Appends `item(lane, column)` to its row, for each entry that is not 0 and has room.
  template <class Item, class Make>
  void list(const Window& at, Item* items, Make item) {
    const Tile<T> keep = *args_[0];
    const int64_t* ends = data<int64_t>(1) + at.row + 1;
    for (int g = 0; g * W < at.rows; ++g) {
      IntVec<T> low{}, high{};  // each lane's columns, as bits
      constexpr int kHalf = kKeys / 2;
      for (int j = 0; j < at.cols; ++j) {
        (j < kHalf ? low : high) |= (keep(g, j) != 0) & (1 << j % kHalf);
      }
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
  Factor kind_ = Factor::kAny, first_ = Factor::kAny;  // of its result, and of its first argument
  Tile<T> tile_;
  Buffer<Vec<T>> panel_, total_;
  CsrStrip<T> sparse_;
  int64_t next_[kRows];  // each row's place in a list
};

template <class T>
void sweep(const SweepJob& job, const Runtime& runtime) {
  constexpr int kRows = G * kLanes<T>;
  const int64_t strips = ceil_div(job.rows, kRows);
  std::vector<Source<T>> sources(job.count);
  double cycles = 0;  // for a column of a strip
  for (int64_t s = 0; s < job.count; ++s) {
    const Step& step = job.steps[s];
    const bool sparse = step.op == Op::kSparseDot || step.op == Op::kSparseCopy;
    const int64_t source = step.data[sparse ? 3 : 0];
    const auto within = [&](int i, T limit) {
      return all_within(static_cast<const T*>(job.arrays[step.data[i]]), job.sizes[step.data[i]],
                        limit);
    };
    constexpr T kLargest = std::numeric_limits<T>::max();
    if (step.op == Op::kCopy) sources[s].finite = within(0, kLargest);
    if (step.op == Op::kDifference)
      sources[s].finite = within(0, kLargest / 2) && within(1, kLargest / 2);
    for (int64_t r = 0; sparse && !sources[s].postings; ++r) {
      if (r == s) {
        sources[s].postings =
            std::make_shared<Postings<T>>(csr(job, step, 3), job.cols, step.number);
      } else if (std::equal(step.data + 3, step.data + 6, job.steps[r].data + 3)) {
        sources[s].postings = sources[r].postings;
      }
    }
    cycles += G + (sparse ? 0.5 * G * job.sizes[source] / job.cols : G * step.width / 2.0);
  }

  struct Worker {
    std::unique_ptr<Runner<T>[]> runners;
    std::vector<Runner<T>*> varying;
    Buffer<Vec<T>> tiles;
  };
  const int threads = threads_for(runtime, cycles * strips * job.cols);
  std::vector<Worker> workers(threads);
  parallel_for(runtime, threads, strips, [&](int64_t strip, int thread) {
    Window at{strip * kRows, 0, int(std::min<int64_t>(kRows, job.rows - strip * kRows)), 0};
    int64_t first = job.reach ? job.cols : 0, last = job.reach ? 0 : job.cols;
    for (int64_t i = at.row; job.reach && i < at.row + at.rows; ++i) {
      const int64_t from = std::max<int64_t>(job.reach[i], 0);
      const int64_t to = std::min(job.reach[job.rows + i], job.cols);
      if (from < to) first = std::min(first, from), last = std::max(last, to);
    }
    if (first >= last) return;
    at.first = first, at.last = last;

    Worker& worker = workers[thread];
    if (!worker.runners) {
      worker.runners.reset(new Runner<T>[job.count]);
      Vec<T>* tiles = worker.tiles.reserve(ceil_div(job.tiles, kBlock / kKeys) * G * kBlock);
      for (int64_t s = 0; s < job.count; ++s) {
        worker.runners[s].bind(job, job.steps[s], sources[s], worker.runners.get(), tiles);
        if (worker.runners[s].varies()) worker.varying.push_back(&worker.runners[s]);
      }
    }
    for (int64_t s = 0; s < job.count; ++s) worker.runners[s].begin(at);
    for (at.col = first; at.col < last; at.col += kKeys) {
      at.cols = std::min<int64_t>(kKeys, last - at.col);
      for (Runner<T>* runner : worker.varying) runner->run(at);
    }
    for (int64_t s = 0; s < job.count; ++s) worker.runners[s].end(at);
  });
}

}  // namespace gsl::cpu::GSL_ISA::sweeps
