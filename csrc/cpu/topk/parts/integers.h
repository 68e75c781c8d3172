// Quantises rows to int16 or int8 for int_screen.h, and multiplies them.
//
// A row is `step`·(its integers + a residual). The integers are packed in order into 32-bit words,
// and zeros fill the last. A format has:
//
// - `Extent`, which is shown the squares of a row's vectors, and `steps`, which gives the steps of
//   as many rows as there are lanes from their extents and lengths;
// - `round`, which gives a vector's integers, and `residual`, which sums up their rounding;
// - `multiply`, for a block of words.
#pragma once

#include "cpu/parallel.h"
#include "cpu/simd/pairs.h"

namespace gsl::cpu::GSL_ISA {

constexpr float kShortest = 1e-15f, kLongest = 1e15f;  // of rows, so that squares stay in range

// Rows are scaled to length 32,000, so that a product plus its margin cannot overflow int32.
struct Int16 {
  static constexpr int kPerWord = 2;

  struct Extent {
    GSL_INLINE void add(int64_t, Vec<float>) {}
    GSL_INLINE Vec<float> finish() { return Vec<float>{}; }
  };
  static GSL_INLINE Vec<float> steps(Vec<float>*, Vec<float> lengths) { return lengths / 32000; }

  static GSL_INLINE auto round(Vec<float> x, Vec<float> factor, Vec<float>&) {
    return __builtin_convertvector(round_to_int(x * factor), Vec<int16_t, kBytes / 2>);
  }
  static float residual(float, int64_t dim) { return 0.51f * std::sqrt(float(dim)); }

  static int64_t panel_size(int64_t words) { return words; }
  static void finish_panel(Vec<int32_t>*, int64_t) {}

  // Sums start at the queries' margin, which in this format is the same for all of them.
  template <class Finish>
  static void multiply(const Block<int32_t>& block, const Vec<int32_t>* margins, Finish finish) {
    score_block(block, AddProducts{margins[0][0]}, finish);
  }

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
  static constexpr int kPerWord = 4, kLimit = 90, kChunk = 16;

  class Extent {
   public:
    GSL_INLINE void add(int64_t t, Vec<float> squares) {
      if (t % (kChunk * kPerWord) == 0) close_chunk();
      peaks_ = larger(squares, peaks_);
      chunk_ += squares;
    }

    // The largest lane is the square of the least step that keeps the row within its limits.
    // Rounding makes a half at most √32 / 2 longer.
    GSL_INLINE Vec<float> finish() {
      close_chunk();
      return larger(peaks_ * (1.0f / (kLimit * kLimit)), halves_ * (1.0f / (178 * 178)));
    }

   private:
    // Lanes 0, 1, 4 and 5 hold one half of a chunk, and the others the other.
    GSL_INLINE void close_chunk() {
      const Vec<float> sums = chunk_ + shuffle<Swap<4>>(chunk_, chunk_);
      halves_ = larger(sums + shuffle<Swap<1>>(sums, sums), halves_);
      chunk_ = Vec<float>{};
    }

    Vec<float> peaks_ = splat(kShortest * kShortest), chunk_{}, halves_{};
  };

  static GSL_INLINE Vec<float> steps(Vec<float>* extents, Vec<float>) {
    return sqrt_lanes(fold_each(extents, [](auto a, auto b) { return larger(a, b); }));
  }

  // Adds the residuals' squares to `squares`.
  static GSL_INLINE int64_t round(Vec<float> x, Vec<float> factor, Vec<float>& squares) {
    // A sum with this has no room for a fraction, and its lowest byte is the integer plus kLimit.
    const Vec<float> shift = splat(0x1.8p23f + kLimit), shifted = Math::fma(x, factor, shift);
    const Vec<float> residual = Math::fma(x, factor, shift - shifted);
    squares = Math::fma(residual, residual, squares);
    return lowest_bytes(Vec<int32_t>(shifted));
  }
  static float residual(float squares, int64_t) { return std::sqrt(squares); }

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
  template <int Groups, class Finish>
  __attribute__((noinline)) static void tiles(const Block<int32_t>& given,
                                              const Vec<int32_t>* margins,
                                              const Finish& given_finish) {
    const auto block = given;  // copies, as in `score_tiles`
    const Finish finish = given_finish;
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
