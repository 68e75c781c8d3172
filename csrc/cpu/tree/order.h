// The order of points in a k-d tree: each half of a range, at every level, is compact.
#pragma once

#include <array>
#include <numeric>
#include <vector>

#include "cpu/parallel.h"
#include "cpu/simd/vec.h"

namespace gsl::cpu::GSL_ISA {

constexpr int kLeaf = 32;  // keys in a leaf

// Rows `[begin, end)` of one head.
struct Range {
  int64_t head, begin, end;

  int64_t size() const { return end - begin; }
  // Halves meet at a multiple of `unit` from the start, so that all leaves but the last are full.
  std::array<Range, 2> halves(int64_t unit) const {
    const int64_t middle = begin + (uint64_t(size() - 1) / (2 * unit) + 1) * unit;
    return {Range{head, begin, middle}, Range{head, middle, end}};
  }
};

// A range is first divided by kind, so that an odd point spoils no box. The first two kinds are
// then ordered in space, and the others stay in the order of their rows.
enum PointKind { kFinitePoint, kMaskedPoint, kInfinitePoint, kNaNPoint, kPointKinds };
using Parts = std::array<Range, kPointKinds>;

template <class T>
PointKind point_kind(const T* point, int64_t dim) {
  bool finite = true;
  for (int64_t t = 0; t < dim; ++t) finite &= std::abs(point[t]) < kInfinity<T>;
  if (finite) return kFinitePoint;
  return std::any_of(point, point + dim, [](T x) { return x != x; }) ? kNaNPoint : kInfinitePoint;
}

// An array `[heads / sharing, rows, dim]`, read as if each matrix were repeated `sharing` times.
template <class T>
struct Points {
  const T* data;
  int64_t heads, rows, dim, sharing = 1;

  const T* at(int64_t head, int64_t row) const {
    return data + ((sharing == 1 ? head : head / sharing) * rows + row) * dim;
  }
};

template <class T>
class SpatialOrder {
 public:
  // Orders each range down to pieces of `smallest` rows. `kind(head, row)` is a PointKind.
  template <class Kind>
  SpatialOrder(Points<T> points, const std::vector<Range>& ranges, Kind kind, int64_t smallest,
               const Runtime& runtime)
      : points_(points),
        smallest_(smallest),
        order_(points.heads * points.rows),
        parts_(ranges.size()) {
    for (int64_t head = 0; head < points.heads; ++head)
      std::iota(of(head), of(head) + points.rows, 0);
    parallel_for(runtime, runtime.threads, ranges.size(),
                 [&](int64_t i, int) { parts_[i] = divide(ranges[i], kind); });

    // Large ranges are split a level at a time, until each thread has several to finish.
    const int64_t large =
        std::max<int64_t>(1024, points.heads * points.rows / (3 * runtime.threads));
    std::vector<Range> level;
    for (const Parts& parts : parts_) level.insert(level.end(), &parts[0], &parts[kInfinitePoint]);
    std::vector<Range> small;
    while (!level.empty()) {
      const auto rest = std::partition(level.begin(), level.end(),
                                       [large](Range range) { return range.size() > large; });
      small.insert(small.end(), rest, level.end());
      std::vector<Range> halves(2 * (rest - level.begin()));
      parallel_for(runtime, runtime.threads, halves.size() / 2, [&](int64_t i, int) {
        std::copy_n(split(level[i]).begin(), 2, &halves[2 * i]);
      });
      level = std::move(halves);
    }
    parallel_for(runtime, runtime.threads, small.size(), [&](int64_t i, int) { sort(small[i]); });
  }

  // The row in each place of a head.
  int64_t* of(int64_t head) const { return &order_[head * points_.rows]; }
  // The places of each kind within the constructor's range i.
  const Parts& parts(int64_t i) const { return parts_[i]; }

 private:
  template <class Kind>
  Parts divide(Range range, Kind kind) {
    int64_t *order = of(range.head), end = range.begin;
    std::vector<int64_t> rows[kPointKinds];
    for (int64_t row = range.begin; row < range.end; ++row) {
      const PointKind own = kind(range.head, row);
      own == kFinitePoint ? void(order[end++] = row) : rows[own].push_back(row);
    }
    Parts parts{Range{range.head, range.begin, end}};
    for (int own = kMaskedPoint; own < kPointKinds; end = parts[own++].end) {
      std::copy(rows[own].begin(), rows[own].end(), order + end);
      parts[own] = {range.head, end, end + int64_t(rows[own].size())};
    }
    return parts;
  }

  void sort(Range range) {
    if (range.size() <= smallest_) {
      for (int64_t i = range.begin; i < range.end; ++i) of(range.head)[i] &= kRow;
      return;
    }
    for (const Range half : split(range)) sort(half);
  }

  // Splits along the widest dimension of a sample. A row's coordinate is packed into the bits
  // above its number, so that one integer comparison orders by both. Coordinates are taken in
  // float64 and from a nearby origin, so that neither their unit nor their offset matters.
  std::array<Range, 2> split(Range range) {
    int64_t* order = of(range.head);
    const T* points = points_.at(range.head, 0);
    const int64_t dim = points_.dim, stride = std::max<int64_t>(1, range.size() / 24);
    const auto point = [&](int64_t i) { return points + (order[i] & kRow) * dim; };
    int widest = 0;
    double width = 0;
    for (int t = 0; t < dim; ++t) {
      double sum = 0, squares = 0, count = 0;
      for (int64_t i = range.begin; i < range.end; i += stride, ++count) {
        const double gap = double(point(i)[t]) - point(range.begin)[t];
        sum += gap, squares += gap * gap;
      }
      const double spread = (squares * count - sum * sum) / (count * count);
      if (spread > width) width = spread, widest = t;
    }
    const double first = point(range.begin)[widest], last = point(range.end - 1)[widest];
    const double origin = std::abs(first) < std::abs(last) ? first : last;
    // Where squared distances underflow, all keys tie and the lowest rows win: split by row.
    const uint32_t used = width > 0 && T(16 * width) == 0 ? 0 : ~0u;
    for (int64_t i = range.begin; i < range.end; ++i) {
      const uint32_t bits = bit_cast<uint64_t>(point(i)[widest] - origin) >> 32 & used;
      order[i] = int64_t(to_ordered<32>(bits)) << 31 | (order[i] & kRow);
    }
    const auto halves = range.halves(range.size() > kLeaf ? kLeaf : smallest_);
    partition_at(order + range.begin, order + halves[0].end, order + range.end);
    return halves;
  }

  // std::nth_element for distinct values, with no branch on the data in its inner loop.
  static void partition_at(int64_t* begin, int64_t* nth, int64_t* end) {
    for (int rounds = 0; begin < nth && nth < end; ++rounds) {
      if (rounds == 40) return std::nth_element(begin, nth, end);
      int64_t *a = begin + (end - begin) / 4, *b = begin + (end - begin) / 2, *c = end - 1;
      int64_t* median = (*a < *b) == (*b < *c) ? b : (*b < *a) == (*a < *c) ? a : c;
      std::swap(*median, *c);
      const int64_t pivot = *c;
      int64_t* boundary = begin;
      const auto place = [&](int64_t* at, int64_t value) {
        *at = *boundary;
        *boundary = value;
        boundary += value < pivot;
      };
      // Several values are read first, since a read may wait for the address of an earlier write.
      constexpr int kAtOnce = 8;
      int64_t* at = begin;
      for (; c - at >= kAtOnce; at += kAtOnce) {
        int64_t values[kAtOnce];
        GSL_UNROLL
        for (int i = 0; i < kAtOnce; ++i) values[i] = at[i];
        GSL_UNROLL
        for (int i = 0; i < kAtOnce; ++i) place(at + i, values[i]);
      }
      for (; at < c; ++at) place(at, *at);
      std::swap(*boundary, *c);
      boundary < nth ? begin = boundary + 1 : end = boundary;
    }
  }

  static constexpr int64_t kRow = 0x7FFFFFFF;
  Points<T> points_;
  int64_t smallest_;
  Buffer<int64_t> order_;
  std::vector<Parts> parts_;
};

}  // namespace gsl::cpu::GSL_ISA
