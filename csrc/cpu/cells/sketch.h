// Makes sketches: each row is centred, moved into a ball, projected and rounded to int16.
//
// Only rounding can move two rows apart, so the distance between their sketches, less a margin,
// is a lower bound on their own.
#pragma once

#include "cpu/cells/products.h"

namespace gsl::cpu::GSL_ISA::cells {

constexpr float kRadius = 23000;  // of the ball, so that differences of products fit in int32

// A bound on the relative error of a float32 sum over `dim` features.
constexpr float rounding(int64_t dim) { return (dim + 16) * 0x1p-23f; }

// The most by which rounding can move two sketches apart.
inline float sketch_margin(int64_t dim, int64_t width) {
  return (std::sqrt(float(width)) + 1) * (1.01f + kRadius * rounding(dim));
}

template <class T>
void sketch(const SketchJob& job, const Runtime& runtime) {
  const int64_t dim = job.dim, kept = job.basis ? job.directions : dim;
  const T* centre = static_cast<const T*>(job.centre);
  prefer_huge_pages(job.out, job.rows * job.width * sizeof(int16_t));
  const double cycles = 60 + dim + (job.basis ? dim * kept / 16 : 0);
  parallel_ranges(
      runtime, ceil_div(job.rows, kTile), kTile * cycles, [&](int64_t from, int64_t to) {
        Buffer<float> moved(kTile * dim), projected(kept);
        Buffer<Vec<float>> panels(kTileGroups * dim),
            products(ceil_div(kept, kBlock) * kTile * kBlock);
        for (int64_t first = from * kTile; first < std::min(job.rows, to * kTile); first += kTile) {
          const int count = std::min<int64_t>(kTile, job.rows - first);
          float factors[kTile];
          for (int i = 0; i < count; ++i) {
            const T* row = static_cast<const T*>(job.x) + (first + i) * dim;
            const T scale = job.scale ? job.scale[first + i] : 1;
            float* own = &moved[i * dim];
            for (int64_t t = 0; t < dim; ++t) own[t] = row[t] * scale - centre[t];
            Vec<float> squares{};
            along_row<float>(dim, [&](int64_t, auto get, auto) {
              squares = Math::fma(get(own), get(own), squares);
            });
            const float extra = job.extra ? job.extra[first + i] : 0;
            const float length = job.length[first + i] =
                std::sqrt(sum_lanes(squares) + extra * extra);
            factors[i] =
                length < kInfinity<float> ? kRadius / std::max<float>(length, job.radius) : 0;
            if (factors[i] == 0) std::fill_n(own, dim, 0);
          }
          const int groups = ceil_div(count, W);
          for (int g = 0; job.basis && g < groups; ++g) {
            const float* rows[W];
            for (int i = 0; i < W; ++i) rows[i] = &moved[std::min(g * W + i, count - 1) * dim];
            pack_panel(rows, dim, &panels[g * dim]);
          }
          for (int64_t j = 0; job.basis && j < kept; j += kBlock) {
            const int some = std::min<int64_t>(kBlock, kept - j);
            score_block({panels.data(), dim, groups, job.basis + j * dim, some, dim,
                         &products[j * kTileGroups]},
                        AddFeature<float, Pair::kDot>{});
          }
          for (int i = 0; i < count; ++i) {
            for (int64_t t = 0; job.basis && t < kept; ++t) {
              projected[t] =
                  products[(t / kBlock * kTileGroups + i / W) * kBlock + t % kBlock][i % W];
            }
            const float *own = job.basis ? projected.data() : &moved[i * dim], factor = factors[i];
            const auto round = [factor](float x) {
              return int32_t(x * factor + 0x1.8p23f - 0x1.8p23f);
            };
            int16_t* out = job.out + (first + i) * job.width;
            for (int64_t t = 0; t < kept; ++t) out[t] = round(own[t]);
            std::fill(out + kept, out + job.width, 0);
            if (job.extra && factor) out[kept] = round(job.extra[first + i]);
          }
        }
      });
}

}  // namespace gsl::cpu::GSL_ISA::cells
