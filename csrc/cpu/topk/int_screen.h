// The int16 and int8 screens: float32's exact top k, found with faster integer products.
//
// A screen ranks keys by an upper bound on the exact score, and keeps a few more than k. Those
// candidates are scored exactly. If the exact k-th beats the bound of the last candidate, it beats
// every key left out; otherwise the row is unsettled, and is recomputed in float32.
//
// With x' = x - μ, for any centre μ:
//
//   q·k       =  q'·k'  + μ·k'   + q·μ
//   -‖q - k‖² = 2q'·k'  - ‖k'‖²  - ‖q'‖²
//
// that is, a product, a key bias and a query offset. Each x' is `step`·(integers + a residual),
// and no residual is longer than R. The integers' product is then within m(q) + m(k) of the true
// one, where m(x) = R·(‖x'‖ / step + R / 2), and that margin is added. Float32 rounding (of x', the
// bias, the offset, the bound and the exact score itself) is covered by a little more R, and by
// `rounding_` times the products' sizes, added to the bias and the offset.
#pragma once

#include "cpu/topk/parts/integers.h"
#include "cpu/topk/parts/scheduler.h"

namespace gsl::cpu::GSL_ISA {

template <class T>
const T* key_row(const SelectJob& job, const Group<T>& group, Int<T> index) {
  const int64_t row = job.key_head(group.head) * job.keys + std::max<Int<T>>(index, 0);
  return static_cast<const T*>(job.key) + row * job.dim;
}

// Each lane's query against its own key, summed in the order of the exact tile.
template <class T>
Vec<T> exact_scores(const SelectJob& job, const Group<T>& group, const Vec<T>* panel,
                    IntVec<T> index) {
  const T* rows[kLanes<T>];
  for (int lane = 0; lane < kLanes<T>; ++lane) rows[lane] = key_row(job, group, index[lane]);
  const auto sum_with = [&](auto add) {
    Vec<T> sum{};
    for_columns(rows, job.dim, [&](int64_t t, Vec<T> key) { sum = add(sum, panel[t], key, t); });
    return sum;
  };
  return job.pair == Pair::kL2 ? sum_with(AddFeature<T, Pair::kL2>{})
                               : sum_with(AddFeature<T, Pair::kDot>{});
}

template <class Format>
class IntScreen final : public Scorer<float> {
  static constexpr int W = kLanes<float>;

 public:
  IntScreen(const SelectJob& job, const Runtime& runtime, int64_t keep)
      : Scorer(job, Format::panel_size(ceil_div(job.dim, Format::kPerWord)) + 2, keep),
        words_(ceil_div(job.dim, Format::kPerWord)),
        rounding_((job.dim + 16) * 0x1.1p-23f),
        centres_(job.key_heads * job.dim),
        norms_(job.key_heads) {
    find_centres();
    quantise(static_cast<const float*>(job.key), job.key_heads, job.keys, runtime, keys_);
    if (!job.is_self()) {
      quantise(static_cast<const float*>(job.query), job.heads, job.queries, runtime, own_queries_);
    }
    queries_ = job.is_self() ? &keys_ : &own_queries_;
    const float r = residual_ + 0.002f * std::sqrt(float(job.dim));
    keys_.find_margins(job.key_heads * job.keys, r);
    if (!job.is_self()) own_queries_.find_margins(job.heads * job.queries, r);
    for (int64_t head = 0; head < job.key_heads; ++head) {
      const float *centre = &centres_[head * job.dim], *length = &keys_.length[head * job.keys];
      double squares = 0;
      for (int64_t t = 0; t < job.dim; ++t) squares += double(centre[t]) * centre[t];
      norms_[head] = {float(squares), *std::max_element(length, length + job.keys)};
    }
  }

  // The most candidates that a settled row has needed so far.
  int64_t deepest() const { return deepest_; }

  // A panel ends with the queries' margins and steps.
  void pack(const Group<float>& group, Vec<float>* panel) const override {
    auto* words = reinterpret_cast<Vec<int32_t>*>(panel);
    group.pack(job, queries_->words.data(), words_, words);
    Format::finish_panel(words, words_);
    const Vec<float> step = group.gather(job, queries_->step.data(), 0);
    const Vec<float> margin = group.gather(job, queries_->margin.data(), 0) / step;
    words[panel_size - 2] = __builtin_convertvector(margin, Vec<int32_t>) + 2;
    panel[panel_size - 1] = step * (job.pair == Pair::kL2 ? 2.f : 1.f);
  }

  void score(const Vec<float>* panels, int groups, int64_t key, int keys,
             Vec<float>* out) const override {
    multiply(panels, groups, key, keys, key_bias(key), out);
  }

  void score_symmetric(const Vec<float>* panels, int groups, int64_t key, int keys,
                       Vec<float>* out) const override {
    multiply(panels, groups, key, keys, kNoBias, out);
  }

  const float* key_bias(int64_t key) const override { return &keys_.bias[key]; }

  uint32_t settle(const Group<float>& group, Best<float>& best, Slot<float>* slots,
                  Buffer<Vec<float>>& scratch) const override {
    Vec<float>* panel = scratch.reserve(job.dim);
    group.pack(job, static_cast<const float*>(job.query), job.dim, panel);
    const Vec<float> offset = query_offset(group);
    for (int64_t r = 0; r < keep; ++r) slots[r] = best[r];

    // The lanes in which a slot, or any below it, might reach the exact score `kth`.
    const auto open = [&](const Slot<float>& slot, Vec<float> kth) {
      return (slot.index >= 0) & ~(slot.score + offset < kth);
    };
    const Slot<float> last = slots[keep - 1];
    Vec<float> worst = splat(kInfinity<float>);  // of the first k: at most the exact k-th
    for (int64_t r = 0; r < job.k; ++r) {
      slots[r].score = exact_scores(job, group, panel, slots[r].index);
      worst = smaller(worst, slots[r].score);
    }
    // Only the candidates whose bound reaches `worst` can be among the best k.
    Vec<int32_t> depth = splat<int32_t>(job.k);
    for (int64_t r = job.k; r < keep && lane_bits(open(slots[r], worst)); ++r) {
      depth -= open(slots[r], worst);
    }
    const Vec<float> floor = worst - slack(group);
    Vec<int32_t> left = splat<int32_t>(job.k);
    for (int lane = 0; lane < group.size; ++lane) {
      left[lane] = job.pair == Pair::kL2
                       ? drop_below<Pair::kL2>(group, lane, slots, depth[lane], floor[lane])
                       : drop_below<Pair::kDot>(group, lane, slots, depth[lane], floor[lane]);
    }
    const int32_t scored = max_lanes(left);
    for (int32_t r = job.k; r < scored; ++r) {
      slots[r].index = left > r ? slots[r].index : splat(-1);
      slots[r].score = exact_scores(job, group, panel, slots[r].index);
    }
    best.restart();
    best.merge(scored, [&](int64_t r) { return slots[r]; });
    const Vec<int32_t> failed = open(last, best[job.k - 1].score);
    raise_to(deepest_, int64_t{max_lanes(depth & ~failed)});
    return lane_bits(failed) & group.live();
  }

 private:
  struct Quantised {
    Buffer<int32_t> words;  // [rows, words_]
    Buffer<float> step;     // x' ≈ step·integers
    Buffer<float> length;   // ‖x'‖
    Buffer<float> margin;   // step·m(x)
    Buffer<float> bias;     // μ·x', or -‖x'‖² for l2

    void find_margins(int64_t rows, float r) {
      for (int64_t i = 0; i < rows; ++i) margin[i] = r * (length[i] + r / 2 * step[i]);
    }
  };

  struct Norms {
    float centre_squared, longest_key;
  };

  void multiply(const Vec<float>* panels, int groups, int64_t key, int keys, const float* bias,
                Vec<float>* out) const {
    const auto* words = reinterpret_cast<const Vec<int32_t>*>(panels);
    auto* sums = reinterpret_cast<Vec<int32_t>*>(out);
    Vec<int32_t> margins[kTileGroups];
    Vec<float> steps[kTileGroups];
    for (int g = 0; g < groups; ++g) {
      margins[g] = words[(g + 1) * panel_size - 2];
      steps[g] = panels[(g + 1) * panel_size - 1];
    }
    const auto finish = [query_step = &steps[0], step = &keys_.step[key],
                         margin = &keys_.margin[key], bias](Vec<int32_t> sum, int g, int64_t j) {
      const Vec<float> product =
          Math::fma(__builtin_convertvector(sum, Vec<float>), splat(step[j]), splat(margin[j]));
      return Vec<int32_t>(Math::fma(product, query_step[g], splat(bias[j])));
    };
    Format::multiply({words, panel_size, groups, &keys_.words[key * words_], keys, words_, sums},
                     margins, finish);
  }

  // The mean of a sample of each head's keys.
  void find_centres() {
    const int64_t sample = std::min<int64_t>(job.keys, 256);
    std::fill_n(centres_.data(), job.key_heads * job.dim, 0.0f);
    for (int64_t head = 0; head < job.key_heads; ++head) {
      for (int64_t i = 0; i < sample; ++i) {
        const int64_t row = head * job.keys + i * job.keys / sample;
        const float* key = static_cast<const float*>(job.key) + row * job.dim;
        for (int64_t t = 0; t < job.dim; ++t) centres_[head * job.dim + t] += key[t] / sample;
      }
    }
  }

  void quantise(const float* x, int64_t heads, int64_t rows, const Runtime& runtime,
                Quantised& to) {
    const int64_t dim = job.dim, total = heads * rows, per_centre = total / job.key_heads;
    to.words.reserve(total * words_);
    for (Buffer<float>* each : {&to.step, &to.length, &to.margin, &to.bias}) {
      std::fill_n(each->reserve(total + kBlock) + total, kBlock, 0.0f);  // for the last tile
    }
    parallel_ranges(runtime, total, 40 + dim / 2.0, [&](int64_t begin, int64_t end) {
      float residual = 0;
      for (int64_t i = begin; i < end; ++i) {
        const float *row = x + i * dim, *centre = &centres_[i / per_centre * dim];
        Vec<float> squares{}, products{};
        along_row<float>(dim, [&](int64_t, auto get, auto) {
          const Vec<float> centred = get(row) - get(centre);
          squares = Math::fma(centred, centred, squares);
          products = Math::fma(centred, get(centre), products);
        });
        const float squared = sum_lanes(squares), length = std::max(std::sqrt(squared), kShortest);
        if (!(length <= kLongest)) usable = false;  // not finite, or too long for the bounds
        to.length[i] = length;
        to.bias[i] = job.pair == Pair::kL2 ? -squared * (1 - 2 * rounding_) : sum_lanes(products);
        const Rounding rounding =
            Format::quantise({row, centre, dim, words_}, length, &to.words[i * words_]);
        to.step[i] = rounding.step;
        residual = std::max(residual, rounding.residual);
      }
      raise_to(residual_, residual);
    });
  }

  // Bounds how far two orders of summing a lane's inner product can differ, underflow included.
  // For l2 only the underflow is here: its rounding is relative to the score.
  Vec<float> slack(const Group<float>& group) const {
    if (job.pair == Pair::kL2) return splat(1e-28f);
    const Norms norms = norms_[job.key_head(group.head)];
    const float centre = std::max(std::sqrt(norms.centre_squared), kShortest);
    const Vec<float> longest_query = group.gather(job, queries_->length.data(), 0) + centre;
    return longest_query * (norms.longest_key + centre) * rounding_ + 1e-28f;
  }

  // The term that, added to a lane's ranks, makes them upper bounds on its exact scores.
  Vec<float> query_offset(const Group<float>& group) const {
    const float centre =
        job.pair == Pair::kL2 ? 0 : norms_[job.key_head(group.head)].centre_squared;
    return group.gather(job, queries_->bias.data(), 0) + centre + slack(group);
  }

  // Drops those of a lane's slots `[k, depth)` that score below `floor`, and returns the new depth.
  // It sums along each row in vectors, which rounds differently from the exact order but is
  // several times cheaper.
  template <Pair P>
  int32_t drop_below(const Group<float>& group, int lane, Slot<float>* slots, int32_t depth,
                     float floor) const {
    constexpr int N = 4;
    const float* query = static_cast<const float*>(job.query) + group.flat(job, lane) * job.dim;
    int32_t left = job.k;
    for (int32_t first = job.k; first < depth; first += N) {
      const float* key[N];
      Vec<float> sum[N] = {};
      GSL_UNROLL
      for (int i = 0; i < N; ++i) {
        key[i] = key_row(job, group, slots[std::min(first + i, depth - 1)].index[lane]);
      }
      along_row<float>(job.dim, [&](int64_t, auto get, auto) __attribute__((always_inline)) {
        GSL_UNROLL
        for (int i = 0; i < N; ++i) {
          sum[i] = add_feature<P, Math>(sum[i], get(query), get(key[i]), sum[i]);
        }
      });
      GSL_UNROLL
      for (int i = 0; i < N; ++i) {
        if (first + i == depth) break;
        slots[left].index[lane] = slots[first + i].index[lane];
        left += !(sum_lanes(sum[i]) * (P == Pair::kL2 ? 1 - rounding_ : 1) < floor);
      }
    }
    return left;
  }

  const int64_t words_;
  const float rounding_;
  Buffer<float> centres_;
  Buffer<Norms> norms_;
  Quantised keys_, own_queries_;
  const Quantised* queries_;
  std::atomic<float> residual_{0};
  mutable std::atomic<int64_t> deepest_{0};
};

// Returns false if the screen would not pay, as when a probe leaves many rows unsettled.
inline bool screen_in_int16(Scheduler<float>& scheduler) {
  const Tuning<float>& tuning = scheduler.tuning;
  if (!tuning.screen_pays(tuning.int16_keep())) return false;
  const IntScreen<Int16> screen(scheduler.job, scheduler.runtime, tuning.int16_keep());
  if (!screen.usable) return false;
  if (tuning.probe_pays() && scheduler.probe(screen) > kProbed / 4) return false;
  scheduler.job.record(Route::kInt16Screen);
  scheduler.scan_all(screen);
  return true;
}

// int8's margin is wide, so the probe also measures how many candidates a row needs.
inline bool screen_in_int8([[maybe_unused]] Scheduler<float>& scheduler) {
#ifdef GSL_INT8
  const int64_t most = scheduler.tuning.int8_keep(), k = scheduler.job.k;
  if (!most) return false;
  IntScreen<Int8> screen(scheduler.job, scheduler.runtime, most);
  if (!screen.usable || scheduler.probe(screen) > 0) return false;
  screen.keep = std::min(most, screen.deepest() + (screen.deepest() - k) / 5 + 3);
  scheduler.job.record(Route::kInt8Screen);
  scheduler.scan_all(screen);
  return true;
#else
  return false;
#endif
}

}  // namespace gsl::cpu::GSL_ISA
