// When each route of select.h is faster than the exact scan. The numbers are fitted to timings, and
// none of them affects a result.
#pragma once

#include "cpu/parallel.h"
#include "cpu/simd/pairs.h"

namespace gsl::cpu::GSL_ISA {

constexpr int kBand = 2 * kBlock;               // rows in one band of the triangle
constexpr int64_t kProbed = 16;                 // queries on which a screen is tried first
constexpr int64_t kManyQueries = 50 * kProbed;  // beside which a probe costs little

// The most queries in a head for which keys are worth transposing into the lanes.
template <class T>
constexpr int kFewQueries = std::min(kLanes<T> / 2, 3);

// How many of its `keys` keys a scan sieves before it streams the rest. Holding a rank costs more
// than passing over it, so the sieve stops where few keys would enter a list, or at about 1 MB.
inline int64_t keys_to_sieve(int64_t keep, int64_t keys) {
  if (keys < 48) return 0;
  const int64_t room = std::clamp<int64_t>(16 * keep, (1 << 20) / (kTileGroups * kBytes), 1 << 28);
  return std::min(keys, std::min(room, 160 * keep) / kBlock * kBlock);
}

// The cycles that a pair's product takes: for each feature, and once.
struct Product {
  double feature, once;
};

constexpr Product kInt16Product{0.35 / kLanes<float>, 1.3 / kLanes<float>};
constexpr Product kInt8Product{0.185 / kLanes<float>, 2.2 / kLanes<float>};

template <class T>
constexpr Product exact_product(Pair pair) {
  return {(pair == Pair::kDot ? 0.53 : 0.66) / kLanes<T>, 0};
}

// What a screen needed for the probed queries.
struct Trial {
  static constexpr int64_t kUnsettled = std::numeric_limits<int64_t>::max();

  void add(int64_t depth, int64_t exact_scores) {
    depths[size++] = depth;
    scored += exact_scores;
  }

  double share_deeper_than(int64_t depth) const {
    return std::count_if(depths, depths + kProbed, [=](int64_t d) { return d > depth; }) /
           double{kProbed};
  }

  int64_t depths[kProbed];  // the candidates that might have been among each query's best k
  std::atomic<int64_t> size{0}, scored{0};
};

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

  // A test can demand a screen or the triangle whatever it costs, by setting its record to -1.
  bool demands(Route route) const { return job.routes && job.routes[int(route)] < 0; }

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

  // True if most lanes would idle. Keys that come from main memory arrive faster read in order.
  bool transposing_pays() const {
    const double bytes = mean_keys * job.key_heads * job.dim * sizeof(T);
    return job.queries <= kFewQueries<T> && job.dim >= kLanes<T> && bytes < (64 << 20);
  }

  // True if scores are symmetric, and halving the products outweighs the scattered updates. The
  // triangle holds every query's list at once, so they must be short.
  bool triangle_pays(Product product, int64_t keep) const {
    if (!job.is_self() || job.spans || job.mask || job.key_bias) return false;
    if (!job.has_symmetric_groups()) return false;
    if (demands(Route::kTriangle)) return true;
    return keep <= std::max<int64_t>(64, job.dim) &&
           job.keys >= int64_t{kBand} * std::max(6, 4 * all_threads) &&
           triangle_cycles(product, keep) < plain_cycles(product, keep);
  }

  // True if there are enough queries for a trial on kProbed of them to cost little, or enough keys
  // for all threads to share it.
  bool probe_pays() const {
    return job.queries >= kProbed &&
           (job.heads * job.queries >= kManyQueries || mean_keys >= 20000);
  }

  Product exact() const { return exact_product<T>(job.pair); }

  // The cycles that a screen must beat: clearly fewer than the exact scan's, as its probe may
  // refuse it, and for int8 fewer than int16's.
  double rival_of(Route screen) const {
    if (demands(screen)) return kInfinity<double>;
    if (demands(Route::kExact) || demands(Route::kInt16Screen)) return 0;
    const double scan = 0.95 * scan_cycles(exact(), job.k);
    if (screen != Route::kInt8Screen) return scan;
    // int8's margin is so wide that only a probe can tell how many candidates a query needs.
    if (!probe_pays()) return 0;
    return std::min(scan, convert_cycles() + screen_cycles(kInt16Product, int16_keep()));
  }

  // A query's share of the cycles in which a screen converts the rows. They count 1.4 times,
  // as a probe's refusal would waste them.
  double convert_cycles() const {
    const double keys_per_query = double(job.keys) * job.key_heads / (job.queries * job.heads);
    return (job.is_self() ? 1 : 1 + keys_per_query) * (85 + 1.8 * job.dim);
  }

  // Its cycles after that: to scan, and to rescore `keep` candidates.
  double screen_cycles(Product product, int64_t keep) const {
    return scan_cycles(product, keep) + job.k * rescore_cycles() + (keep - job.k) * 0.12 * job.dim;
  }

  // True if a screen is worth starting.
  bool screen_pays(Route screen, Product product, int64_t keep) const {
    return convert_cycles() + screen_cycles(product, keep) < rival_of(screen);
  }

  // The candidates that a screen needs on normal data. More keys lie within its margin as d grows.
  int64_t int16_keep() const { return job.k + 3 + (job.k + 4) * (job.dim + 100) / 2048; }
  int64_t int8_keep() const { return job.k + 4 + (job.k + 4) * std::sqrt(job.dim) / 5; }

  // About the most candidates, from `keep` up, with which a screen takes fewer cycles than `rival`.
  int64_t most_candidates(Product product, int64_t keep, double rival) const {
    const int64_t limit = std::min<double>(mean_keys / 2, job.k + std::max<int64_t>(512, job.dim));
    for (int64_t more = keep; more <= limit && screen_cycles(product, more) < rival;
         more += more / 8 + 1) {
      keep = more;
    }
    return keep;
  }

  // The number of candidates, with a reserve, at which queries like the probed ones cost least. It
  // is 0 if they would cost more than `rival`.
  int64_t best_candidates(Product product, const Trial& trial, double rival) const {
    const double near_ties = (double(trial.scored) / kProbed - job.k) * rescore_cycles();
    double least = rival;
    int64_t best = 0;
    for (const int64_t depth : trial.depths) {
      if (depth == Trial::kUnsettled) continue;
      const int64_t keep = depth + (depth - job.k) / 2 + 3;
      // A probed query that needs the reserve stands for some that overrun it.
      const double unsettled =
          0.75 * trial.share_deeper_than(keep) + 0.25 * trial.share_deeper_than(depth);
      const double total =
          screen_cycles(product, keep) + near_ties + unsettled * plain_cycles(exact(), job.k);
      if (total < least) least = total, best = keep;
    }
    return best;
  }

  const SelectJob& job;
  const int all_threads;
  int threads;       // those worth waking for a scan
  double mean_keys;  // in a query's span

 private:
  // These give a query's cycles, for a list of `keep` keys.
  double product_cycles(Product product) const {
    return mean_keys * (job.dim * product.feature + product.once);
  }
  double plain_cycles(Product product, double keep) const {
    return product_cycles(product) + 35 * keep + 0.35 * mean_keys;
  }
  double triangle_cycles(Product product, double keep) const {
    return product_cycles(product) / 2 + 48 * (keep + 16) * std::log(mean_keys / kBand) +
           0.45 * mean_keys;
  }
  double scan_cycles(Product product, int64_t keep) const {
    return triangle_pays(product, keep) ? triangle_cycles(product, keep)
                                        : plain_cycles(product, keep);
  }
  double rescore_cycles() const { return 20 + 0.45 * job.dim; }
};

}  // namespace gsl::cpu::GSL_ISA
