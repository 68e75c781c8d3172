// A whole step on small graphs: one launch forward and one backward, a warp to a row.
//
// A warp finds its graph in `ptr` by itself. Backward, a key's warp looks through its graph's lists
// for the queries that kept it, so gradients need no atomics, no zeros to add to and no cast, and
// repeat to the bit. That search branches for each edge, which a tile language cannot do.
#include "cuda/packets.h"
#include "cuda/ranking.h"

namespace gsl::cuda {
namespace {

constexpr int kWarps = 4;
constexpr int kSorted = 2 * kMaxKept;  // keys in one sort: those kept so far, and new ones
constexpr int kMaxFeatures = 256;

struct Range {
  int64_t first, last;
};

// The rows of the graph that holds `row`: in range whatever `ptr` holds, and all if it is null.
__device__ __forceinline__ Range graph_of(const int64_t* ptr, int64_t graphs, int64_t row,
                                          int64_t rows) {
  if (!ptr) return {0, rows};
  int64_t low = 0, high = graphs;
  while (high - low > 1) {
    const int64_t middle = (low + high) / 2;
    if (ptr[middle] <= row) {
      low = middle;
    } else {
      high = middle;
    }
  }
  return {max(ptr[low], int64_t{0}), min(ptr[high], rows)};
}

__device__ __forceinline__ int64_t warp_id() {
  return static_cast<int64_t>(blockIdx.x) * kWarps + threadIdx.x / kLanes;
}

// The threads of the grid share out the entries.
__device__ __forceinline__ void check_ptr(const int64_t* ptr, int64_t graphs, int64_t rows) {
  const int64_t threads = static_cast<int64_t>(gridDim.x) * kWarps * kLanes;
  for (int64_t i = warp_id() * kLanes + lane_id(); i <= graphs; i += threads) {
    const bool ptr_is_sorted_from_0_to_the_rows =
        (i > 0 || ptr[i] == 0) && (i < graphs ? ptr[i] <= ptr[i + 1] : ptr[i] == rows);
    assert(ptr_is_sorted_from_0_to_the_rows);
  }
}

template <class T>
__global__ void __launch_bounds__(kWarps* kLanes, 4)
    attend_kernel(const __grid_constant__ AttendJob step) {
  const SelectJob& job = step.select;
  if (step.ptr) check_ptr(step.ptr, step.graphs, job.m);
  const int64_t query = warp_id(), head = query / job.s, row = query - head * job.s;
  if (query >= job.slots) return;
  const Range keys = job.spans ? Range{job.spans[job.s + row], job.spans[2 * job.s + row]}
                               : graph_of(step.ptr, step.graphs, row, job.m);
  const int64_t own = !job.exclude_self ? -1 : job.spans ? job.spans[row] : row;
  const int k = static_cast<int>(job.k);

  Ranked* sorted = static_cast<Ranked*>(shared_memory()) + threadIdx.x / kLanes * kSorted;
  int64_t next = keys.first;
  int kept = 0;
  do {
    const int count = static_cast<int>(min(keys.last - next + kept, int64_t{kSorted}));
#pragma unroll 1
    for (int at = kept + lane_id(); at < count; at += kLanes) {
      const int64_t col = next + at - kept, key = head / job.group * job.m + col;
      sorted[at] = col == own ? 0 : ranked(exact_rank(job, query, key), static_cast<int>(col));
    }
    __syncwarp();
    sort_in_place<kSorted>(sorted, count);
    next += kSorted - kept;
    kept = k;
  } while (next < keys.last);
  store_results(job, query, sorted);
  if (!step.out) return;

  __syncwarp();  // each lane reads the weights that the others wrote
  const T* values = static_cast<const T*>(step.value);
  values += head / step.value_group * job.m * step.value_d;
  for (int64_t i = lane_id(); i < step.value_d; i += kLanes) {
    float sum = 0;
    for (int place = 0; place < k && sorted[place]; ++place) {
      const float value = widen(values[col_of(sorted[place]) * step.value_d + i]);
      sum = fmaf(job.weights[query * k + place], value, sum);
    }
    narrow(static_cast<T*>(step.out)[query * step.value_d + i], sum);
  }
}

// A row of sums in the registers of a warp. Lane l has features l, l + 32 and so on.
struct Sums {
  float at[kMaxFeatures / kLanes] = {};

  // Adds factor·(x - origin), or factor·x if `origin` is null.
  template <class T>
  __device__ __forceinline__ void add(float factor, const T* x, const T* origin, int64_t d) {
#pragma unroll
    for (int j = 0; j < kMaxFeatures / kLanes; ++j) {
      const int i = j * kLanes + lane_id();
      if (i < d) at[j] = fmaf(factor, widen(x[i]) - (origin ? widen(origin[i]) : 0.f), at[j]);
    }
  }

  template <class T>
  __device__ __forceinline__ void store(T* row, int64_t d) const {
#pragma unroll
    for (int j = 0; j < kMaxFeatures / kLanes; ++j) {
      if (const int i = j * kLanes + lane_id(); i < d) narrow(row[i], at[j]);
    }
  }
};

// Leaves in `grads` the gradient of the pair score of each of a query's edges, doubled for l2.
template <class T>
__device__ __forceinline__ void edge_gradients(const GradientJob& job, int64_t query,
                                               float* grads) {
  const int64_t first_key = query / job.s / job.group * job.m;
  float total = 0;
  __syncwarp();
  for (int place = lane_id(); place < job.k; place += kLanes) {
    const int64_t edge = query * job.k + place, col = job.indices[edge];
    float grad = 0;
    if (col >= 0) {
      grad = pair_of<Pair::kDot, T>(job.grad_out, query, job.value, first_key + col, job.value_d);
      total = fmaf(job.weights[edge], grad, total);
    }
    grads[place] = grad;
  }
  total = warp_sum(total);
  const float factor = static_cast<float>(job.scale) * (job.pair == Pair::kL2 ? 2 : 1);
  for (int place = lane_id(); place < job.k; place += kLanes) {
    grads[place] = factor * job.weights[query * job.k + place] * (grads[place] - total);
  }
  __syncwarp();
}

// The first warps take a query each, and the others a key and its value.
template <class T>
__global__ void __launch_bounds__(kWarps* kLanes, 4)
    gradients_kernel(const __grid_constant__ GradientJob job) {
  float* grads = static_cast<float*>(shared_memory()) + threadIdx.x / kLanes * kMaxKept;
  const T *queries = static_cast<const T*>(job.query), *keys = static_cast<const T*>(job.key);
  const bool l2 = job.pair == Pair::kL2;
  Sums sums;
  if (const int64_t query = warp_id(); query < job.heads * job.s) {
    edge_gradients<T>(job, query, grads);
    keys += query / job.s / job.group * job.m * job.d;
    for (int place = 0; place < job.k; ++place) {
      const int64_t col = job.indices[query * job.k + place];
      if (col < 0) break;
      sums.add(grads[place], keys + col * job.d, l2 ? queries + query * job.d : nullptr, job.d);
    }
    return sums.store(static_cast<T*>(job.grad_query) + query * job.d, job.d);
  }

  const int64_t key = warp_id() - job.heads * job.s, key_count = job.heads / job.group * job.m;
  if (key >= key_count) return;
  const int64_t key_head = key / job.m, col = key - key_head * job.m;
  const Range rows = graph_of(job.ptr, job.graphs, col, job.s);
  Sums value_sums;
  for (int64_t head = key_head * job.group; head < (key_head + 1) * job.group; ++head) {
    const int64_t end = (head * job.s + rows.last) * job.k;
    for (int64_t first = (head * job.s + rows.first) * job.k; first < end; first += kLanes) {
      const bool found = first + lane_id() < end && job.indices[first + lane_id()] == col;
      for (unsigned edges = __ballot_sync(kAllLanes, found); edges; edges &= edges - 1) {
        const int64_t edge = first + __ffs(edges) - 1, query = edge / job.k;
        edge_gradients<T>(job, query, grads);
        const T* above = static_cast<const T*>(job.grad_out) + query * job.value_d;
        value_sums.add<T>(job.weights[edge], above, nullptr, job.value_d);
        const float grad = grads[edge - query * job.k];
        sums.add(grad, queries + query * job.d, l2 ? keys + key * job.d : nullptr, job.d);
      }
    }
  }
  T* joint = static_cast<T*>(job.joint);
  sums.store(joint + key * job.d, job.d);
  value_sums.store(joint + key_count * job.d + key * job.value_d, job.value_d);
}

dim3 blocks_for(int64_t warps) { return dim3((warps + kWarps - 1) / kWarps); }

}  // namespace

void attend(const AttendJob& job) {
  if (job.select.k > kMaxKept) throw std::runtime_error("the CUDA kernels keep at most 64 keys");
  const Dtype dtype = job.select.dtype;
  const auto kernel = dtype == Dtype::kFloat32   ? attend_kernel<float>
                      : dtype == Dtype::kFloat16 ? attend_kernel<Half>
                                                 : attend_kernel<BFloat16>;
  launch("attend", kernel, blocks_for(job.select.slots), kWarps * kLanes,
         kWarps * kSorted * sizeof(Ranked), job.select.stream, job);
}

void gradients(const GradientJob& job) {
  if (job.k > kMaxKept || job.d > kMaxFeatures || job.value_d > kMaxFeatures) {
    throw std::runtime_error("the CUDA gradients take at most 64 keys of 256 features");
  }
  const auto kernel = job.dtype == Dtype::kFloat32   ? gradients_kernel<float>
                      : job.dtype == Dtype::kFloat16 ? gradients_kernel<Half>
                                                     : gradients_kernel<BFloat16>;
  launch("gradients", kernel, blocks_for(job.heads * job.s + job.heads / job.group * job.m),
         kWarps * kLanes, kWarps * kMaxKept * sizeof(float), job.stream, job);
}

}  // namespace gsl::cuda
