// Select: each query's best k keys. This file chooses the route, and tuning.h has the sizes from
// which each one pays. All routes give the same bits, so the choice never shows in a result.
#pragma once

#include "cpu/topk/additive.h"
#include "cpu/topk/csr.h"
#include "cpu/topk/few_queries.h"
#include "cpu/topk/float_screen.h"
#include "cpu/topk/nonzeros.h"
#include "cpu/topk/shared_keys.h"
#include "cpu/topk/tree.h"

namespace gsl::cpu::GSL_ISA {

template <class T>
void select(const SelectJob& job, const Runtime& runtime) {
  if (can_join_heads<T>(job)) return select<T>(JoinedHeads(job).job, runtime);
  const int64_t entries = job.heads * job.queries * job.k;
  prefer_huge_pages(job.indices, entries * sizeof(int64_t));
  for (void* out : {job.values, job.weights}) prefer_huge_pages(out, entries * sizeof(T));
  prefer_huge_pages(job.out, job.heads * job.queries * job.value_dim * sizeof(T));

  if (job.sparse_key.ptr) return walk_postings<T>(job, runtime);
  if (job.pair == Pair::kNone && !job.mask && !job.groups) return rank_keys_once<T>(job, runtime);

  Scheduler<T> scheduler(job, runtime);
  const Tuning<T>& tuning = scheduler.tuning;
  const bool dot_or_l2 = job.pair == Pair::kDot || job.pair == Pair::kL2;
  const bool screens = kFastInt16 && dot_or_l2 && !job.key_bias && !job.float_mask() &&
                       job.dim >= 16 && job.dim <= 16384;

  // The first route that applies runs, unless it finds that it cannot serve the data or would not
  // pay, and returns false.
  // clang-format off
  if (tree_pays(tuning)                    && Forest<T>::search_trees(job, runtime))       return;
  if (dot_or_l2 && tuning.nonzeros_pay()   && multiply_nonzeros(scheduler))                return;
  if constexpr (std::is_same_v<T, float>) {
    if (screens                            && screen_in_int8(scheduler))                   return;
    if (screens                            && screen_in_int16(scheduler))                  return;
  } else {
    if (screens                            && screen_in_float32(scheduler, select<float>)) return;
  }
  if (tuning.transposing_pays()            && transpose_keys(scheduler))                   return;
  // clang-format on
  job.record(Route::kExact);
  scheduler.scan_all(ExactScorer<T>(job, job.key), tuning.exact());
}

}  // namespace gsl::cpu::GSL_ISA
