// Scans when query is key: each pair is scored once, and offered to both of its rows.
//
// Rows are cut into bands, each with its own running lists. Pairs of bands are ordered as in a
// round-robin tournament, so that threads seldom want the same band. Rounds overlap under locks:
// on a busy machine a barrier after each would cost a time slice.
#pragma once

#include <mutex>

#include "cpu/topk/parts/scan.h"
#include "cpu/topk/tuning.h"

namespace gsl::cpu::GSL_ISA {

// Scores band `a` against a later band `b`. Band `a` is in the lanes, since it is always full.
template <class T, bool Ids>
void meet(const Scorer<T>& scorer, int64_t head, Scan<T>* bands, int64_t a, int64_t b) {
  constexpr int W = kLanes<T>;
  Scan<T>&own = bands[a], &other = bands[b];
  const int64_t start = head * scorer.job.keys, end = std::min(scorer.job.keys, (b + 1) * kBand);
  Vec<T> products[kTileGroups * kBlock];
  for (int64_t first = b * kBand; first < end; first += kBlock) {
    const int keys = std::min<int64_t>(kBlock, end - first), base = (first - b * kBand) / W;
    for (int g = 0; g < own.size(); ++g) {
      if (g % kTileGroups == 0)
        scorer.score_symmetric(own.panel(g), kTileGroups, start + first, keys, products);
      const Vec<T>* product = products + g % kTileGroups * kBlock;
      const int32_t row = a * kBand + g * W;
      const Group<T>& group = own.group(g);

      T bars[kBlock];
      for (int j = 0; j < keys; j += W) store(bars + j, other.best(base + j / W).bar(row));
      const T* bias = scorer.key_bias(start + first);
      const Vec<T> own_bias = load(scorer.key_bias(start + row));
      const auto rank = [=](int j) { return product[j] + bias[j]; };
      // With ids, which are the same on both sides, -inf keeps most pairs of one id from hitting.
      const auto eligible = [&](int j) {
        if constexpr (Ids)
          return group.other_ids(first)(j);
        else
          return splat<Int<T>>(-1);
      };
      Hits<T> hits;
      hits.find(
          keys, group.live(),
          [&](int j) { return eligible(j) ? product[j] + own_bias : -splat(kInfinity<T>); },
          [&](int j) { return splat(bars[j]); }, AnyLane());
      hits.drain([&](int j, int lane) {
        if (Ids && group.id[lane] == group.key_ids[first + j]) return;
        other.best(base + j / W).push(j % W, product[j][lane] + own_bias[lane], row + lane);
      });
      if constexpr (Ids) {
        own.best(g).offer_eligible(rank, keys, {int32_t(first)}, group.live(),
                                   group.other_ids(first));
      } else {
        own.best(g).offer(rank, keys, {int32_t(first)}, group.live());
      }
    }
  }
}

// `unsettled` has a list for each thread.
template <class T>
void scan_triangle(const Scorer<T>& scorer, const Runtime& runtime,
                   std::vector<std::vector<int64_t>>& unsettled) {
  const SelectJob& job = scorer.job;
  const int64_t count = ceil_div(job.keys, kBand), threads = runtime.threads;
  const int64_t odd = count | 1, stride = scattering_stride(odd), matches = odd / 2;
  std::vector<Scan<T>> bands(count);
  std::vector<std::mutex> locks(count);
  for (int64_t head = 0; head < job.heads; ++head) {
    parallel_for(runtime, threads, count, [&](int64_t band, int) {
      bands[band].load(scorer, Queries{head, 0, job.queries}.part(band * kBand, kBand));
      bands[band].run_on(band * kBand, std::min(job.keys, (band + 1) * kBand));
    });
    // In a round, the bands at equal distances either side of one centre band meet.
    parallel_for(runtime, threads, odd * matches, [&](int64_t task, int) {
      const int64_t centre = task / matches * stride % odd, gap = task % matches + 1;
      const int64_t x = (centre + gap) % odd, y = (centre + odd - gap) % odd;
      const int64_t a = std::min(x, y), b = std::max(x, y);
      if (b == count) return;
      const std::lock_guard first(locks[a]), second(locks[b]);
      (job.groups ? meet<T, true> : meet<T, false>)(scorer, head, bands.data(), a, b);
    });
    const auto finish = [&](int64_t band, int thread) { bands[band].finish(&unsettled[thread]); };
    parallel_for(runtime, threads, count, finish);
  }
}

}  // namespace gsl::cpu::GSL_ISA
