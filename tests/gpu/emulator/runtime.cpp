// The emulator's scheduler and warp instructions, written from the PTX manual's layouts.
#include <setjmp.h>
#include <ucontext.h>

#include <deque>
#include <memory>
#include <string>
#include <vector>

#include "common/read_job.h"
#include "cuda/device.h"

namespace {

constexpr int kLanes = 32;
constexpr size_t kStackBytes = 64 << 10;

struct Copy {
  void* to;
  const void* from;
};

struct Barrier {
  int arrived = 0;
  uint64_t passed = 0;
};

// What each lane brings to a warp instruction, and takes from it.
struct Lane {
  const void* pointer;
  uint32_t in[6], out[4];
  float sums[4];
};

struct Warp {
  Barrier barrier;
  Lane lanes[kLanes];
};

struct Fiber {
  std::unique_ptr<char[]> stack{new char[kStackBytes]};
  ucontext_t start;
  jmp_buf resume;  // unlike swapcontext, it makes no system call
  bool started, finished;
  const Barrier* waits_at;
  uint64_t waits_for;
  std::deque<std::vector<Copy>> copies;  // the last group is open
};

struct alignas(16) Chunk {
  unsigned char bytes[16];
};

std::deque<Fiber> fibers;
std::vector<Warp> warps;
std::vector<Chunk> shared;
Barrier block_barrier;
int block_threads;
jmp_buf scheduler;
const std::function<void()>* body;
const char* fault;

Fiber& self() { return fibers[threadIdx.x]; }
Lane* lanes() { return warps[threadIdx.x / kLanes].lanes; }
Lane& own_lane() { return lanes()[threadIdx.x % kLanes]; }

void require(bool holds, const char* what) {
  if (holds) return;
  fault = what;
  _longjmp(scheduler, 1);
}

void require_shared_chunk(const void* pointer) {
  const auto offset = static_cast<const char*>(pointer) - reinterpret_cast<char*>(shared.data());
  require(offset >= 0 && offset < int64_t(16 * shared.size()), "outside shared memory");
  require(offset % 16 == 0, "misaligned shared memory");
}

// The last thread to arrive runs `complete`. It then waits its turn like the others.
template <class Complete>
void meet(Barrier& barrier, int threads, Complete complete) {
  Fiber& fiber = self();
  fiber.waits_at = &barrier;
  fiber.waits_for = barrier.passed + 1;
  if (++barrier.arrived == threads) {
    complete();
    barrier.arrived = 0;
    ++barrier.passed;
  }
  if (!_setjmp(fiber.resume)) _longjmp(scheduler, 1);
}

template <class Complete>
void meet_warp(Complete complete) {
  meet(warps[threadIdx.x / kLanes].barrier, kLanes, complete);
}

void enter() {
  (*body)();
  self().finished = true;
  _longjmp(scheduler, 1);
}

// Runs a thread to its next barrier, if it can run.
__attribute__((noinline)) bool step(int thread) {
  Fiber& fiber = fibers[thread];
  if (fiber.finished || (fiber.started && fiber.waits_at->passed < fiber.waits_for)) return false;
  threadIdx.x = thread;
  if (!_setjmp(scheduler)) {
    if (fiber.started) _longjmp(fiber.resume, 1);
    fiber.started = true;
    setcontext(&fiber.start);
  }
  if (fault) throw std::runtime_error(fault);
  return true;
}

void run_block(bool descending) {
  std::memset(shared.data(), 0xff, 16 * shared.size());
  warps.assign(block_threads / kLanes, {});
  block_barrier = {};
  for (int thread = 0; thread < block_threads; ++thread) {
    Fiber& fiber = fibers[thread];
    fiber.started = fiber.finished = false;
    fiber.copies.assign(1, {});
    getcontext(&fiber.start);
    fiber.start.uc_stack = {fiber.stack.get(), 0, kStackBytes};
    makecontext(&fiber.start, enter, 0);
  }
  const auto run_warp = [&](int first) {
    bool moved = false;
    for (int i = first; i < first + kLanes; ++i)
      moved |= step(descending ? block_threads - 1 - i : i);
    return moved;
  };
  for (bool moved = true; moved;) {
    moved = false;
    for (int first = 0; first < block_threads; first += kLanes) {
      while (run_warp(first)) moved = true;
    }
  }
  for (int thread = 0; thread < block_threads; ++thread) {
    if (!fibers[thread].finished) throw std::runtime_error("a barrier was never passed");
  }
}

float from_bits(bool bfloat16, uint32_t pair, int which) {
  const uint16_t bits = pair >> 16 * which;
  return bfloat16 ? __uint_as_float(uint32_t{bits} << 16) : gsl::cuda::half_to_float(bits);
}

// Tensor cores cut every addend off near the last place of the largest, and then the sum. This
// keeps no guard bit, so it errs more than they do.
float truncating_sum(float sum, const float (&a)[16], const float (&b)[16]) {
  double terms[16], largest = std::abs(sum);
  for (int i = 0; i < 16; ++i) largest = max(largest, std::abs(terms[i] = double(a[i]) * b[i]));
  if (largest == 0) return 0;
  require(largest < INFINITY, "a tensor-core operand is not finite");
  const double unit = bit_cast<double>(bit_cast<uint64_t>(largest) & 0x7ffull << 52) * 0x1p-23;
  const double inverse = 1 / unit;
  int units = static_cast<int>(sum * inverse);
  for (double term : terms) units += static_cast<int>(term * inverse);
  return bit_cast<double>(bit_cast<uint64_t>(units * unit) >> 29 << 29);
}

template <class Job>
const char* call(void (*run)(const Job&), PyObject* fields) {
  static std::string message;
  try {
    run(gsl::read_job<Job>(fields));
    return nullptr;
  } catch (const std::exception& error) {
    return (message = error.what()).c_str();
  }
}

}  // namespace

void __syncthreads() {
  meet(block_barrier, block_threads, [] {});
}

void __syncwarp() {
  meet_warp([] {});
}

unsigned __ballot_sync(unsigned members, bool vote) {
  require(members == ~0u, "only whole warps are emulated");
  own_lane().in[0] = vote;
  meet_warp([] {
    unsigned votes = 0;
    for (int lane = 0; lane < kLanes; ++lane) votes |= lanes()[lane].in[0] << lane;
    for (int lane = 0; lane < kLanes; ++lane) lanes()[lane].out[0] = votes;
  });
  return own_lane().out[0];
}

float __shfl_xor_sync(unsigned members, float value, int step) {
  require(members == ~0u, "only whole warps are emulated");
  own_lane().in[0] = __float_as_uint(value);
  meet_warp([step] {
    for (int lane = 0; lane < kLanes; ++lane) lanes()[lane].out[0] = lanes()[lane ^ step].in[0];
  });
  return __uint_as_float(own_lane().out[0]);
}

namespace gsl::cuda {

void* shared_memory() { return shared.data(); }

float half_to_float(uint16_t bits) {
  const uint32_t sign = uint32_t{bits} >> 15 << 31, rest = (bits & 0x7fffu) << 13;
  if ((bits & 0x7c00) == 0x7c00) return __uint_as_float(sign | rest | 0x7f800000u);
  return __uint_as_float(sign | rest) * 0x1p112f;
}

uint16_t float_to_half(float value) {
  const uint16_t sign = __float_as_uint(value) >> 31 << 15;
  if (!(std::abs(value) < 65520)) return sign | (value != value ? 0x7e00 : 0x7c00);
  const int exponent = max(std::ilogb(value), -14);  // that of subnormals and of zero too
  const int units = static_cast<int>(std::nearbyint(std::ldexp(std::abs(value), 10 - exponent)));
  return sign | (((exponent + 14) << 10) + units);
}

void copy_async(void* to, const void* from) {
  require_shared_chunk(to);
  require(reinterpret_cast<uintptr_t>(from) % 16 == 0, "misaligned global memory");
  std::memset(to, 0xff, 16);
  self().copies.back().push_back({to, from});
}

void commit_copies() { self().copies.emplace_back(); }

void wait_copies(int pending) {
  for (auto& groups = self().copies; int(groups.size()) > pending + 1; groups.pop_front()) {
    for (const Copy& copy : groups.front()) std::memcpy(copy.to, copy.from, 16);
  }
}

void load_matrices(uint32_t (&out)[4], const void* row) {
  require_shared_chunk(row);
  own_lane().pointer = row;
  meet_warp([] {
    for (int lane = 0; lane < kLanes; ++lane) {
      for (int matrix = 0; matrix < 4; ++matrix) {
        const auto* from = static_cast<const char*>(lanes()[8 * matrix + lane / 4].pointer);
        std::memcpy(&lanes()[lane].out[matrix], from + lane % 4 * 4, 4);
      }
    }
  });
  std::copy_n(own_lane().out, 4, out);
}

void multiply(bool bfloat16, float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  Lane& own = own_lane();
  std::copy_n(a, 4, own.in);
  own.in[4] = b0, own.in[5] = b1;
  std::copy_n(c, 4, own.sums);
  meet_warp([bfloat16] {
    float rows[16][16], columns[8][16];
    for (int lane = 0; lane < kLanes; ++lane) {
      const int group = lane >> 2, pair = lane % 4 * 2;
      const uint32_t* in = lanes()[lane].in;
      for (int i = 0; i < 8; ++i) {
        const int row = (i < 2 || (i >= 4 && i < 6)) ? group : group + 8;
        rows[row][pair + (i & 1) + (i >= 4 ? 8 : 0)] = from_bits(bfloat16, in[i / 2], i & 1);
      }
      for (int i = 0; i < 4; ++i) {
        columns[group][pair + (i & 1) + (i >= 2 ? 8 : 0)] =
            from_bits(bfloat16, in[4 + i / 2], i & 1);
      }
    }
    for (int lane = 0; lane < kLanes; ++lane) {
      for (int i = 0; i < 4; ++i) {
        float& sum = lanes()[lane].sums[i];
        sum = truncating_sum(sum, rows[(lane >> 2) + (i < 2 ? 0 : 8)],
                             columns[lane % 4 * 2 + (i & 1)]);
      }
    }
  });
  std::copy_n(own.sums, 4, c);
}

void run_grid(dim3 grid, int threads, int shared_bytes, const std::function<void()>& kernel) {
  if (!grid.x || !grid.y || grid.y > 65535 || threads % kLanes || threads > 1024) {
    throw std::runtime_error("invalid launch");
  }
  if (int(fibers.size()) < threads) fibers.resize(threads);
  shared.resize((shared_bytes + 15) / 16);
  gridDim = grid, block_threads = threads, body = &kernel, fault = nullptr;
  for (blockIdx.y = 0; blockIdx.y < grid.y; ++blockIdx.y) {
    for (blockIdx.x = 0; blockIdx.x < grid.x; ++blockIdx.x)
      run_block((blockIdx.x + blockIdx.y) % 2);
  }
}

}  // namespace gsl::cuda

// Each returns an error's message, or null.
extern "C" const char* gsl_screen(PyObject* fields) { return call(gsl::cuda::screen, fields); }

extern "C" const char* gsl_attend(PyObject* fields) { return call(gsl::cuda::attend, fields); }

extern "C" const char* gsl_gradients(PyObject* fields) {
  return call(gsl::cuda::gradients, fields);
}
