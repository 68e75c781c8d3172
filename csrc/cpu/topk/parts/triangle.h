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

template <class T>
class Triangle {
  static constexpr int W = kLanes<T>;

 public:
  Triangle(const Scorer<T>& scorer, const Runtime& runtime)
      : scorer_(scorer), job_(scorer.job), runtime_(runtime), bands_(ceil_div(job_.keys, kBand)) {}

  // Runs one head. `unsettled` has a list for each thread.
  void run(int64_t head, std::vector<std::vector<int64_t>>& unsettled) {
    const int64_t count = bands_.size();
    const int threads = runtime_.threads;
    parallel_for(runtime_, threads, count, [&](int64_t band, int) {
      bands_[band].load(scorer_, Queries{head, 0, job_.queries}.part(band * kBand, kBand));
      bands_[band].run_on(band * kBand, std::min(job_.keys, (band + 1) * kBand));
    });
    // In a round, the bands at equal distances either side of one centre band meet.
    const int64_t odd = count | 1, stride = scattering_stride(odd), matches = odd / 2;
    std::vector<std::mutex> locks(count);
    parallel_for(runtime_, threads, odd * matches, [&](int64_t task, int) {
      const int64_t centre = task / matches * stride % odd, gap = task % matches + 1;
      const int64_t x = (centre + gap) % odd, y = (centre + odd - gap) % odd;
      const int64_t a = std::min(x, y), b = std::max(x, y);
      if (b == count) return;
      const std::lock_guard first(locks[a]), second(locks[b]);
      meet(head, a, b);
    });
    const auto finish = [&](int64_t band, int thread) { bands_[band].finish(&unsettled[thread]); };
    parallel_for(runtime_, threads, count, finish);
  }

 private:
  // Scores band `a` against a later band `b`. Band `a` is in the lanes, since it is always full.
  void meet(int64_t head, int64_t a, int64_t b) {
    Scan<T>&own = bands_[a], &other = bands_[b];
    const int64_t start = head * job_.keys, end = std::min(job_.keys, (b + 1) * kBand);
    Vec<T> products[kTileGroups * kBlock];
    for (int64_t first = b * kBand; first < end; first += kBlock) {
      const int keys = std::min<int64_t>(kBlock, end - first), base = (first - b * kBand) / W;
      for (int g = 0; g < own.size(); ++g) {
        if (g % kTileGroups == 0)
          scorer_.score_symmetric(own.panel(g), kTileGroups, start + first, keys, products);
        const Vec<T>* product = products + g % kTileGroups * kBlock;
        const int32_t row = a * kBand + g * W;

        T bars[kBlock];
        for (int j = 0; j < keys; j += W) store(bars + j, other.best(base + j / W).bar(row));
        const T* bias = scorer_.key_bias(start + first);
        const Vec<T> own_bias = load(scorer_.key_bias(start + row));
        Hits hits;
        hits.find(
            keys, own.group(g).live(), [&](int j) { return product[j] + own_bias; },
            [&](int j) { return splat(bars[j]); }, AnyLane());
        hits.drain([&](int j, int lane) {
          other.best(base + j / W).push(j % W, product[j][lane] + own_bias[lane], row + lane);
        });
        own.best(g).offer([=](int j) { return product[j] + bias[j]; }, keys, {int32_t(first)},
                          own.group(g).live());
      }
    }
  }

  const Scorer<T>& scorer_;
  const SelectJob& job_;
  const Runtime& runtime_;
  std::vector<Scan<T>> bands_;
};

}  // namespace gsl::cpu::GSL_ISA
