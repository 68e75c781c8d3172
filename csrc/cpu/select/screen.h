// The int16 screen: twice the arithmetic rate of float32, and the same result bit for bit.
//
// It ranks keys by an upper bound on the exact score and keeps a few more than k. Those are scored
// exactly. If the exact k-th beats the bound of the last one kept, it beats every key left out;
// otherwise the row is handed back to the exact scorer.
//
// With x' = x - μ, for any centre μ:
//
//   q·k       =  q'·k'  + μ·k'   + q·μ
//   -‖q - k‖² = 2q'·k'  - ‖k'‖²  - ‖q'‖²
//
// that is, a product, a key bias and a query offset. Each x' is scaled to length kNorm and rounded,
// which moves it by at most 0.51·√d and leaves it shorter than 32,100. The integer product so fits
// int32, and is within 2·0.51·√d·32,100 of the true one: sums start at that margin. Float32
// rounding (of x', the bias, the offset, the bound and the exact score itself) is covered by
// `rounding_` times the products' sizes, added to the bias and the offset.
#pragma once

#include "cpu/select/scorer.h"

namespace gsl::cpu::GSL_ISA {

class Screen final : public Scorer<float> {
  static constexpr int W = kLanes<float>;
  static constexpr float kNorm = 32000;
  static constexpr float kShortest = 1e-15f, kLongest = 1e15f;  // squares stay in range

 public:
  // The margin grows with d, beside the spread of the scores, and so do the keys within it.
  static int64_t kept(const SelectJob& job) {
    return job.k + std::max<int64_t>(3, job.k / 4) + (job.k + 4) * job.dim / 2048;
  }

  // Whether it applies, and is likely to pay for rows that each see about `keys` keys.
  static bool suits(const SelectJob& job, double keys) {
    return kFastInt16 && (job.pair == Pair::kDot || job.pair == Pair::kL2) && !job.key_bias &&
           !job.float_mask() && job.dim >= 16 && job.dim <= 16384 &&
           keys >= 24 * kept(job) + 16000 / job.dim && job.reuses_keys(keys);
  }

  Screen(const SelectJob& job, const Runtime& runtime)
      : Scorer(job, ceil_div(job.dim, 2) + 1, kept(job)),
        words_(panel_size - 1),
        rounding_((job.dim + 16) * 0x1.1p-23f),
        centres_(job.key_heads * job.dim),
        reach_(job.key_heads) {
    find_centres();
    quantise(static_cast<const float*>(job.key), job.key_heads, job.keys, runtime, keys_);
    if (!job.is_self()) {
      quantise(static_cast<const float*>(job.query), job.heads, job.queries, runtime, own_queries_);
    }
    queries_ = job.is_self() ? &keys_ : &own_queries_;
    for (int64_t head = 0; head < job.key_heads; ++head) {
      const float *centre = &centres_[head * job.dim], *step = &keys_.step[head * job.keys];
      double squares = 0;
      for (int64_t t = 0; t < job.dim; ++t) squares += double(centre[t]) * centre[t];
      reach_[head] = {float(squares), *std::max_element(step, step + job.keys) * kNorm};
    }
  }

  // False if some row is not finite, or is too long for the bounds.
  bool usable() const { return usable_; }

  void pack(const Group<float>& group, Vec<float>* panel) const override {
    group.pack(job, queries_->words.data(), words_, reinterpret_cast<Vec<int32_t>*>(panel));
    panel[words_] =
        group.gather(job, queries_->step.data(), 0) * (job.pair == Pair::kL2 ? 2.f : 1.f);
  }

  void score(const Vec<float>* panels, int groups, int64_t key, int keys,
             Vec<float>* out) const override {
    multiply(panels, groups, key, keys, key_bias(key), out);
  }

  void score_both_ways(const Vec<float>* panels, int groups, int64_t key, int keys,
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

    // The lanes in which a key of this rank or below might reach the exact score `kth`.
    const auto open = [&](int64_t rank, Vec<float> kth) {
      return lane_bits((slots[rank].index >= 0) & ~(slots[rank].score + offset < kth)) &
             group.live();
    };
    const Slot<float> last = slots[keep - 1];
    Vec<float> worst = splat(kInfinity<float>);  // of the first k: at most the exact k-th
    int64_t scored = 0;
    for (; scored < keep && (scored < job.k || open(scored, worst)); ++scored) {
      slots[scored].score = exact(group, panel, slots[scored].index);
      if (scored < job.k) worst = smaller(worst, slots[scored].score);
    }
    best.restart();
    best.merge(scored, [&](int64_t r) { return slots[r]; });
    slots[keep - 1] = last;
    return open(keep - 1, best[job.k - 1].score);
  }

 private:
  struct Step {
    using Word = int32_t;
    static constexpr bool kNeedsSpareRegister = kBytes == 16;
    int32_t margin;

    GSL_INLINE Vec<Word> start() const { return splat(margin); }
    GSL_INLINE Vec<Word> operator()(Vec<Word> sum, Vec<Word> q, Vec<Word> k, int64_t) const {
      return add_int16_products(sum, q, k);
    }
  };

  struct Quantised {
    Buffer<int32_t> words;  // [rows, words_]
    Buffer<float> step;     // x' ≈ step·integers
    Buffer<float> bias;     // μ·x', or -‖x'‖² for l2
  };

  struct Reach {
    float centre_squared, longest_key;
  };

  void multiply(const Vec<float>* panels, int groups, int64_t key, int keys, const float* bias,
                Vec<float>* out) const {
    const auto* words = reinterpret_cast<const Vec<int32_t>*>(panels);
    auto* sums = reinterpret_cast<Vec<int32_t>*>(out);
    Vec<float> steps[kTileGroups];
    for (int g = 0; g < groups; ++g) steps[g] = panels[g * panel_size + words_];
    const auto finish = [query_step = &steps[0], key_step = &keys_.step[key], bias](
                            Vec<int32_t> sum, int g, int j) {
      const Vec<float> product = __builtin_convertvector(sum, Vec<float>) * key_step[j];
      return Vec<int32_t>(Math::fma(product, query_step[g], splat(bias[j])));
    };
    const Step step{int32_t(32800 * std::sqrt(float(job.dim)))};
    score_block({words, panel_size, groups, &keys_.words[key * words_], keys, words_, sums}, step,
                finish);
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
    to.step.reserve(total);
    to.bias.reserve(total);
    parallel_ranges(runtime, total, 40 + dim / 2.0, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) {
        const float *row = x + i * dim, *centre = &centres_[i / per_centre * dim];
        Vec<float> squares{}, products{};
        along_row<float>(dim, [&](int64_t, auto get, auto) {
          const Vec<float> centred = get(row) - get(centre);
          squares = Math::fma(centred, centred, squares);
          products = Math::fma(centred, get(centre), products);
        });
        const float squared = sum_lanes(squares), length = std::max(std::sqrt(squared), kShortest);
        if (!(length <= kLongest)) usable_ = false;
        to.step[i] = length / kNorm;
        to.bias[i] = job.pair == Pair::kL2 ? -squared * (1 - 2 * rounding_) : sum_lanes(products);
        // A word holds features t and t + words_: any pairing gives the same sum.
        const float factor = kNorm / length;
        for (int64_t t = 0; t < words_; t += W) {
          const auto integers = [&](int64_t from, int64_t limit) {
            const int count = std::min<int64_t>(W, limit - from);
            const Vec<float> centred =
                load_first(row + from, count) - load_first(centre + from, count);
            return Vec<uint32_t>(round_to_int(centred * factor));
          };
          const auto both = (integers(t, words_) & 0xFFFF) | integers(t + words_, dim) << 16;
          store_first(&to.words[i * words_ + t], Vec<int32_t>(both),
                      std::min<int64_t>(W, words_ - t));
        }
      }
    });
  }

  // What makes a lane's ranks upper bounds on its exact scores. The constant covers underflow.
  Vec<float> query_offset(const Group<float>& group) const {
    const Vec<float> bias = group.gather(job, queries_->bias.data(), 0) + 1e-28f;
    if (job.pair == Pair::kL2) return bias;
    const Reach reach = reach_[job.key_head(group.head)];
    const float centre = std::max(std::sqrt(reach.centre_squared), kShortest);
    const Vec<float> longest_query = group.gather(job, queries_->step.data(), 0) * kNorm + centre;
    return bias + reach.centre_squared + longest_query * (reach.longest_key + centre) * rounding_;
  }

  // Each lane's query against its own key, summed in the order of the exact tile.
  Vec<float> exact(const Group<float>& group, const Vec<float>* panel, Vec<int32_t> index) const {
    const float* keys =
        static_cast<const float*>(job.key) + job.key_head(group.head) * job.keys * job.dim;
    const float* rows[W];
    for (int lane = 0; lane < W; ++lane) rows[lane] = keys + std::max(index[lane], 0) * job.dim;
    const auto sum_with = [&](auto step) {
      Vec<float> sum{};
      for_columns(rows, job.dim,
                  [&](int64_t t, Vec<float> key) { sum = step(sum, panel[t], key, t); });
      return sum;
    };
    return job.pair == Pair::kL2 ? sum_with(PairStep<float, Pair::kL2>{})
                                 : sum_with(PairStep<float, Pair::kDot>{});
  }

  const int64_t words_;
  const float rounding_;
  Buffer<float> centres_;
  Buffer<Reach> reach_;
  Quantised keys_, own_queries_;
  const Quantised* queries_;
  std::atomic<bool> usable_{true};
};

}  // namespace gsl::cpu::GSL_ISA
