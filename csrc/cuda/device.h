// Everything that needs a GPU, apart from CUDA's own built-in names.
// tests/gpu/emulator has a host version of this file, on which the same kernels run.
#pragma once

#include <cuda_runtime.h>

#include <cassert>
#include <cstdint>
#include <stdexcept>
#include <string>

#include "cuda/api.h"

namespace gsl::cuda {

__device__ __forceinline__ void* shared_memory() {
  extern __shared__ __align__(16) unsigned char bytes[];
  return bytes;
}

__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

__device__ __forceinline__ float half_to_float(uint16_t bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

__device__ __forceinline__ uint16_t float_to_half(float value) {
  uint16_t bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}

// Starts copying 16 aligned bytes from global to shared memory.
__device__ __forceinline__ void copy_async(void* to, const void* from) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(to)), "l"(from)
               : "memory");
}

// Closes this thread's group of copies.
__device__ __forceinline__ void commit_copies() {
  asm volatile("cp.async.commit_group;" ::: "memory");
}

// Waits for all of this thread's groups but the last `Pending`.
template <int Pending>
__device__ __forceinline__ void wait_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}

// Lanes 8i to 8i + 7 point to the rows of matrix i, which is 8 by 8 halves. Lane 4g + t gets
// columns 2t and 2t + 1 of its row g in `out[i]`.
__device__ __forceinline__ void load_matrices(uint32_t (&out)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
               : "r"(shared_address(row))
               : "memory");
}

// C (16 by 8) += A (16 by 16)·B (16 by 8), in fp16 or bf16. Lane 4g + t holds
//   a[i]: row g + 8(i % 2), columns 2t + 8(i / 2) and the next;
//   b0, b1: column g, rows 2t and 2t + 8, each with the next;
//   c[i]: row g + 8(i / 2), column 2t + i % 2.
template <bool BFloat16>
__device__ __forceinline__ void multiply(float (&c)[4], const uint32_t (&a)[4], uint32_t b0,
                                         uint32_t b1) {
#define GSL_MMA(TYPE)                                                                 \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." TYPE "." TYPE                 \
               ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
               : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                       \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (BFloat16) {
    GSL_MMA("bf16");
  } else {
    GSL_MMA("f16");
  }
#undef GSL_MMA
}

inline void check(cudaError_t status, const char* name) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // or the next launch would report this error again
  throw std::runtime_error(std::string("CUDA kernel ") + name + ": " + cudaGetErrorString(status));
}

// The caller restores the current device.
template <class Job>
void launch(const char* name, void (*kernel)(Job), dim3 grid, int threads, int shared_bytes,
            Stream stream, const Job& job) {
  check(cudaSetDevice(static_cast<int>(stream.device)), name);
  if (shared_bytes > 48 * 1024) {  // more than a kernel gets without asking
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes),
          name);
  }
  kernel<<<grid, threads, shared_bytes, reinterpret_cast<cudaStream_t>(stream.handle)>>>(job);
  check(cudaGetLastError(), name);
}

}  // namespace gsl::cuda
