// What gsl_kernels/backends/cuda.py asks of the kernels. Every field takes eight bytes, and that
// file lists them in the same order. Arrays are contiguous and on the job's device.
#pragma once

#include <cstdint>
#include <cstring>
#include <stdexcept>
#include <string_view>

#include "common/score.h"

namespace gsl::cuda {

struct Stream {
  int64_t device;
  void* handle;
};

// `Selection` of backends/base.py, for "dot" and "l2" with no mask. backends/triton/job.py
// explains slots, and backends/triton/operands.py the operands.
struct SelectJob {
  Stream stream;
  Dtype dtype;
  Pair pair;
  int64_t s, m, d, k, group, exclude_self;
  int64_t padded, key_rows, width;
  int64_t start, slots, splits;
  double scale, slope;
  const void *query, *key;
  const float *query_bias, *key_bias, *row_scale;
  const int64_t* spans;
  const uint16_t *half_keys, *key_extras, *half_queries, *query_extras;
  uint64_t* partial;  // [slots, splits, k], if splits > 1
  float* values;
  int64_t* indices;
  float* weights;
};

// out[i] = Σ weight[i, j]·source[col[i, j]] over j < k, where col counts within i's head.
struct AggregateJob {
  Stream stream;
  Dtype dtype;
  int64_t rows, k, d, rows_per_head, m;
  const float* weight;
  const int64_t* col;
  const void* source;
  float* out;
};

// These only enqueue work. They throw std::runtime_error if a launch fails.
void select(const SelectJob& job);
void aggregate(const AggregateJob& job);

template <class Job>
Job read_job(std::string_view bytes) {
  Job job;
  if (bytes.size() != sizeof job) {
    throw std::runtime_error("_gsl_kernels_cuda does not match gsl_kernels: reinstall gsl-kernels");
  }
  std::memcpy(&job, bytes.data(), sizeof job);
  return job;
}

}  // namespace gsl::cuda
