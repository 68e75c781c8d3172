// The one-pass screen. A warp keeps 32 queries in registers and, for each tile of 32 keys, has the
// tensor cores compute
//
//   upper[32 queries, 32 keys] = [X | query extras]·[Y | key extras]ᵀ,
//
// which bounds the exact ranks from above. It compares them with each query's threshold where
// they lie, in the accumulators, and only the hits reach shared memory.
#include "cuda/candidates.h"

namespace gsl::cuda {
namespace {

constexpr int kTileKeys = 32;
constexpr int kStages = 3;
constexpr int kChunk = 8;  // halves in 16 bytes

// A block's shared memory. The operands have 16·`Steps` columns.
template <int Steps, int Capacity>
struct Block {
  static constexpr int kRows = 8192 / Capacity;  // and as many threads
  static constexpr int kWidth = 16 * Steps;
  // An odd number of chunks puts the eight rows of a matrix in different banks.
  static constexpr int kPitch = kWidth + kExtra + kChunk;
  static_assert(kPitch / kChunk % 2 == 1 && kRows % kLanes == 0);

  alignas(16) uint16_t keys[kStages][kTileKeys][kPitch];
  Candidates<Capacity> candidates[kRows];
  Ranked sorted[kRows / kLanes][Capacity];

  // Starts copying a tile, whose first key is the row `key` of the operands.
  __device__ __forceinline__ void fetch(const SelectJob& job, int stage, int64_t key) {
    constexpr int kChunks = kWidth / kChunk;
    const uint16_t* features = job.half_keys + key * kWidth;
#pragma unroll
    for (int done = 0; done < kTileKeys * kChunks; done += kRows) {
      const unsigned i = done + threadIdx.x;
      if (kTileKeys * kChunks % kRows && i >= kTileKeys * kChunks) break;
      copy_async(&keys[stage][i / kChunks][i % kChunks * kChunk], features + i * kChunk);
    }
    if (const unsigned i = threadIdx.x; i < 2 * kTileKeys) {
      copy_async(&keys[stage][i / 2][kWidth + i % 2 * kChunk],
                 job.key_extras + key * kExtra + i * kChunk);
    }
  }
};

// Visits 0 to count - 1 in √count strided laps. In order, keys sorted from worst to best would all
// be hits; this way, only the first lap and the last tile of each other lap have any.
struct StridedOrder {
  int count, stride, lap = 0, at = 0;

  __device__ explicit StridedOrder(int count)
      : count(count), stride(static_cast<int>(sqrtf(static_cast<float>(count)))) {}

  __device__ __forceinline__ int next() {
    const int current = at;
    at += stride;
    if (at >= count) at = ++lap;
    return current;
  }
};

// The A operand of `multiply`, from 16 rows of 16 halves that lie `pitch` apart.
__device__ __forceinline__ void load_queries(uint32_t (&a)[4], const uint16_t* rows, int pitch) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int row = lane_id() / 4 + i % 2 * 8, column = lane_id() % 4 * 2 + i / 2 * 8;
    a[i] = *reinterpret_cast<const uint32_t*>(rows + row * pitch + column);
  }
}

// Of a warp's tile, lane 4g + t holds rows g + 8r and columns 8n + 2t + b.
struct Bounds {
  float c[2][4][4] = {};

  __device__ __forceinline__ float at(int r, int n, int b) const {
    return c[r / 2][n][r % 2 * 2 + b];
  }

  // Adds the product of 16 columns. `keys` points to the first of them in the tile's first row.
  template <bool BFloat16, int Pitch>
  __device__ __forceinline__ void add(const uint32_t (&queries)[2][4], const uint16_t* keys) {
#pragma unroll
    for (int n = 0; n < 4; n += 2) {
      uint32_t b[4];
      const int row = 8 * n + lane_id() / 16 * 8 + lane_id() % 8;
      load_matrices(b, keys + row * Pitch + lane_id() / 8 % 2 * kChunk);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        multiply<BFloat16>(c[half][n], queries[half], b[0], b[1]);
        multiply<BFloat16>(c[half][n + 1], queries[half], b[2], b[3]);
      }
    }
  }

  // Offers this lane's hits that are not yet in `taken`. Returns whether one found no room.
  template <int Capacity>
  __device__ __forceinline__ bool offer(Candidates<Capacity>* rows, const float (&thresholds)[4],
                                        int first_col, uint32_t& taken) const {
    bool full = false;
#pragma unroll
    for (int r = 0; r < 4; ++r) {
      float largest = at(r, 0, 0);
#pragma unroll
      for (int j = 1; j < 8; ++j) largest = fmaxf(largest, at(r, j / 2, j % 2));
      if (largest < thresholds[r]) continue;
      uint32_t hits = 0;
#pragma unroll
      for (int j = 0; j < 8; ++j) hits |= (at(r, j / 2, j % 2) >= thresholds[r]) << j;
      for (hits &= ~(taken >> 8 * r); hits; hits &= hits - 1) {
        const int hit = __ffs(hits) - 1;
        float upper = at(r, 0, 0);  // indexing by `hit` would move the tile out of registers
#pragma unroll
        for (int j = 1; j < 8; ++j) upper = j == hit ? at(r, j / 2, j % 2) : upper;
        const int col = first_col + hit / 2 * 8 + lane_id() % 4 * 2 + hit % 2;
        if (rows[lane_id() / 4 + 8 * r].offer(upper, col)) {
          taken |= 1u << (8 * r + hit);
        } else {
          full = true;
        }
      }
    }
    return full;
  }
};

// Makes room for each of a warp's rows that has a bit in `which`; with `finish`, writes it out.
template <int Capacity>
__device__ __noinline__ void serve_rows(const SelectJob& job, Candidates<Capacity>* rows,
                                        int64_t first_slot, Ranked* sorted, unsigned which,
                                        bool finish) {
  const Query first = locate(job, first_slot);
  for (; which; which &= which - 1) {
    const int row = __ffs(which) - 1;
    const Query query{first.slot + row, first.flat + row, first.key_head, first.row + row, true};
    rows[row].make_room(job, query, sorted, finish);
    if (finish && job.splits == 1) store_results(job, query.flat, sorted);
    for (int place = lane_id(); finish && job.splits > 1 && place < job.k; place += kLanes) {
      job.partial[(query.slot * job.splits + blockIdx.y) * job.k + place] = sorted[place];
    }
  }
}

template <int Steps, int Capacity>
__global__ void __launch_bounds__((Block<Steps, Capacity>::kRows), 2)
    screen_kernel(const __grid_constant__ SelectJob job) {
  using Shared = Block<Steps, Capacity>;
  static_assert(sizeof(Shared) <= 99 * 1024, "every GPU from sm_80 gives a block this much");
  Shared& shared = *static_cast<Shared*>(shared_memory());
  const int warp = threadIdx.x / kLanes, m = static_cast<int>(job.m);
  const int64_t first_slot = static_cast<int64_t>(blockIdx.x) * Shared::kRows + warp * kLanes;
  Candidates<Capacity>* rows = shared.candidates + warp * kLanes;

  const Query query = locate(job, first_slot + lane_id());
  auto& mine = rows[lane_id()];
  const bool spanned = query.live && job.spans;
  const int64_t own = spanned ? job.spans[query.row] : query.row;
  mine.count = 0;
  mine.threshold = query.live ? -INFINITY : INFINITY;
  mine.first = spanned ? static_cast<int>(job.spans[job.s + query.row]) : 0;
  mine.last = spanned ? static_cast<int>(job.spans[2 * job.s + query.row]) : query.live ? m : 0;
  mine.own = job.exclude_self && own < m ? static_cast<int>(own) : -1;
  __syncthreads();

  int low = m, high = 0;
  for (const auto& row : shared.candidates) {
    if (row.first < row.last) low = min(low, row.first), high = max(high, row.last);
  }
  const int splits = gridDim.y, first_tile = low / kTileKeys + blockIdx.y;
  const int tiles = max((high + kTileKeys - 1) / kTileKeys - first_tile + splits - 1, 0) / splits;
  const auto first_col = [&](StridedOrder& order) {
    return (first_tile + order.next() * splits) * kTileKeys;
  };
  StridedOrder fetching(tiles), scoring(tiles);
  const int64_t first_key = query.key_head * job.key_rows;
  for (int stage = 0; stage < kStages - 1; ++stage) {
    if (stage < tiles) shared.fetch(job, stage, first_key + first_col(fetching));
    commit_copies();
  }

  uint32_t features[Steps][2][4], extras[2][4];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int64_t slot = first_slot + 16 * half;
    load_queries(extras[half], job.query_extras + slot * 2 * kExtra, 2 * kExtra);
#pragma unroll
    for (int step = 0; step < Steps; ++step) {
      const uint16_t* from = job.half_queries + slot * Shared::kWidth + 16 * step;
      load_queries(features[step][half], from, Shared::kWidth);
    }
  }
  float thresholds[4];
  const auto read_thresholds = [&] {
#pragma unroll
    for (int r = 0; r < 4; ++r) thresholds[r] = rows[lane_id() / 4 + 8 * r].threshold;
  };
  read_thresholds();

  for (int tile = 0, stage = 0; tile < tiles; ++tile, stage = (stage + 1) % kStages) {
    // After the barrier this tile has arrived, and every warp is done with the one before.
    wait_copies<kStages - 2>();
    __syncthreads();
    if (tile + kStages - 1 < tiles) {
      shared.fetch(job, (stage + kStages - 1) % kStages, first_key + first_col(fetching));
    }
    commit_copies();

    Bounds bounds;
    const uint16_t* keys = shared.keys[stage][0];
    bounds.add<true, Shared::kPitch>(extras, keys + Shared::kWidth);
#pragma unroll
    for (int step = 0; step < Steps; ++step) {
      bounds.add<false, Shared::kPitch>(features[step], keys + 16 * step);
    }
    const int col = first_col(scoring);
    uint32_t taken = 0;
    while (__ballot_sync(kAllLanes, bounds.offer(rows, thresholds, col, taken))) {
      __syncwarp();
      const unsigned full = __ballot_sync(kAllLanes, mine.count >= Capacity);
      serve_rows(job, rows, first_slot, shared.sorted[warp], full, false);
      read_thresholds();
      __syncwarp();
    }
  }
  __syncwarp();
  const unsigned live = __ballot_sync(kAllLanes, query.live);
  serve_rows(job, rows, first_slot, shared.sorted[warp], live, true);
}

constexpr int kMergeWarps = 4;
constexpr int kMergeKeys = 2 * kMaxKept;

// A warp joins the lists that the blocks of a split query wrote.
__global__ void __launch_bounds__(kMergeWarps* kLanes)
    merge_kernel(const __grid_constant__ SelectJob job) {
  const int warp = threadIdx.x / kLanes, k = static_cast<int>(job.k);
  const Query query = locate(job, static_cast<int64_t>(blockIdx.x) * kMergeWarps + warp);
  if (!query.live) return;
  Ranked* sorted = static_cast<Ranked*>(shared_memory()) + warp * kMergeKeys;
  const int total = static_cast<int>(job.splits) * k;
  const Ranked* partial = job.partial + query.slot * total;
  for (int done = 0, kept = 0; done < total; done += kMergeKeys - kept, kept = k) {
    const int count = min(kMergeKeys, kept + total - done);
    for (int at = kept + lane_id(); at < count; at += kLanes)
      sorted[at] = partial[done + at - kept];
    __syncwarp();
    sort_in_place<kMergeKeys>(sorted, count);
  }
  store_results(job, query.flat, sorted);
}

template <int Steps, int Capacity>
void launch_screen(const SelectJob& job) {
  using Shared = Block<Steps, Capacity>;
  if (job.extras != kExtra || job.padded % Shared::kRows || job.key_rows % kTileKeys) {
    throw std::runtime_error("the operands are not laid out for the CUDA screen");
  }
  const dim3 grid(job.slots / Shared::kRows, job.splits);
  launch("screen", screen_kernel<Steps, Capacity>, grid, Shared::kRows, sizeof(Shared), job.stream,
         job);
}

// Picks the kernel for the operands' width, which is a power of two, and for k.
template <int Steps = 1>
void launch_for_width(const SelectJob& job) {
  if constexpr (Steps > 8) {
    throw std::runtime_error("the CUDA screen takes at most 128 features");
  } else {
    if (job.width != 16 * Steps) return launch_for_width<2 * Steps>(job);
    job.k <= kMaxKept / 2 ? launch_screen<Steps, kMaxKept>(job)
                          : launch_screen<Steps, 2 * kMaxKept>(job);
  }
}

}  // namespace

void screen(const SelectJob& job) {
  if (job.k > kMaxKept) throw std::runtime_error("the CUDA screen keeps at most 64 keys");
  launch_for_width(job);
  if (job.splits == 1) return;
  launch("merge", merge_kernel, dim3(job.slots / kMergeWarps), kMergeWarps * kLanes,
         kMergeWarps * kMergeKeys * sizeof(Ranked), job.stream, job);
}

}  // namespace gsl::cuda
