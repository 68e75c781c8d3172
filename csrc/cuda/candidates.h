// A query's candidates: the keys seen so far that may be among its best k.
#pragma once

#include "cuda/packets.h"
#include "cuda/ranking.h"

namespace gsl::cuda {

constexpr int kExtra = 16;  // bf16 columns after an operand's features: the bias and the margin
using Extras = Packet<BFloat16, 8>;

// A query's place: its `slot` from the job's start, its `row` in its head, and its `flat` row over
// all heads. One that is not `live` is padding.
struct Query {
  int64_t slot, flat, key_head, row;
  bool live;
};

__device__ __forceinline__ Query locate(const SelectJob& job, int64_t slot) {
  const int64_t head = (job.start + slot) / job.padded, row = job.start + slot - head * job.padded;
  return {slot, head * job.s + row, head / job.group, row, row < job.s};
}

// In shared memory, used by one warp. At least k eligible keys rank at or above `threshold`, in
// the operands' units, and no key that was dropped is among the best k.
template <int Capacity>
struct Candidates {
  static constexpr int kPerLane = Capacity / kLanes;
  struct alignas(8) Entry {
    float upper;
    int col;
  };

  Entry entries[Capacity];
  int count;  // runs past the capacity when appends fail
  float threshold;
  int first, last, own;

  // For any one thread. Returns false if there is no room, until `make_room` is called.
  __device__ __forceinline__ bool offer(float upper, int col) {
    if (col < first || col >= last || col == own) return true;
    const int place = atomicAdd(&count, 1);
    if (place < Capacity) entries[place] = {upper, col};
    return place < Capacity;
  }

  // The rest are for a whole warp, and `sorted` is its scratch memory.

  // Raises the threshold to the k-th largest lower bound, and drops the keys below it.
  __device__ __forceinline__ void prune(const SelectJob& job, const Query& query, Ranked* sorted) {
    Entry held[kPerLane];
    const int size = read(held);
    if (size <= job.k) return;
    const auto mine = *reinterpret_cast<const Extras*>(job.query_extras + query.slot * 2 * kExtra);
    Ranked lower[kPerLane] = {};
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      if (held[i].col < 0) continue;
      const int64_t key = query.key_head * job.key_rows + held[i].col;
      const auto theirs = *reinterpret_cast<const Extras*>(job.key_extras + key * kExtra);
      float margin = 0;
#pragma unroll
      for (int j = 3; j < 8; ++j) margin = fmaf(widen(mine.at[j]), widen(theirs.at[j]), margin);
      // The bounds lie two margins apart; a little more covers the rounding here.
      lower[i] = ranked(fmaf(-2.0625f, margin, held[i].upper), held[i].col);
    }
    int places[kPerLane];
    const float before = threshold;
    sort_keys(lower, size, places, sorted);
    const float bound = fmaxf(before, rank_of(sorted[job.k - 1]));
    int kept = 0;
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      const bool keep = held[i].col >= 0 && held[i].upper >= bound;
      const unsigned keepers = __ballot_sync(kAllLanes, keep);
      if (keep) entries[kept + __popc(keepers & ((1u << lane_id()) - 1))] = held[i];
      kept += __popc(keepers);
    }
    if (lane_id() == 0) count = kept, threshold = bound;
    __syncwarp();
  }

  // Scores the keys exactly and keeps the best k, which it also leaves in `sorted`.
  __device__ __forceinline__ void settle(const SelectJob& job, const Query& query, Ranked* sorted) {
    Entry held[kPerLane];
    const int size = read(held);
    __syncwarp();
#pragma unroll 1
    for (int at = lane_id(); at < Capacity; at += kLanes) {
      const int col = at < size ? entries[at].col : -1;
      sorted[at] =
          col < 0 ? 0 : ranked(exact_rank(job, query.flat, query.key_head * job.m + col), col);
    }
    Ranked exact[kPerLane];
    int places[kPerLane];
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) exact[i] = sorted[lane_id() + i * kLanes];
    sort_keys(exact, size, places, sorted);
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      if (exact[i] && places[i] < job.k) entries[places[i]] = held[i];
    }
    if (lane_id() == 0) count = size < job.k ? size : static_cast<int>(job.k);
    __syncwarp();
  }

  // Frees at least a quarter of the buffer. If the bounds cannot, as among near-duplicates, the
  // keys are scored exactly. With `finish`, they always are.
  __device__ __forceinline__ void make_room(const SelectJob& job, const Query& query,
                                            Ranked* sorted, bool finish) {
    prune(job, query, sorted);
    if (finish || count > Capacity * 3 / 4) settle(job, query, sorted);
  }

 private:
  // Lane l takes entries l, l + 32 and so on, with a negative index past the last.
  __device__ __forceinline__ int read(Entry (&held)[kPerLane]) const {
    const int size = count < Capacity ? count : Capacity;
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      const int at = lane_id() + i * kLanes;
      held[i] = at < size ? entries[at] : Entry{0.f, -1};
    }
    return size;
  }
};

}  // namespace gsl::cuda
