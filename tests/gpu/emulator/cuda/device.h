// A host version of csrc/cuda/device.h and of the built-in names that the kernels use.
//
// A block's threads are fibers, and each runs as far ahead as barriers let it; blocks alternate
// between ascending and descending order. Shared memory starts as NaN, and so does the target of
// an asynchronous copy until it is waited for. A missing barrier then gives a wrong result.
#pragma once

#include <algorithm>
#include <cassert>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <functional>
#include <stdexcept>

#include "cuda/api.h"

#define __device__
#define __global__
#define __grid_constant__
#define __forceinline__ inline
#define __noinline__
#define __launch_bounds__(...)

struct dim3 {
  unsigned x, y;
  dim3(int64_t x = 1, int64_t y = 1) : x(x), y(y) {}
};
inline dim3 threadIdx, blockIdx, gridDim;

using std::max;
using std::min;

void __syncthreads();
void __syncwarp();
unsigned __ballot_sync(unsigned lanes, bool vote);
float __shfl_xor_sync(unsigned lanes, float value, int step);

template <class To, class From>
To bit_cast(From from) {
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}
inline float __uint_as_float(uint32_t bits) { return bit_cast<float>(bits); }
inline uint32_t __float_as_uint(float value) { return bit_cast<uint32_t>(value); }
inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline int __ffs(unsigned bits) { return __builtin_ffs(bits); }
inline int atomicAdd(int* to, int value) { return (*to += value) - value; }

namespace gsl::cuda {

void* shared_memory();
float half_to_float(uint16_t bits);
uint16_t float_to_half(float value);
void copy_async(void* to, const void* from);
void commit_copies();
void wait_copies(int pending);
void load_matrices(uint32_t (&out)[4], const void* row);
void multiply(bool bfloat16, float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1);
void run_grid(dim3 grid, int threads, int shared_bytes, const std::function<void()>& kernel);

template <int Pending>
void wait_copies() {
  wait_copies(Pending);
}

template <bool BFloat16>
void multiply(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  multiply(BFloat16, c, a, b0, b1);
}

template <class Job>
void launch(const char*, void (*kernel)(Job), dim3 grid, int threads, int shared_bytes, Stream,
            const Job& job) {
  run_grid(grid, threads, shared_bytes, [&] { kernel(job); });
}

}  // namespace gsl::cuda
