// The sweep: one pass of a program over all pairs of rows and columns, a tile at a time.
//
// Threads share out the strips of rows. The order of summation does not depend on their number.
#pragma once

#include "cpu/formula/runner.h"

namespace gsl::cpu::GSL_ISA::formula {

template <class T>
class Sweeper {
  static constexpr int kRows = G * kLanes<T>;

 public:
  Sweeper(const SweepJob& job, const Runtime& runtime)
      : job_(job), runtime_(runtime), sources_(job.count), strips_(ceil_div(job.rows, kRows)) {
    double cycles = 0;  // for a column of a strip
    for (int64_t s = 0; s < job.count; ++s) {
      const Step& step = job.steps[s];
      prepare_source(s);
      cycles +=
          G + G * (sources_[s].postings ? job.sizes[step.data[3]] / job.cols : step.width) / 2.0;
    }
    workers_.resize(threads_for(runtime, cycles * strips_ * job.cols));
  }

  void run() {
    if (const int64_t side = symmetric_side()) return run_symmetric(side);
    parallel_for(runtime_, workers_.size(), strips_, [&](int64_t strip, int thread) {
      const int64_t row = strip * kRows, *reach = job_.reach;
      int64_t first = reach ? job_.cols : 0, last = reach ? 0 : job_.cols;
      for (int64_t i = row; reach && i < std::min(job_.rows, row + kRows); ++i) {
        const int64_t from = std::max<int64_t>(reach[i], 0);
        const int64_t to = std::min(reach[job_.rows + i], job_.cols);
        if (from < to) first = std::min(first, from), last = std::max(last, to);
      }
      if (first < last) run_strip(thread, row, first, last);
    });
  }

 private:
  struct Worker {
    std::unique_ptr<Runner<T>[]> runners;
    std::vector<Runner<T>*> varying;
    Buffer<Vec<T>> tiles;
  };

  // Checks that a product's terms are finite, finds a matrix's layout, or indexes sparse keys, once
  // for all the steps that share them.
  void prepare_source(int64_t s) {
    const Step& step = job_.steps[s];
    Source<T>& source = sources_[s];
    const auto within = [&](int i, T limit) {
      const int64_t at = step.data[i];
      return all_within(static_cast<const T*>(job_.arrays[at]), job_.sizes[at], limit);
    };
    constexpr T kLargest = std::numeric_limits<T>::max();
    if (step.op == Op::kCopy) source.finite = within(0, kLargest);
    if (step.op == Op::kDifference)
      source.finite = within(0, kLargest / 2) && within(1, kLargest / 2);
    if (step.op == Op::kMatrix) {
      const auto offsets = [&](int i) {
        return static_cast<const int64_t*>(job_.arrays[step.data[i]]);
      };
      source.layout = layout_of(offsets(1), job_.rows, offsets(2), job_.cols);
    }
    if (step.op != Op::kSparseDot && step.op != Op::kSparseCopy) return;
    for (int64_t r = 0; r < s && !source.postings; ++r) {
      if (std::equal(step.data + 3, step.data + 6, job_.steps[r].data + 3)) {
        source.postings = sources_[r].postings;
      }
    }
    if (source.postings) return;
    source.postings = std::make_shared<Postings<T>>(csr(job_, step, 3), job_.cols);
  }

  // The side of the blocks in which to compute symmetric scores just once, or 0 not to.
  int64_t symmetric_side() const {
    if (job_.reach || job_.rows != job_.cols || job_.rows < 6 * kSide) return 0;
    int64_t mirrors = 0, saved = 0, repacked = 0;
    for (int64_t s = 0; s < job_.count; ++s) {
      const Step& step = job_.steps[s];
      if (takes_whole_rows(step)) return 0;
      if (is_mirrored(step)) ++mirrors, saved += step.width;
      repacked += step.width;
    }
    if (mirrors > 16 || 5 * saved < repacked) return 0;
    return !mirrors ? 0 : mirrors <= 2 && job_.rows >= 32 * kSide ? 2 * kSide : kSide;
  }

  // Round r computes the blocks (i, j) and (j, i) with i + j = r modulo their number. The second
  // reads the first's scores, transposed. No two tasks of a round write the same row.
  void run_symmetric(int64_t side) {
    const int64_t n = job_.rows, blocks = ceil_div(n, side), threads = workers_.size();
    const auto partner = [&](int64_t round, int64_t i) { return (round + blocks - i) % blocks; };
    if (blocks < 4 * threads) {  // too few pairs to share out: the same sums, with no mirror
      return parallel_for(runtime_, threads, strips_, [&](int64_t strip, int thread) {
        for (int64_t round = 0; round < blocks; ++round) {
          const int64_t first = partner(round, strip * kRows / side) * side;
          run_strip(thread, strip * kRows, first, std::min(n, first + side));
        }
      });
    }
    for (int64_t round = 0; round < blocks; ++round) {
      std::vector<int64_t> lower;  // of each pair; blocks on the diagonal are quicker, so go last
      for (int64_t i = 0; i < blocks; ++i) {
        if (i <= partner(round, i)) lower.push_back(i);
      }
      std::partition(lower.begin(), lower.end(), [&](int64_t i) { return i < partner(round, i); });
      parallel_for(runtime_, threads, lower.size(), [&](int64_t task, int thread) {
        const auto meet = [&](int64_t i, int64_t j, Mirror mirror) {
          for (int64_t row = i * side; row < std::min(n, (i + 1) * side); row += kRows) {
            run_strip(thread, row, j * side, std::min(n, (j + 1) * side), mirror, side);
          }
        };
        const int64_t i = lower[task], j = partner(round, i);
        meet(i, j, i == j ? Mirror::kNone : Mirror::kWrite);
        if (i != j) meet(j, i, Mirror::kRead);
      });
      if (runtime_.poll && round % 16 == 15) runtime_.poll();
    }
  }

  // Adds the columns `[first, last)` to the outputs of the strip from `row`.
  void run_strip(int thread, int64_t row, int64_t first, int64_t last,
                 Mirror mirror = Mirror::kNone, int64_t side = 0) {
    Worker& worker = workers_[thread];
    if (!worker.runners) {
      worker.runners.reset(new Runner<T>[job_.count]);
      Vec<T>* tiles = worker.tiles.reserve(ceil_div(job_.tiles, kBlock / kKeys) * G * kBlock);
      for (int64_t s = 0; s < job_.count; ++s) {
        worker.runners[s].bind(job_, job_.steps[s], sources_[s], worker.runners.get(), tiles);
        if (worker.runners[s].varies()) worker.varying.push_back(&worker.runners[s]);
      }
    }
    Window at{row,    first, int(std::min<int64_t>(kRows, job_.rows - row)), 0, first, last,
              mirror, side};
    for (int64_t s = 0; s < job_.count; ++s) worker.runners[s].begin(at);
    for (; at.col < last; at.col += kKeys) {
      at.cols = std::min<int64_t>(kKeys, last - at.col);
      for (Runner<T>* runner : worker.varying) runner->run(at);
    }
    for (int64_t s = 0; s < job_.count; ++s) worker.runners[s].end(at);
  }

  const SweepJob& job_;
  const Runtime& runtime_;
  std::vector<Source<T>> sources_;
  const int64_t strips_;
  std::vector<Worker> workers_;
};

template <class T>
void sweep(const SweepJob& job, const Runtime& runtime) {
  Sweeper<T>(job, runtime).run();
}

}  // namespace gsl::cpu::GSL_ISA::formula
