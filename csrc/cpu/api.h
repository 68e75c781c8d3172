// What the CPU kernels take. gsl_kernels/backends/base.py has the contracts, and backends/cpu.py
// fills each job with one 64-bit word for each field, in order. Arrays are contiguous, of the
// job's dtype (float32 or float64) unless typed, and null when absent.
#pragma once

#include <cstdint>
#include <vector>

#include "common/score.h"

namespace gsl::cpu {

struct SelectJob {
  Dtype dtype;
  Pair pair;
  int64_t heads, key_heads, queries, keys, dim, k;
  const void* query;       // [heads, queries, dim]
  const void* key;         // [key_heads, keys, dim]
  const void* weight;      // [dim]
  const void* query_bias;  // [heads, queries]
  const void* key_bias;    // [key_heads, keys]
  const void* row_scale;   // [heads, queries]
  const int64_t* spans;    // [3, queries]: row, first key, last key
  const void* mask;
  const int64_t* mask_offsets;  // [heads]
  Dtype mask_dtype;
  int64_t mask_row_stride, mask_key_stride;
  double scale, slope;
  int64_t exclude_self;
  void* values;  // these three are [heads, queries, k]
  int64_t* indices;
  void* weights;

  bool float_mask() const { return mask && mask_dtype != Dtype::kBool; }
  int64_t row(int64_t query) const { return spans ? spans[query] : query; }
  int64_t first(int64_t query) const { return spans ? spans[queries + query] : 0; }
  int64_t last(int64_t query) const { return spans ? spans[2 * queries + query] : keys; }
  bool is_self() const { return query == key && heads == key_heads && queries == keys; }
  // Whether keys are met often enough to repay converting them, if each query sees `seen`.
  bool reuses_keys(double seen) const { return seen * queries * heads >= 128.0 * keys * key_heads; }
  int64_t key_head(int64_t head) const { return head / (heads / key_heads); }
};

struct Edges {
  const int64_t* row;  // null: `col` is [rows, count / rows], numbered within each key head
  const int64_t* col;
  int64_t count;
  int64_t rows, cols;  // of the query side and the key side, over all heads
  int64_t key_heads;
};

struct EdgePairsJob {
  Dtype dtype;
  Pair pair;
  Edges edges;
  int64_t dim;
  const void *query, *key, *weight;
  void* out;  // [edges.count]
};

struct EdgeSumJob {
  Dtype dtype;
  Term term;
  Edges edges;
  int64_t dim, transpose;
  const void *weight, *source, *target;
  void* out;
};

struct UnitRowsJob {
  Dtype dtype;
  int64_t rows, dim;
  const void* x;
  void *out, *length;
};

// Rows of a sparse matrix, with distinct and ascending columns in each.
struct Csr {
  const void* values;
  const int64_t *ptr, *col;
};

struct SparseSelectJob : SelectJob {  // of one head, with no dense features
  Csr sparse_query, sparse_key;
  int64_t width;
};

struct SparseProductsJob {
  Dtype dtype;
  Edges edges;  // with `row`
  Csr query, key;
  const void* weight;
  void* out;  // zeros: [edges.count], or like the query's values if there is a weight
};

// The steps of gsl_kernels/tiles/formula.py. kFlags is a matrix of booleans.
// clang-format off
enum class Op : int64_t {
  kNumber, kRow, kRowId, kCol, kColId, kDot, kL2, kL1, kSparseDot, kEdges, kMatrix, kFlags,
  kAdd, kMul, kExp, kAbove, kKept, kWithin,
  kSum, kCopy, kDifference, kSign, kDistance, kSparseCopy, kSample, kCount, kColumns, kValues,
};
// clang-format on

struct Step {
  Op op;
  int64_t args[3];  // earlier steps
  int64_t data[6];  // these and `out` are places in the job's arrays
  int64_t out;
  int64_t width;  // features in a row of the first array
  int64_t tile;   // where the result goes; -1 if it is an output or varies in one direction only
  double number;
};

constexpr int kMaxArrays = 256;

struct SweepJob {
  Dtype dtype;
  int64_t rows, cols;
  const int64_t* reach;  // [2, rows]
  const Step* steps;
  int64_t count, tiles;
  const int64_t* sizes;      // of the input arrays
  void* arrays[kMaxArrays];  // inputs, then zeroed outputs
};

struct Runtime {
  int threads;
  void (*poll)();  // called now and then on the caller's thread; it throws to stop the kernel
};

// The kernels as compiled for one instruction set.
struct Kernels {
  const char* name;
  void (*select)(const SelectJob&, const Runtime&);
  void (*edge_pairs)(const EdgePairsJob&, const Runtime&);
  void (*edge_sum)(const EdgeSumJob&, const Runtime&);
  void (*unit_rows)(const UnitRowsJob&, const Runtime&);
  void (*sparse_products)(const SparseProductsJob&, const Runtime&);
  void (*sweep)(const SweepJob&, const Runtime&);
  void (*select_sparse)(const SparseSelectJob&, const Runtime&);
};

// Those that this CPU can run, the fastest last.
std::vector<const Kernels*> supported_kernels();

}  // namespace gsl::cpu
