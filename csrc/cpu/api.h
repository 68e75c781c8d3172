// The jobs of the CPU kernels. gsl_kernels/backends/contracts.py says what each computes, and
// backends/cpu.py fills their fields by name. Arrays are contiguous, of the job's dtype (float32 or
// float64) unless typed, and null when absent.
#pragma once

#include <algorithm>
#include <vector>

#include "common/score.h"
#include "cpu/topk/routes.h"

namespace gsl::cpu {

// Rows of sparse features, with distinct and ascending columns in each.
struct Csr {
  const void* values;
  const int64_t *ptr, *col;
  int64_t width;
  GSL_FIELDS(values, ptr, col, width)
};

// An attention mask, read in place. Offsets and strides count elements.
struct Mask {
  const void* data;
  Dtype dtype;
  const int64_t* offsets;  // [heads]
  int64_t row_stride, key_stride;
  GSL_FIELDS(data, dtype, offsets, row_stride, key_stride)

  explicit operator bool() const { return data; }
};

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
  const int64_t* spans;    // [3, queries]: row, first key, one past the last key
  const int32_t* groups;   // [queries + keys]: ids; a query sees no key of its own
  Mask mask;
  Csr sparse_query, sparse_key;  // for one head, in place of `query` and `key`
  double scale, slope;
  int64_t exclude_self;
  void *values, *weights;  // these and the indices are [heads, queries, k]
  int64_t* indices;
  const void* value;  // [key_heads, keys, value_dim], to be summed in place of those three results
  int64_t value_dim;
  void* out;        // [heads, queries, value_dim]
  int64_t* routes;  // for tests and profiling: set to 1 at each Route taken; -1 demands one
  GSL_FIELDS(dtype, pair, heads, key_heads, queries, keys, dim, k, query, key, weight, query_bias,
             key_bias, row_scale, spans, groups, mask, sparse_query, sparse_key, scale, slope,
             exclude_self, values, weights, indices, value, value_dim, out, routes)

  void record(Route route) const {
    if (routes) routes[int(route)] = 1;
  }
  bool float_mask() const { return mask && mask.dtype != Dtype::kBool; }
  int64_t row(int64_t query) const { return spans ? spans[query] : query; }
  int64_t first(int64_t query) const { return spans ? spans[queries + query] : 0; }
  int64_t last(int64_t query) const { return spans ? spans[2 * queries + query] : keys; }
  bool is_self() const { return query == key && heads == key_heads && queries == keys; }
  bool has_symmetric_groups() const {
    return !groups ||
           std::equal(groups, groups + queries, groups + queries, groups + queries + keys);
  }
  int64_t key_head(int64_t head) const { return head / (heads / key_heads); }
};

// A list of keys, and perhaps their scores, for each query. The lists lie in any order.
struct Lists {
  int64_t* starts;  // [queries]
  int32_t* keys;
  void* scores;
  GSL_FIELDS(starts, keys, scores)
};

// Counts and lists the keys whose l2 score is above their query's level, or is NaN, in ascending
// order. With a `limit`, points are finite and only the nearest count: best first, with no scores.
struct WithinJob {
  Dtype dtype;
  int64_t queries, keys, dim;
  const void* query;     // [queries, dim]
  const void* key;       // [keys, dim]
  const void* level;     // [queries]
  const int64_t* spans;  // as in SelectJob; the keys of two queries are the same or disjoint
  int64_t exclude_self, limit;
  double most_work;  // in keys scored for a query: if a probe finds more, nothing is written
  int64_t room;      // in `lists`, which are complete only if the counts add up to no more
  int64_t* counts;   // [queries]
  Lists lists;
  GSL_FIELDS(dtype, queries, keys, dim, query, key, level, spans, exclude_self, limit, most_work,
             room, counts, lists)
};

// Copies lists to edges, in the order of the queries.
struct GatherListsJob {
  Dtype dtype;
  int64_t queries, first_row;
  Lists lists;
  const int64_t* ptr;  // [queries + 1]: where each query's edges go
  int64_t *row, *col;
  void* values;
  GSL_FIELDS(dtype, queries, first_row, lists, ptr, row, col, values)
};

struct FarthestJob {
  Dtype dtype;
  int64_t clouds, dim;
  const void* points;
  const int64_t *ptr, *out_ptr, *start;
  int64_t* out;
  GSL_FIELDS(dtype, clouds, dim, points, ptr, out_ptr, start, out)
};

// The three jobs of a search by cells. gsl_kernels/backends/cells/ explains and plans it.
struct SketchJob {
  Dtype dtype;
  int64_t rows, dim, directions, width;  // the width is even
  const void *x, *centre;                // a row becomes `scale`·x - centre, then `extra`
  const float *scale, *extra;            // [rows]
  const float* basis;                    // [directions, dim], orthonormal; null keeps all features
  double radius;                         // longer rows are shortened to this
  int16_t* out;                          // [rows, width]
  float* length;                         // [rows], before that
  GSL_FIELDS(dtype, rows, dim, directions, width, x, centre, scale, extra, basis, radius, out,
             length)
};

struct RegroupJob {
  int64_t width, groups, cells, choices;
  const int16_t *sketch, *centres;  // [rows, width] and [cells, width]
  const int64_t *order, *ptr;       // group g has the rows `order[ptr[g], ptr[g + 1])`
  const int64_t* candidates;        // [groups, choices]: the cells among which they choose
  int64_t *new_order, *new_ptr;
  int16_t* means;  // like the centres
  GSL_FIELDS(width, groups, cells, choices, sketch, centres, order, ptr, candidates, new_order,
             new_ptr, means)
};

// Rows in the order of their cells. Those from `ptr[cells]` are strays, which have no cell.
struct Placed {
  const int16_t* sketch;  // in that order
  const int64_t *order, *ptr;
  GSL_FIELDS(sketch, order, ptr)
};

struct NeighboursJob {
  SelectJob select;   // one head, "dot" or "l2", with no mask or key bias, and every key in span
  int64_t exact;      // or else only the near cells are visited
  int64_t symmetric;  // the queries are the keys, and each pair is offered to both its rows
  int64_t listed, depth;
  const int64_t* start;     // [queries, listed]: keys to try; those out of range are skipped
  const int64_t* partners;  // the same shape: queries, of whose first `depth` the keys are tried
  int64_t cells, width;     // 0 cells for a search from `start` alone
  Placed queries, keys;
  const int16_t* centres;
  const float* spacing;   // [cells]: the unit of `reach` and `horizon` for each home
  double reach, horizon;  // the farthest border and the farthest centre of a near cell
  double radius, offset;  // rows lie at most √(offset - factor·score) apart before sketching
  const float* factor;    // [queries], in their order; null for 1
  bool* unsettled;        // [queries]: set where the result is not to be used
  GSL_FIELDS(select, exact, symmetric, listed, depth, start, partners, cells, width, queries, keys,
             centres, spacing, reach, horizon, radius, offset, factor, unsettled)
};

struct Edges {
  const int64_t* row;  // null: `col` is [rows, count / rows], numbered within each key head
  const int64_t* col;
  int64_t count;
  int64_t rows, cols;  // of the query side and the key side, over all heads
  int64_t key_heads;
  GSL_FIELDS(row, col, count, rows, cols, key_heads)
};

struct EdgePairsJob {
  Dtype dtype;
  Pair pair;
  Edges edges;
  int64_t dim;
  const void *query, *key, *weight;
  void* out;  // [edges.count]
  GSL_FIELDS(dtype, pair, edges, dim, query, key, weight, out)
};

struct EdgeSumJob {
  Dtype dtype;
  Term term;
  Edges edges;
  int64_t dim, transpose;
  const void *weight, *source, *target;
  void* out;
  GSL_FIELDS(dtype, term, edges, dim, transpose, weight, source, target, out)
};

struct UnitRowsJob {
  Dtype dtype;
  int64_t rows, dim;
  const void* x;
  void *out, *length;
  GSL_FIELDS(dtype, rows, dim, x, out, length)
};

struct SparseProductsJob {
  Dtype dtype;
  Edges edges;  // with `row`
  Csr query, key;
  const void* weight;
  void* out;  // zeros: [edges.count], or like the query's values if there is a weight
  GSL_FIELDS(dtype, edges, query, key, weight, out)
};

// The opcodes of gsl_kernels/backends/opcodes.py. Each kind is a range, which the predicates below
// rely on.
GSL_ENUM(Op, kNumber, kRow, kRowId, kCol, kColId, kDot, kL2, kL1, kSparseDot, kEdges, kMatrix, kAdd,
         kMul, kExp, kAbove, kKept, kWithin, kSum, kCopy, kDifference, kSign, kDistance,
         kSparseCopy, kSample, kCount, kColumns, kValues)

constexpr bool is_dense_pair(Op op) { return op >= Op::kDot && op <= Op::kL1; }
constexpr bool is_entrywise(Op op) { return op >= Op::kAdd && op <= Op::kWithin; }
constexpr bool is_mask(Op op) { return op >= Op::kAbove && op <= Op::kWithin; }
constexpr bool is_product(Op op) { return op >= Op::kCopy && op <= Op::kDistance; }
constexpr bool is_output(Op op) { return op >= Op::kSum; }

struct Step {
  Op op;
  int64_t args[3];       // earlier steps
  int64_t data[7], out;  // places in the job's arrays
  int64_t width;         // features in a row of the first array
  int64_t boolean;       // whether that array holds booleans
  int64_t tile;  // where the result goes; -1 if it is an output or varies in one direction only
  double number;
  GSL_FIELDS(op, args, data, out, width, boolean, tile, number)
};

constexpr int kMaxArrays = 256;

struct SweepJob {
  Dtype dtype;
  int64_t rows, cols;
  const int64_t* reach;  // [2, rows]: the columns outside which a row adds nothing
  const Step* steps;
  int64_t count, tiles;       // of steps, and of the tiles that they need at once
  void* arrays[kMaxArrays];   // inputs, then zeroed outputs
  int64_t sizes[kMaxArrays];  // elements in each input
  GSL_FIELDS(dtype, rows, cols, reach, steps, count, tiles, arrays, sizes)
};

struct Runtime {
  int threads;
  void (*poll)();  // called now and then on the caller's thread; it throws to stop the kernel
};

// The kernels as compiled for one instruction set.
struct Kernels {
  const char* name;
  void (*select)(const SelectJob&, const Runtime&);
  void (*within)(const WithinJob&, const Runtime&);
  void (*gather_lists)(const GatherListsJob&, const Runtime&);
  void (*farthest_points)(const FarthestJob&, const Runtime&);
  void (*edge_pairs)(const EdgePairsJob&, const Runtime&);
  void (*edge_sum)(const EdgeSumJob&, const Runtime&);
  void (*unit_rows)(const UnitRowsJob&, const Runtime&);
  void (*sparse_products)(const SparseProductsJob&, const Runtime&);
  void (*sweep)(const SweepJob&, const Runtime&);
  void (*sketch)(const SketchJob&, const Runtime&);
  void (*regroup)(const RegroupJob&, const Runtime&);
  void (*neighbours)(const NeighboursJob&, const Runtime&);
};

// The instruction sets that this CPU can run, the fastest last.
std::vector<const Kernels*> supported_kernels();

}  // namespace gsl::cpu
