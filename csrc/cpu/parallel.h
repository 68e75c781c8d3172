// Parallel loops over torch's OpenMP threads, and scratch memory.
#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <exception>
#include <memory>
#include <new>

#include "cpu/api.h"

#ifdef _OPENMP
#include <omp.h>
#endif
#ifdef __linux__
#include <sys/mman.h>
#endif

namespace gsl::cpu::GSL_ISA {

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

// For large arrays that are about to be filled: faulting them in 4 KB at a time can cost more
// than the kernel.
inline void prefer_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] int64_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kPage = 2 << 20;
  const uintptr_t begin = (uintptr_t(data) + kPage - 1) & -kPage,
                  end = (uintptr_t(data) + bytes) & -kPage;
  if (data && begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

// Uninitialised memory on a cache-line boundary.
template <class T>
class Buffer {
 public:
  Buffer() = default;
  explicit Buffer(int64_t size) { reserve(size); }

  // Growing loses the contents.
  T* reserve(int64_t size) {
    if (size > size_ || !data_) {
      data_.reset(static_cast<T*>(::operator new(size * sizeof(T), std::align_val_t(64))));
      size_ = size;
      prefer_huge_pages(data(), size * sizeof(T));
    }
    return data();
  }
  T* data() const { return data_.get(); }
  T& operator[](int64_t i) const { return data()[i]; }

 private:
  struct Free {
    void operator()(T* data) const { ::operator delete(data, std::align_val_t(64)); }
  };
  std::unique_ptr<T, Free> data_;
  int64_t size_ = 0;
};

// An atomic maximum.
template <class T>
void raise_to(std::atomic<T>& most, T value) {
  for (T seen = most; seen < value && !most.compare_exchange_weak(seen, value);) {
  }
}

// The threads worth waking for about `cycles` of work.
inline int threads_for(const Runtime& runtime, double cycles) {
  return int(std::clamp<double>(cycles / 25000, 1, runtime.threads));
}

// Calls `body(task, thread)` for each task, handing them out in order; `thread < threads`.
// The first exception, from a task or from `runtime.poll`, stops the rest and is thrown here.
template <class Body>
void parallel_for(const Runtime& runtime, int threads, int64_t tasks, const Body& body) {
  using Clock = std::chrono::steady_clock;
  std::atomic<int64_t> next{0};
  std::atomic<bool> failed{false};
  std::exception_ptr error;
  const auto work = [&](int thread) {
    try {
      auto polled = Clock::now();
      for (int64_t task; !failed && (task = next++) < tasks;) {
        body(task, thread);
        if (thread == 0 && runtime.poll && Clock::now() - polled > std::chrono::milliseconds(100)) {
          runtime.poll();
          polled = Clock::now();
        }
      }
    } catch (...) {
      if (!failed.exchange(true)) error = std::current_exception();
    }
  };
  if (threads <= 1 || tasks <= 1) {
    work(0);  // no OpenMP call at all, so that a forked child with one thread is safe
  } else {
#ifdef _OPENMP
    // Always the whole team: libgomp ends and restarts threads when the team's size changes.
#pragma omp parallel num_threads(runtime.threads)
    if (omp_get_thread_num() < threads) work(omp_get_thread_num());
#else
    work(0);
#endif
  }
  if (error) std::rethrow_exception(error);
}

// Calls `body(begin, end)` over `[0, size)` in pieces, for items of about `cycles` each.
template <class Body>
void parallel_ranges(const Runtime& runtime, int64_t size, double cycles, const Body& body) {
  const int threads = threads_for(runtime, size * cycles);
  const int64_t step =
      std::max<int64_t>(1, std::min<double>(ceil_div(size, threads), 2e5 / cycles));
  parallel_for(runtime, threads, ceil_div(size, step),
               [&](int64_t piece, int) { body(piece * step, std::min(size, (piece + 1) * step)); });
}

// The same, calling `body(item)` for each item.
template <class Body>
void parallel_each(const Runtime& runtime, int64_t size, double cycles, const Body& body) {
  parallel_ranges(runtime, size, cycles, [&](int64_t begin, int64_t end) {
    for (int64_t item = begin; item < end; ++item) body(item);
  });
}

}  // namespace gsl::cpu::GSL_ISA
