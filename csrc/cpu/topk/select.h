// Select: each query's best k keys. This file chooses the route, and tuning.h has the sizes from
// which each one pays. All routes give the same bits, so the choice never shows in a result.
#pragma once

#include "cpu/topk/additive.h"
#include "cpu/topk/csr.h"
#include "cpu/topk/float_screen.h"
#include "cpu/topk/nonzeros.h"
#include "cpu/topk/tree.h"

namespace gsl::cpu::GSL_ISA {

// A route that returns false has found data that it cannot serve, and the next one is tried.
template <class T>
void select(const SelectJob& job, const Runtime& runtime) {
  const int64_t entries = job.heads * job.queries * job.k;
  prefer_huge_pages(job.indices, entries * sizeof(int64_t));
  for (void* out : {job.values, job.weights}) prefer_huge_pages(out, entries * sizeof(T));

  if (job.sparse_key.ptr) return walk_postings<T>(job, runtime);
  if (job.pair == Pair::kNone && !job.mask) return rank_keys_once<T>(job, runtime);

  Scheduler<T> scheduler(job, runtime);
  const Tuning<T>& tuning = scheduler.tuning;
  const bool l2 = job.pair == Pair::kL2, dot_or_l2 = l2 || job.pair == Pair::kDot;
  if (tree_pays(tuning) && Forest<T>::search_trees(job, runtime)) return;
  if (dot_or_l2 && tuning.nonzeros_pay() && multiply_nonzeros(scheduler)) return;

  const bool bounded = dot_or_l2 && !job.key_bias && !job.float_mask() && job.dim <= 16384;
  if (kFastInt16 && bounded && job.dim >= 16 && tuning.reuses_keys(128)) {
    if constexpr (std::is_same_v<T, float>) {
      if (screen_in_int8(scheduler) || screen_in_int16(scheduler)) return;
    } else {
      if (screen_in_float32(scheduler, select<float>)) return;
    }
  }
  job.record(Route::kExact);
  scheduler.scan_all(ExactScorer<T>(job, job.key));
}

}  // namespace gsl::cpu::GSL_ISA
