// Joins the heads that share their keys, where each has too few queries to fill the lanes, as in a
// step of decoding with grouped-query attention. The keys are then read once for all of them.
#pragma once

#include <vector>

#include "cpu/api.h"
#include "cpu/simd/vec.h"

namespace gsl::cpu::GSL_ISA {

// True if the heads that share keys also see the same keys, and under the same mask.
template <class T>
bool can_join_heads(const SelectJob& job) {
  const int64_t sharing = job.heads / job.key_heads;
  if (sharing == 1 || job.queries >= kLanes<T> || job.exclude_self || job.groups) return false;
  if (job.queries > 1 && (job.spans || (job.mask && job.mask.row_stride))) return false;
  for (int64_t head = 0; job.mask && head < job.heads; ++head) {
    if (job.mask.offsets[head] != job.mask.offsets[head - head % sharing]) return false;
  }
  return true;
}

// The same job with one head for each head of keys. Queries and results lie in memory as before.
class JoinedHeads {
 public:
  explicit JoinedHeads(const SelectJob& given) : job(given) {
    const int64_t sharing = given.heads / given.key_heads;
    job.heads = given.key_heads;
    job.queries *= sharing;
    if (given.spans) {
      for (int i = 0; i < 3; ++i) spans_.insert(spans_.end(), sharing, given.spans[i]);
      job.spans = spans_.data();
    }
    if (given.mask) {
      for (int64_t head = 0; head < given.heads; head += sharing) {
        offsets_.push_back(given.mask.offsets[head] + given.row(0) * given.mask.row_stride);
      }
      job.mask.offsets = offsets_.data();
      job.mask.row_stride = 0;
    }
  }

  SelectJob job;

 private:
  std::vector<int64_t> spans_, offsets_;
};

}  // namespace gsl::cpu::GSL_ISA
