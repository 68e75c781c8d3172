// The jobs of the CUDA kernels, whose fields gsl_kernels/backends/cuda.py fills by name. Arrays
// are contiguous and on the job's device.
#pragma once

#include "common/score.h"

namespace gsl::cuda {

struct Stream {
  int64_t device, handle;
  GSL_FIELDS(device, handle)
};

// `Selection` of backends/contracts.py, for "dot" and "l2" with no mask. backends/triton/job.py
// explains slots, and backends/triton/operands.py the operands.
struct SelectJob {
  Stream stream;
  Dtype dtype;
  Pair pair;
  int64_t s, m, d, k;            // queries and keys in a head, features, and keys to keep
  int64_t group, exclude_self;   // `group` query heads share a key head
  int64_t padded, key_rows;      // s and m, rounded up
  int64_t width, extras;         // the operands' columns of fp16, and of bf16
  int64_t start, slots, splits;  // this launch's slots, and how many blocks share their keys
  double scale, slope;
  const void *query, *key;
  const float *query_bias, *key_bias, *row_scale;
  const int64_t* spans;
  const uint16_t *half_keys, *key_extras, *half_queries, *query_extras;
  uint64_t* partial;  // [slots, splits, k], if splits > 1
  float *values, *weights;
  int64_t* indices;
  GSL_FIELDS(stream, dtype, pair, s, m, d, k, group, exclude_self, padded, key_rows, width, extras,
             start, slots, splits, scale, slope, query, key, query_bias, key_bias, row_scale, spans,
             half_keys, key_extras, half_queries, query_extras, partial, values, weights, indices)
};

// A selection on small graphs, which has a slot for each query and no operands. With `value` it is
// attention, whose `out` has the features' dtype.
struct AttendJob {
  SelectJob select;
  const int64_t* ptr;  // [graphs + 1], in place of the spans
  int64_t graphs, value_d, value_group;
  const void* value;
  void* out;
  GSL_FIELDS(select, ptr, graphs, value_d, value_group, value, out)
};

// `GradientJob` of backends/contracts.py, for attention whose features all have one dtype.
struct GradientJob {
  Stream stream;
  Dtype dtype;
  Pair pair;
  int64_t heads, group, s, m, d, value_d, k, graphs;
  double scale;
  const void *query, *key, *value, *grad_out;
  const int64_t *ptr, *indices;
  const float* weights;
  void *grad_query, *joint;
  GSL_FIELDS(stream, dtype, pair, heads, group, s, m, d, value_d, k, graphs, scale, query, key,
             value, grad_out, ptr, indices, weights, grad_query, joint)
};

// These only enqueue work. They throw std::runtime_error if a launch fails.
void screen(const SelectJob& job);
void attend(const AttendJob& job);
void gradients(const GradientJob& job);

}  // namespace gsl::cuda
