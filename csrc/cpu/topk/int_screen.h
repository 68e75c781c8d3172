// The int16 and int8 screens: float32's exact top k, found with faster integer products.
//
// A screen ranks keys by an upper bound on the exact score, and keeps more than k. Those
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

// The keys of a group's head.
template <class T>
const T* keys_of(const SelectJob& job, const Group<T>& group) {
  return static_cast<const T*>(job.key) + job.key_head(group.head) * job.keys * job.dim;
}

// Each lane's query against its own key, summed in the order of the exact tile.
template <class T>
Vec<T> exact_scores(const SelectJob& job, const Group<T>& group, const Vec<T>* panel,
                    IntVec<T> index) {
  const T *keys = keys_of(job, group), *rows[kLanes<T>];
  for (int i = 0; i < kLanes<T>; ++i) rows[i] = keys + std::max<int64_t>(index[i], 0) * job.dim;
  const auto sum_with = [&](auto add) {
    Vec<T> sum{};
    for_columns(rows, job.dim, [&](int64_t t, Vec<T> key) { sum = add(sum, panel[t], key, t); });
    return sum;
  };
  return job.pair == Pair::kL2 ? sum_with(AddFeature<T, Pair::kL2>{})
                               : sum_with(AddFeature<T, Pair::kDot>{});
}

// Gives `count` slots their exact scores. Two at a time hide each other's latency, unless the rows
// are a multiple of 4 KB apart and would push each other out of the cache.
template <class T>
void rescore(const SelectJob& job, const Group<T>& group, const Vec<T>* panel, Slot<T>* slots,
             int64_t count) {
  constexpr int W = kLanes<T>;
  const int64_t dim = job.dim, paired = dim >= W && dim * sizeof(T) % 4096 ? count / 2 * 2 : 0;
  const auto sum_with = [&, keys = keys_of(job, group)](auto add) {
    for (Slot<T>* two = slots; two < slots + paired; two += 2) {
      const T* rows[2][W];
      for (int set = 0; set < 2; ++set) {
        for (int i = 0; i < W; ++i)
          rows[set][i] = keys + std::max<int64_t>(two[set].index[i], 0) * dim;
      }
      Vec<T> sum[2] = {};
      for_column_sets<T, 2>(
          [&](int set, int i) { return rows[set][i]; }, dim,
          [&](int set, int64_t t, Vec<T> key) { sum[set] = add(sum[set], panel[t], key, t); });
      two[0].score = sum[0], two[1].score = sum[1];
    }
  };
  job.pair == Pair::kL2 ? sum_with(AddFeature<T, Pair::kL2>{})
                        : sum_with(AddFeature<T, Pair::kDot>{});
  for (int64_t r = paired; r < count; ++r)
    slots[r].score = exact_scores(job, group, panel, slots[r].index);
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

  Trial* trial = nullptr;  // during a probe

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
    rescore(job, group, panel, slots, job.k);
    for (int64_t r = 0; r < job.k; ++r) worst = smaller(worst, slots[r].score);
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
    for (int32_t r = job.k; r < scored; ++r) slots[r].index = left > r ? slots[r].index : splat(-1);
    rescore(job, group, panel, slots + job.k, scored - job.k);
    best.restart();
    best.merge(scored, [&](int64_t r) { return slots[r]; });
    const Vec<int32_t> failed = open(last, best[job.k - 1].score);
    for (int lane = 0; trial && lane < group.size; ++lane) {
      trial->add(failed[lane] ? Trial::kUnsettled : depth[lane], scored);
    }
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
    const int64_t sample = std::min<int64_t>(job.keys, 128), dim = job.dim;
    const float share = 1.0f / sample;
    std::fill_n(centres_.data(), job.key_heads * job.dim, 0.0f);
    for (int64_t head = 0; head < job.key_heads; ++head) {
      for (int64_t i = 0; i < sample; ++i) {
        const int64_t row = head * job.keys + i * job.keys / sample;
        const float* key = static_cast<const float*>(job.key) + row * job.dim;
        float* centre = &centres_[head * dim];
        for (int64_t t = 0; t < dim; ++t) centre[t] += key[t] * share;
      }
    }
  }

  void quantise(const float* x, int64_t heads, int64_t rows, const Runtime& runtime,
                Quantised& to) {
    const int64_t total = heads * rows, per_centre = total / job.key_heads;
    to.words.reserve(total * words_);
    for (Buffer<float>* each : {&to.step, &to.length, &to.margin, &to.bias}) {
      std::fill_n(each->reserve(total + kBlock) + total, kBlock, 0.0f);  // for the last tile
    }
    parallel_ranges(runtime, total, 40.0 + job.dim, [&](int64_t begin, int64_t end) {
      Vec<float> squares{};
      for (int64_t first = begin, last; first < end; first = last) {
        const int64_t head = first / per_centre;
        last = std::min({end, first + W, (head + 1) * per_centre});
        squares = larger(quantise_rows(x, first, last - first, head, to), squares);
      }
      raise_to(residual_, Format::residual(max_lanes(squares), job.dim));
    });
  }

  // Quantises `count` rows from `first`, and returns their residuals' squared lengths. With a row
  // in each lane, the sums across lanes, the roots and the divisions are shared.
  Vec<float> quantise_rows(const float* x, int64_t first, int count, int64_t head, Quantised& to) {
    const int64_t dim = job.dim;
    const float *rows = x + first * dim, *centre = &centres_[head * dim];
    Vec<float> squares[W] = {}, products[W] = {}, extents[W] = {};
    for (int i = 0; i < count; ++i) {
      Vec<float> square{}, product{};
      typename Format::Extent extent;
      along_row<float>(dim, [&](int64_t t, auto get, auto) __attribute__((always_inline)) {
        const Vec<float> centred = get(rows + i * dim) - get(centre);
        square += centred * centred;
        product += centred * get(centre);
        extent.add(t, centred * centred);
      });
      squares[i] = square, products[i] = product, extents[i] = extent.finish();
    }
    const Vec<float> squared = sum_each(squares), root = sqrt_lanes(squared);
    if (beats(root, splat(kLongest))) usable = false;  // not finite, or too long for the bounds
    const Vec<float> length = larger(root, splat(kShortest)), step = Format::steps(extents, length);
    const Vec<float> bias =
        job.pair == Pair::kL2 ? -squared * (1 - 2 * rounding_) : sum_each(products);
    store_first(&to.length[first], length, count);
    store_first(&to.step[first], step, count);
    store_first(&to.bias[first], bias, count);
    const Vec<float> factor = 1 / step;
    std::fill_n(squares, W, Vec<float>{});
    for (int i = 0; i < count; ++i) {
      char *out = reinterpret_cast<char*>(&to.words[(first + i) * words_]), *end = out + 4 * words_;
      const Vec<float> own = splat(factor[i]);
      Vec<float> square{};
      along_row<float>(dim, [&](int64_t t, auto get, auto) __attribute__((always_inline)) {
        __builtin_prefetch(rows + (i + W) * dim + t);
        const auto integers = Format::round(get(rows + i * dim) - get(centre), own, square);
        t + W <= dim ? void(std::memcpy(out, &integers, sizeof integers))
                     : copy_first(out, integers, end - out);
        out += sizeof integers;
      });
      squares[i] = square;
    }
    return sum_each(squares);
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
    const float* keys = keys_of(job, group);
    const float* query = static_cast<const float*>(job.query) + group.flat(job, lane) * job.dim;
    int32_t left = job.k;
    for (int32_t first = job.k; first < depth; first += N) {
      const float* key[2 * N];  // and the next N, which are seldom in cache
      Vec<float> sum[N] = {};
      GSL_UNROLL
      for (int i = 0; i < 2 * N; ++i) {
        key[i] = keys + slots[std::min(first + i, depth - 1)].index[lane] * job.dim;
      }
      along_row<float>(job.dim, [&](int64_t t, auto get, auto) __attribute__((always_inline)) {
        GSL_UNROLL
        for (int i = 0; i < N; ++i) {
          __builtin_prefetch(key[N + i] + t);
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
};

// Returns false if the screen would not pay. `keep` is a guess at how many candidates a query
// needs, which a probe corrects: near-duplicates, for one, lie closer than a bound can tell apart.
template <class Format>
bool screen_in(Scheduler<float>& scheduler, Route route, Product product, int64_t keep) {
  const Tuning<float>& tuning = scheduler.tuning;
  if (!tuning.screen_pays(route, product, keep)) return false;
  IntScreen<Format> screen(scheduler.job, scheduler.runtime, keep);
  if (!screen.usable) return false;
  if (tuning.probe_pays()) {
    const double rival = tuning.rival_of(route);
    Trial trial;
    screen.keep = tuning.most_candidates(product, keep, rival);
    screen.trial = &trial;
    scheduler.probe(screen);
    screen.trial = nullptr;
    screen.keep = tuning.best_candidates(product, trial, rival);
    if (!screen.keep) return false;
  }
  scheduler.job.record(route);
  scheduler.scan_all(screen, product);
  return true;
}

inline bool screen_in_int16(Scheduler<float>& scheduler) {
  return screen_in<Int16>(scheduler, Route::kInt16Screen, kInt16Product,
                          scheduler.tuning.int16_keep());
}

inline bool screen_in_int8([[maybe_unused]] Scheduler<float>& scheduler) {
#ifdef GSL_INT8
  return scheduler.job.dim <= 2048 &&
         screen_in<Int8>(scheduler, Route::kInt8Screen, kInt8Product, scheduler.tuning.int8_keep());
#else
  return false;
#endif
}

}  // namespace gsl::cpu::GSL_ISA
