// One round of k-means on sketches, in which a row chooses only among its group's candidates.
#pragma once

#include <numeric>
#include <vector>

#include "cpu/cells/products.h"

namespace gsl::cpu::GSL_ISA::cells {

// The nearest centre of the row in each place of `job.order`.
inline Buffer<int32_t> nearest_centres(const RegroupJob& job, const Runtime& runtime) {
  const Sketches rows(job.sketch, job.width), centres(job.centres, job.width);
  const Buffer<int32_t> halves = centres.half_squares(job.cells, runtime);
  const int64_t count = job.ptr[job.groups], piece = 1024;
  Buffer<int32_t> nearest(count + kTile);
  parallel_for(runtime, runtime.threads, ceil_div(count, piece), [&](int64_t task, int) {
    Chosen chosen;
    Lanes lanes;
    Ints products[kTileGroups * kBlock];
    const auto assign = [&](int64_t group, int64_t begin, int64_t end) {
      const int64_t* ids = job.candidates + group * job.choices;
      const Sketches candidates = chosen.copy(centres, ids, job.choices);
      for (int64_t at = begin; at < end; at += kTile) {
        lanes.load(rows, std::min<int64_t>(kTile, end - at), [&](int i) {
          prefetch_row(rows[job.order[std::min(at + i + kTile, count - 1)]], rows.words);
          return job.order[at + i];
        });
        Ints least[kTileGroups], best[kTileGroups] = {};
        std::fill_n(least, kTileGroups, splat(kFarthest));
        for (int64_t first = 0; first < job.choices; first += kBlock) {
          const int some = std::min<int64_t>(kBlock, job.choices - first);
          lanes.multiply(candidates, first, some, products);
          for (int g = 0; g < lanes.groups; ++g) {
            for (int j = 0; j < some; ++j) {
              const Ints distance = halves[ids[first + j]] - products[g * kBlock + j];
              best[g] = distance < least[g] ? splat<int32_t>(ids[first + j]) : best[g];
              least[g] = smaller(least[g], distance);
            }
          }
        }
        for (int i = 0; i < lanes.size; ++i) nearest[at + i] = best[i / W][i % W];
      }
    };
    for_cells(job.ptr, job.groups, task * piece, (task + 1) * piece, assign);
  });
  return nearest;
}

inline void regroup(const RegroupJob& job, const Runtime& runtime) {
  const Buffer<int32_t> nearest = nearest_centres(job, runtime);
  const int64_t count = job.ptr[job.groups];
  std::vector<int64_t> next(job.cells + 1);
  for (int64_t i = 0; i < count; ++i) ++next[nearest[i] + 1];
  std::partial_sum(next.begin(), next.end(), next.begin());
  std::copy(next.begin(), next.end(), job.new_ptr);
  for (int64_t i = 0; i < count; ++i) job.new_order[next[nearest[i]]++] = job.order[i];

  const double cycles = (20.0 + job.width) * count / job.cells;
  parallel_ranges(runtime, job.cells, cycles, [&](int64_t from, int64_t to) {
    const int64_t width = job.width;
    std::vector<int32_t> sum(width);
    for (int64_t cell = from; cell < to; ++cell) {
      // The first rows are sample enough, and their sum cannot overflow.
      const int64_t first = job.new_ptr[cell];
      const int32_t size = std::min<int64_t>(job.new_ptr[cell + 1] - first, 1 << 16);
      std::fill(sum.begin(), sum.end(), 0);
      for (int64_t at = first; at < first + size; ++at) {
        prefetch_row(job.sketch + job.new_order[std::min(at + kAhead, count - 1)] * width, width);
        const int16_t* row = job.sketch + job.new_order[at] * width;
        for (int64_t t = 0; t < width; ++t) sum[t] += row[t];
      }
      for (int64_t t = 0; t < width; ++t) job.means[cell * width + t] = sum[t] / std::max(size, 1);
    }
  });
}

}  // namespace gsl::cpu::GSL_ISA::cells
