// The CSR route, for sparse features: rank = query[i]·key[j] + key_bias[j].
//
// csr/postings.h scores a strip of queries against a chunk of keys, and a scan keeps the best.
#pragma once

#include "cpu/csr/postings.h"
#include "cpu/topk/parts/scan.h"

namespace gsl::cpu::GSL_ISA {

// Copies out the scores that its strip has computed. Unlike other scorers it belongs to one thread.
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
  int64_t first;  // the chunk's first key
};

template <class T>
void walk_postings(const SelectJob& job, const Runtime& runtime) {
  job.record(Route::kCsr);
  constexpr int64_t kRows = kTileGroups * kLanes<T>, kChunk = CsrStrip<T>::kChunk;
  const Postings<T> keys(job.sparse_key, job.keys);
  const int64_t strips = ceil_div(job.queries, kRows);
  const int threads =
      threads_for(runtime, strips * (8.0 * job.keys + job.sparse_key.ptr[job.keys]));
  std::vector<std::unique_ptr<ChunkScorer<T>>> scorers(threads);
  std::vector<Scan<T>> scans(threads);
  parallel_for(runtime, threads, strips, [&](int64_t strip, int thread) {
    if (!scorers[thread]) scorers[thread] = std::make_unique<ChunkScorer<T>>(job);
    ChunkScorer<T>& scorer = *scorers[thread];
    Scan<T>& scan = scans[thread];
    const Queries queries = Queries{0, 0, job.queries}.part(strip * kRows, kRows);
    scan.load(scorer, queries);
    int64_t begin = job.keys, end = 0;
    for (int g = 0; g < scan.size(); ++g) {
      begin = std::min(begin, scan.group(g).begin), end = std::max(end, scan.group(g).end);
    }
    scorer.strip.load(keys, job.sparse_query, queries.begin, queries.size(), begin);
    scorer.strip.fill();
    for (scorer.first = begin; scorer.first < end; scorer.first += kChunk) {
      const int64_t last = std::min(end, scorer.first + kChunk);
      scorer.strip.score(scorer.first, last);
      scan.run_on(scorer.first, last);
    }
    scan.finish();
  });
}

}  // namespace gsl::cpu::GSL_ISA
