// The sizes from which each route of select.h is faster than the exact scan. The numbers are
// fitted to timings, and none of them affects a result.
#pragma once

#include "cpu/parallel.h"
#include "cpu/simd/pairs.h"

namespace gsl::cpu::GSL_ISA {

constexpr int kBand = 2 * kBlock;  // rows in one band of the triangle
constexpr int64_t kProbed = 16;    // queries on which a screen is tried first

template <class T>
struct Tuning {
  Tuning(const SelectJob& job, const Runtime& runtime) : job(job), all_threads(runtime.threads) {
    double pairs = job.spans ? 0 : double(job.queries) * job.keys;
    for (int64_t i = 0; job.spans && i < job.queries; ++i) pairs += job.last(i) - job.first(i);
    mean_keys = pairs / job.queries;
    const double groups = job.heads * ceil_div(job.queries, kLanes<T>);
    threads =
        threads_for(runtime, groups * (mean_keys * (job.dim / 2 + 4) + 150 * job.k + 8 * job.dim));
  }

  // True if each key is scored by this many queries, on average: enough to repay preparing it.
  bool reuses_keys(double times) const {
    return mean_keys * job.queries * job.heads >= times * job.keys * job.key_heads;
  }

  // True if at most about one entry in 12 is not zero, in a sample of the keys.
  bool nonzeros_pay() const {
    if (job.dim < 64 || !reuses_keys(128)) return false;
    const int64_t rows = job.key_heads * job.keys, sample = std::min<int64_t>(rows, 32);
    int64_t nonzeros = 0;
    for (int64_t i = 0; i < sample; ++i) {
      const T* row = static_cast<const T*>(job.key) + i * rows / sample * job.dim;
      nonzeros += std::count_if(row, row + job.dim, [](T x) { return x != 0; });
    }
    return 12 * (nonzeros + 2 * sample) <= sample * job.dim;
  }

  // True if a query sees enough keys for cheaper products to repay rescoring `keep` of them.
  bool screen_pays(int64_t keep) const { return mean_keys >= 24 * keep + 16000 / job.dim; }

  // True if there are enough queries for a trial on kProbed of them to cost little.
  bool probe_pays() const {
    return job.heads * job.queries >= 60 * kProbed && job.queries >= kProbed;
  }

  // The candidates that the int16 screen keeps. More keys lie within its margin as d grows.
  int64_t int16_keep() const {
    return job.k + std::max<int64_t>(3, job.k / 4) + (job.k + 4) * job.dim / 2048;
  }

  // The most candidates whose rescoring the int8 products repay, or 0 if a typical query needs
  // more. The triangle has half the products to save, and holds every query's list at once.
  int64_t int8_keep() const {
    const int64_t k = job.k, dim = job.dim;
    const bool halved = triangle_pays();
    const double repaid = mean_keys * (dim - 16) / (11000 + 12 * dim) / (halved ? 4 : 1);
    const int64_t most = std::min<double>(k + repaid, std::max<int64_t>(halved ? 64 : 512, dim));
    return probe_pays() && dim <= 2048 && most >= k + (k + 4) * std::sqrt(dim) / 4 ? most : 0;
  }

  // True if scores are symmetric, and halving the products outweighs the scattered updates.
  bool triangle_pays() const {
    return job.is_self() && !job.spans && !job.mask && !job.key_bias && job.k <= 48 &&
           job.keys >= int64_t{kBand} * std::max(6, 4 * all_threads) &&
           job.keys * job.dim >= 4096 * job.k;
  }

  const SelectJob& job;
  const int all_threads;
  int threads;       // those worth waking for a scan
  double mean_keys;  // in a query's span
};

}  // namespace gsl::cpu::GSL_ISA
