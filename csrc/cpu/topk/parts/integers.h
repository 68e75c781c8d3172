// Quantises rows to int16 or int8 for int_screen.h, and multiplies them.
//
// A row of `dim` features becomes `words` 32-bit words, and word t holds the features t,
// t + words, ...: any pairing gives the same sum.
#pragma once

#include "cpu/parallel.h"
#include "cpu/simd/pairs.h"

namespace gsl::cpu::GSL_ISA {

// A row minus its centre.
struct Centred {
  const float *row, *centre;
  int64_t dim, words;

  // The features in place `part` of the words from `t`; zeros past the last word and feature.
  GSL_INLINE Vec<float> operator()(int64_t t, int part) const {
    const int64_t from = part * words + t, count = std::min(words - t, dim - from);
    if (count >= kLanes<float>) return load(row + from) - load(centre + from);
    if (count <= 0) return Vec<float>{};
    return load_first(row + from, count) - load_first(centre + from, count);
  }

  GSL_INLINE void put(int32_t* to, int64_t t, Vec<uint32_t> v) const {
    words - t >= kLanes<float> ? store(to + t, Vec<int32_t>(v))
                               : store_first(to + t, Vec<int32_t>(v), words - t);
  }
};

// The row is `step`·(its integers + a residual of at most this length).
struct Rounding {
  float step, residual;
};

constexpr float kShortest = 1e-15f, kLongest = 1e15f;  // of rows, so that squares stay in range

// Rows are scaled to length 32,000, so that a product plus its margin cannot overflow int32.
struct Int16 {
  static constexpr int kPerWord = 2;

  static Rounding quantise(const Centred x, float length, int32_t* to) {
    const float factor = 32000 / length;
    for (int64_t t = 0; t < x.words; t += kLanes<float>) {
      const auto integers = [&](int part) {
        return Vec<uint32_t>(round_to_int(x(t, part) * factor));
      };
      x.put(to, t, (integers(0) & 0xFFFF) | integers(1) << 16);
    }
    return {length / 32000, 0.51f * std::sqrt(float(x.dim))};
  }

  static int64_t panel_size(int64_t words) { return words; }
  static void finish_panel(Vec<int32_t>*, int64_t) {}

  // Sums start at the queries' margin, which in this format is the same for all of them.
  template <class Finish>
  static void multiply(const Block<int32_t>& block, const Vec<int32_t>* margins, Finish finish) {
    score_block(block, AddProducts{margins[0][0]}, finish);
  }

 private:
  struct AddProducts {
    using Word = int32_t;
    static constexpr bool kNeedsSpareRegister = kBytes == 16;
    int32_t margin;

    GSL_INLINE Vec<Word> start() const { return splat(margin); }
    GSL_INLINE Vec<Word> operator()(Vec<Word> sum, Vec<Word> q, Vec<Word> k, int64_t) const {
      return add_int16_products(sum, q, k);
    }
  };
};

#ifdef GSL_INT8
// Twice the rate of int16 on AVX2, whose byte product is unsigned by signed and sums into int16.
//
// Integers lie within ±kLimit, and keys are stored with kLimit added, so that two products cannot
// saturate. A sum starts at minus what that adds, may wrap on the way, and is widened after each
// chunk of words. Each half of a chunk is at most 181 long, so the true sum fits.
struct Int8 {
  static constexpr int kPerWord = 4;

  static Rounding quantise(const Centred x, float, int32_t* to) {
    constexpr int W = kLanes<float>;
    Vec<float> peaks{};
    float longest = 0;  // squared
    for (int64_t chunk = 0; chunk < x.words; chunk += kChunk) {
      Vec<float> halves[2] = {};
      for (int64_t t = chunk; t < std::min(x.words, chunk + kChunk); t += W) {
        GSL_UNROLL
        for (int part = 0; part < 4; ++part) {
          const Vec<float> v = x(t, part);
          peaks = larger(Math::abs(v), peaks);
          halves[part / 2] = Math::fma(v, v, halves[part / 2]);
        }
      }
      longest = std::max({longest, sum_lanes(halves[0]), sum_lanes(halves[1])});
    }
    // Rounding makes a half at most √32 / 2 longer.
    const float step =
        std::max(std::max(max_lanes(peaks), kShortest) / kLimit, std::sqrt(longest) / 178);
    Vec<float> squares{};
    for (int64_t t = 0; t < x.words; t += W) {
      Vec<uint32_t> bytes{};
      GSL_UNROLL
      for (int part = 0; part < 4; ++part) {
        const Vec<float> scaled = x(t, part) * (1 / step);
        const Vec<int32_t> integers = round_to_int(scaled);
        const Vec<float> residual = scaled - __builtin_convertvector(integers, Vec<float>);
        squares = Math::fma(residual, residual, squares);
        bytes |= (Vec<uint32_t>(integers) + kLimit) << 8 * part;
      }
      x.put(to, t, bytes);
    }
    return {step, std::sqrt(sum_lanes(squares))};
  }

  // A panel is signed, and ends with each chunk's starting sum.
  static int64_t panel_size(int64_t words) { return words + ceil_div(words, kChunk); }

  static void finish_panel(Vec<int32_t>* panel, int64_t words) {
    const Vec<uint8_t> offset = Vec<uint8_t>{} + kLimit;
    for (int64_t chunk = 0; chunk < words; chunk += kChunk) {
      Vec<uint16_t> sum{};
      for (int64_t t = chunk; t < std::min(words, chunk + kChunk); ++t) {
        panel[t] = Vec<int32_t>(Vec<uint8_t>(panel[t]) - offset);
        sum = add_int8_products(sum, Vec<int32_t>(offset), panel[t]);
      }
      panel[words + chunk / kChunk] = Vec<int32_t>(-sum);
    }
  }

  template <class Finish>
  static void multiply(const Block<int32_t>& block, const Vec<int32_t>* margins, Finish finish) {
    static_assert(kTileGroups == 2);
    block.groups == 2 ? tiles<2>(block, margins, finish) : tiles<1>(block, margins, finish);
  }

 private:
  static constexpr int kLimit = 90, kChunk = 16;

  template <int Groups, class Finish>
  __attribute__((noinline)) static void tiles(const Block<int32_t> block,
                                              const Vec<int32_t>* margins, const Finish finish) {
    constexpr int Keys = 6;
    const Vec<int32_t> ones = splat(0x10001);
    for (int64_t j = 0; j < block.keys; j += Keys) {
      const int32_t* key[Keys];
      const int32_t* ahead = tile_keys(block, j, key);
      for (int64_t begin = 0; begin < block.dim; begin += kChunk) {
        const int64_t end = std::min(block.dim, begin + kChunk);
        const Vec<int32_t>* starts = block.panels + block.dim + begin / kChunk;
        Vec<uint16_t> sum[Keys][Groups];
        for_tile(sum, [&](auto& own, int, int g) __attribute__((always_inline)) {
          own = Vec<uint16_t>(starts[g * block.panel_stride]);
        });
        add_features(block, key, ahead, begin, end, sum, [](auto own, auto q, auto k, int64_t) {
          return add_int8_products(own, k, q);
        });
        const auto widen = [&](auto before, auto convert) __attribute__((always_inline)) {
          for_tile(sum, [&](auto& own, int r, int g) __attribute__((always_inline)) {
            Vec<int32_t>& out = block.out[g * kBlock + j + r];
            out = convert(add_int16_products(before(out, g), Vec<int32_t>(own), ones), g, j + r);
          });
        };
        const auto first = [=](Vec<int32_t>, int g) { return margins[g]; };
        const auto later = [](Vec<int32_t> out, int) { return out; };
        if (end == block.dim) {
          begin ? widen(later, finish) : widen(first, finish);
        } else {
          begin ? widen(later, KeepSum()) : widen(first, KeepSum());
        }
      }
    }
  }
};
#endif

}  // namespace gsl::cpu::GSL_ISA
