// A search among chosen pairs: those of a warm start, of the strays, and of visits to cells.
#pragma once

#include "cpu/cells/join.h"
#include "cpu/cells/visits.h"
#include "cpu/topk/int_screen.h"

namespace gsl::cpu::GSL_ISA::cells {

// Writes the results, and marks the queries that need a plain search: those with too few keys,
// and in an exact search those whose spare entries may not hold all their near-ties.
template <class T>
void write_results(const NeighboursJob& job, const BestLists& lists, const Runtime& runtime) {
  const SelectJob& select = job.select;
  const int64_t k = select.k, piece = 1024;
  // BestLists hold float32 sums, in another order than the plain search's.
  const bool rescore = job.exact || std::is_same_v<T, double>;
  parallel_for(runtime, runtime.threads, ceil_div(select.queries, piece), [&](int64_t task, int) {
    const Queries queries = Queries{0, 0, select.queries, lists.order}.part(task * piece, piece);
    Buffer<Slot<T>> slots(network_size(lists.size));
    Buffer<Vec<T>> panel(select.dim);
    Buffer<Entry<T>> scratch;
    Best<T> best;
    Group<T> group;
    for (int64_t at = 0; at < queries.size(); at += kLanes<T>) {
      group.load(select, queries.part(at, kLanes<T>));
      int64_t deepest = k;
      for (int lane = 0; lane < kLanes<T>; ++lane) {
        const int64_t place = queries.begin + at + std::min(lane, group.size - 1);
        int64_t depth = k;
        while (job.exact && depth < lists.size && lists.score(place, depth) >= lists.bar(place))
          ++depth;
        job.unsettled[group.query[lane]] =
            lists.key(place, k - 1) < 0 || (job.exact && depth == lists.size);
        deepest = std::max(deepest, depth);
        for (int64_t r = 0; r < lists.size; ++r) {
          slots[r].score[lane] = lists.score(place, r);
          slots[r].index[lane] = r < depth ? lists.key(place, r) : -1;
        }
      }
      if (rescore) {
        group.pack(select, static_cast<const T*>(select.query), select.dim, panel.data());
        for (int64_t r = 0; r < deepest; ++r) {
          slots[r].score = exact_scores(select, group, panel.data(), slots[r].index);
        }
        best.reset(lists.size, &scratch);
        best.merge(deepest, [&](int64_t r) { return slots[r]; });
        for (int64_t r = 0; r < k; ++r) slots[r] = best[r];
      }
      group.write(select, slots.data());
    }
  });
}

template <class T>
void neighbours(const NeighboursJob& job, const Runtime& runtime) {
  const SelectJob& select = job.select;
  std::vector<int64_t> clustered;
  if (!job.cells) clustered = clustered_queries(job);
  BestLists lists(job, job.cells ? job.queries.order : clustered.data(), runtime);
  if (job.start) join<T>(job, lists, runtime);
  if (job.cells) {
    const int64_t first_stray = job.keys.ptr[job.cells];
    const double cycles = 1 + (select.keys - first_stray) * (30 + select.dim / 4.0);
    parallel_ranges(runtime, select.queries, cycles, [&](int64_t from, int64_t to) {
      Offers<T> offers(select, lists, job.keys.order, false);
      for (int64_t place = from; place < to; ++place) {
        for (int64_t stray = first_stray; stray < select.keys; ++stray) {
          offers.collect([=](auto add) { add(place, stray, true); });
        }
      }
      offers.flush();
    });
    Visits<T>(job, lists, runtime).run();
  }
  const int64_t entries = select.queries * select.k;
  prefer_huge_pages(select.indices, entries * sizeof(int64_t));
  for (void* out : {select.values, select.weights}) prefer_huge_pages(out, entries * sizeof(T));
  write_results<T>(job, lists, runtime);
}

inline void neighbours_by_dtype(const NeighboursJob& job, const Runtime& runtime) {
  (job.select.dtype == Dtype::kFloat64 ? neighbours<double> : neighbours<float>)(job, runtime);
}

}  // namespace gsl::cpu::GSL_ISA::cells
