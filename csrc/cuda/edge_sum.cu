// The weighted sum of each query's kept rows: out[i] = Σ_j weight[i, j]·source[col[i, j]].
//
// A thread owns a packet of one row of the result and adds its edges in order, so the sum is
// repeatable and a warp's loads are coalesced.
#include "cuda/packets.h"

namespace gsl::cuda {
namespace {

constexpr int kThreads = 256;

template <class T, int N>
__global__ void __launch_bounds__(kThreads)
    edge_sum_kernel(const __grid_constant__ EdgeSumJob job) {
  const int64_t packets = job.d / N, at = static_cast<int64_t>(blockIdx.x) * kThreads + threadIdx.x;
  const int64_t row = at / packets;
  if (row >= job.rows) return;
  const auto* source = static_cast<const Packet<T, N>*>(job.source) +
                       row / job.rows_per_head * job.m * packets + at % packets;
  Packet<float, N> sum = {};
#pragma unroll 4
  for (int64_t edge = row * job.k; edge < (row + 1) * job.k; ++edge) {
    // Padding loads row 0 and discards it, so that no branch keeps the loads from overlapping.
    const int64_t col = job.col[edge];
    const bool real = col >= 0 && col < job.m;
    const Packet<T, N> x = source[real ? col * packets : 0];
    const float weight = job.weight[edge];
#pragma unroll
    for (int i = 0; i < N; ++i) {
      sum.at[i] = real ? fmaf(weight, widen(x.at[i]), sum.at[i]) : sum.at[i];
    }
  }
  reinterpret_cast<Packet<float, N>*>(job.out)[at] = sum;
}

template <class T>
void launch_edge_sum(const EdgeSumJob& job) {
  const bool wide = holds_packets<T, 4>(job.source, job.d) && holds_packets<float, 4>(job.out, 4);
  const int64_t threads = job.rows * (wide ? job.d / 4 : job.d);
  launch("edge_sum", wide ? edge_sum_kernel<T, 4> : edge_sum_kernel<T, 1>,
         dim3((threads + kThreads - 1) / kThreads), kThreads, 0, job);
}

}  // namespace

void edge_sum(const EdgeSumJob& job) {
  if (job.dtype == Dtype::kFloat32) return launch_edge_sum<float>(job);
  if (job.dtype == Dtype::kFloat16) return launch_edge_sum<Half>(job);
  launch_edge_sum<BFloat16>(job);
}

}  // namespace gsl::cuda
