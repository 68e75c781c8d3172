// Select on CSR features: cpu/select keeps the best of the scores that postings.h gives.
#pragma once

#include "cpu/select/sweep.h"
#include "cpu/sweep/postings.h"

namespace gsl::cpu::GSL_ISA {

// Unlike other scorers it belongs to one thread, and hands out the chunk that its strip holds.
template <class T>
class ChunkScorer final : public Scorer<T> {
 public:
  explicit ChunkScorer(const SelectJob& job) : Scorer<T>(job, 1, job.k) {}

  // A panel only says which of the strip's groups it is.
  void pack(const Group<T>& group, Vec<T>* panel) const override {
    *panel = splat(T(group.query[0] / kLanes<T> % kTileGroups));
  }

  void score(const Vec<T>* panels, int groups, int64_t key, int keys, Vec<T>* out) const override {
    for (int g = 0; g < groups; ++g) {
      const Vec<T>* from = strip.chunk() + (key - first) * kTileGroups + int(panels[g][0]);
      for (int j = 0; j < keys; ++j) out[g * kBlock + j] = from[j * kTileGroups];
    }
  }

  CsrStrip<T> strip;
  int64_t first;  // key of the chunk
};

template <class T>
void select_sparse(const SparseSelectJob& job, const Runtime& runtime) {
  constexpr int64_t kRows = kTileGroups * kLanes<T>, kChunk = CsrStrip<T>::kChunk;
  const Postings<T> keys(job.sparse_key, job.keys, job.width);
  const int64_t strips = ceil_div(job.queries, kRows);
  const int threads =
      threads_for(runtime, strips * (8.0 * job.keys + job.sparse_key.ptr[job.keys]));
  std::vector<std::unique_ptr<ChunkScorer<T>>> scorers(threads);
  std::vector<Sweep<T>> sweeps(threads);
  parallel_for(runtime, threads, strips, [&](int64_t strip, int thread) {
    if (!scorers[thread]) scorers[thread] = std::make_unique<ChunkScorer<T>>(job);
    ChunkScorer<T>& scorer = *scorers[thread];
    Sweep<T>& sweep = sweeps[thread];
    const Queries queries = Queries{0, 0, job.queries}.part(strip * kRows, kRows);
    sweep.load(scorer, queries);
    int64_t begin = job.keys, end = 0;
    for (int g = 0; g < sweep.size(); ++g) {
      begin = std::min(begin, sweep.group(g).begin), end = std::max(end, sweep.group(g).end);
    }
    scorer.strip.load(keys, job.sparse_query, queries.begin, queries.size(), begin);
    scorer.strip.fill();
    for (scorer.first = begin; scorer.first < end; scorer.first += kChunk) {
      const int64_t last = std::min(end, scorer.first + kChunk);
      scorer.strip.score(scorer.first, last);
      sweep.run_on(scorer.first, last);
    }
    sweep.finish();
  });
}

}  // namespace gsl::cpu::GSL_ISA
