// The CSR route, for sparse features: rank = query[i]·key[j] + key_bias[j].
//
// csr/postings.h scores a strip of queries against a chunk of keys, and a scan keeps the best.
#pragma once

#include "cpu/csr/postings.h"
#include "cpu/topk/parts/scan.h"

namespace gsl::cpu::GSL_ISA {

template <class T>
void walk_postings(const SelectJob& job, const Runtime& runtime) {
  job.record(Route::kCsr);
  constexpr int64_t kRows = kTileGroups * kLanes<T>, kChunk = CsrStrip<T>::kChunk;
  const Postings<T> keys(job.sparse_key, job.keys);
  const int64_t strips = ceil_div(job.queries, kRows);
  const int threads =
      threads_for(runtime, strips * (8.0 * job.keys + job.sparse_key.ptr[job.keys]));
  const ExactScorer<T> scorer(job, job.key);  // of no features: the scans only keep the best
  std::vector<CsrStrip<T>> own_strips(threads);
  std::vector<Scan<T>> scans(threads);
  parallel_for(runtime, threads, strips, [&](int64_t task, int thread) {
    CsrStrip<T>& strip = own_strips[thread];
    Scan<T>& scan = scans[thread];
    const Queries queries = Queries{0, 0, job.queries}.part(task * kRows, kRows);
    scan.load(scorer, queries);
    int64_t begin = job.keys, end = 0;
    for (int g = 0; g < scan.size(); ++g) {
      begin = std::min(begin, scan.group(g).begin), end = std::max(end, scan.group(g).end);
    }
    strip.load(keys, job.sparse_query, queries.begin, queries.size(), begin);
    strip.fill();
    for (int64_t first = begin; first < end; first += kChunk) {
      const int64_t size = std::min(kChunk, end - first), blocks = ceil_div(size, kBlock);
      strip.score(first, first + size);
      for (int64_t visit = 0, stride = scattering_stride(blocks); visit < blocks; ++visit) {
        const int at = visit * stride % blocks * kBlock, count = std::min<int>(kBlock, size - at);
        for (int g = 0; g < scan.size(); ++g) {
          Vec<T> scores[kBlock];
          const Vec<T>* from = strip.chunk() + at * kTileGroups + g;
          for (int j = 0; j < count; ++j) scores[j] = from[j * kTileGroups];
          scan.offer(g, scores, 0, first + at, count);
        }
      }
    }
    scan.finish();
  });
}

}  // namespace gsl::cpu::GSL_ISA
