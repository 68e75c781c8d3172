// A warp sorts one query's keys and writes its results. All 32 lanes call each function.
#pragma once

#include <cmath>

#include "cuda/device.h"

namespace gsl::cuda {

constexpr int kLanes = 32;
constexpr unsigned kAllLanes = 0xffffffffu;
constexpr int kMaxKept = 64;

__device__ __forceinline__ int lane_id() { return threadIdx.x % kLanes; }

// The rank's ordered bits, then the index's complement, so that the larger integer is the better
// key. 0 is no key.
using Ranked = uint64_t;

__device__ __forceinline__ Ranked ranked(float rank, int col) {
  const uint32_t bits = rank != rank ? 0x7fc00000u : rank == 0 ? 0u : __float_as_uint(rank);
  return static_cast<Ranked>(to_ordered<32>(bits)) << 32 | ~static_cast<uint32_t>(col);
}

__device__ __forceinline__ float rank_of(Ranked key) {
  return __uint_as_float(from_ordered<32>(static_cast<uint32_t>(key >> 32)));
}

__device__ __forceinline__ int col_of(Ranked key) {
  return static_cast<int>(~static_cast<uint32_t>(key));
}

// Lane l holds keys l, l + 32 and so on, all 0 from `count`. Finds how many keys beat each, and
// leaves `sorted`, which has room for them all, best first with 0 after the last.
template <int N>
__device__ __forceinline__ void sort_keys(const Ranked (&keys)[N], int count, int (&places)[N],
                                          Ranked* sorted) {
  __syncwarp();
#pragma unroll
  for (int i = 0; i < N; ++i) {
    sorted[lane_id() + i * kLanes] = keys[i];
    places[i] = 0;
  }
  __syncwarp();
#pragma unroll 4
  for (int j = 0; j < count; ++j) {
    const Ranked other = sorted[j];
#pragma unroll
    for (int i = 0; i < N; ++i) places[i] += other > keys[i];
  }
  __syncwarp();
#pragma unroll
  for (int i = 0; i < N; ++i) sorted[lane_id() + i * kLanes] = 0;
  __syncwarp();
#pragma unroll
  for (int i = 0; i < N; ++i) {
    if (keys[i]) sorted[places[i]] = keys[i];
  }
  __syncwarp();
}

// The same for the first `count` keys of `sorted`, which has room for `Capacity`.
template <int Capacity>
__device__ __forceinline__ void sort_in_place(Ranked* sorted, int count) {
  Ranked keys[Capacity / kLanes];
  int places[Capacity / kLanes];
#pragma unroll
  for (int i = 0; i < Capacity / kLanes; ++i) {
    keys[i] = lane_id() + i * kLanes < count ? sorted[lane_id() + i * kLanes] : 0;
  }
  sort_keys(keys, count, places, sorted);
}

__device__ __forceinline__ float warp_sum(float x) {
  for (int step = kLanes / 2; step; step /= 2) x += __shfl_xor_sync(kAllLanes, x, step);
  return x;
}

// Writes the values, indices and softmax of the flat row `query` from its sorted keys.
__device__ __forceinline__ void store_results(const SelectJob& job, int64_t query,
                                              const Ranked* sorted) {
  const float u = job.query_bias ? job.query_bias[query] : 0.f;
  const float scale = job.row_scale ? job.row_scale[query] : static_cast<float>(job.scale);
  const auto value_of = [&](Ranked key) {
    return key ? final_value(rank_of(key), u, scale, static_cast<float>(job.slope), false)
               : -INFINITY;
  };
  const float top = value_of(sorted[0]);
  float total = 0;
  for (int place = lane_id(); place < job.k; place += kLanes) {
    const Ranked key = sorted[place];
    job.values[query * job.k + place] = value_of(key);
    job.indices[query * job.k + place] = key ? col_of(key) : -1;
    total += expf(value_of(key) - top);
  }
  if (!job.weights) return;
  total = warp_sum(total);
  for (int place = lane_id(); place < job.k; place += kLanes) {
    const Ranked key = sorted[place];
    const bool weighs = key && top != -INFINITY;
    job.weights[query * job.k + place] = weighs ? expf(value_of(key) - top) / total : 0.f;
  }
}

}  // namespace gsl::cuda
