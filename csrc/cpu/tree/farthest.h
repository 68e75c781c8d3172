// Farthest point sampling: each sample is the point farthest from all earlier ones of its cloud.
//
// Each point holds its squared distance to the nearest sample, and each box of a tree the greatest
// of those within it. A new sample changes nothing in a box that is at least that far from it.
// Rounding is monotonic, so the result is that of updating every point.
#pragma once

#include "cpu/tree/order.h"

namespace gsl::cpu::GSL_ISA {

// A k-d tree of one cloud, whose nodes have a child in each lane: the children of node i are the
// nodes, or on the last level the leaves, from W·i on the next level.
template <class T>
class FarthestTree {
  static constexpr int W = kLanes<T>, kLeafVectors = kLeaf / W;

 public:
  struct Point {
    T distance;  // -1 for none
    Int<T> row;
  };

  // `order` has the rows of `points` in the places of `cloud`, as SpatialOrder leaves them.
  FarthestTree(const T* points, int64_t dim, const int64_t* order, Range cloud)
      : points_(points), dim_(dim), order_(order) {
    int64_t leaves = 2;
    while (leaves * kLeaf < cloud.size()) leaves *= 2;
    for (int64_t below = leaves; below > 1; below = ceil_div(below, W)) {
      const int64_t count = ceil_div(below, W);
      levels_.emplace_back(count * node_size());
      root_children_ = below;
    }
    leaves_.reserve(leaves * kLeafVectors * (dim + 2));
    build(top(), 0, cloud, root_children_);
  }

  // Takes a row as a sample, and returns the farthest point. Ties go to the lower row.
  Point add(int64_t row) {
    const T* sample = points_ + row * dim_;
    return dim_ == 3 ? update<3>(top(), 0, sample) : update<0>(top(), 0, sample);
  }

 private:
  static constexpr Int<T> kNoRow = std::numeric_limits<Int<T>>::max();

  // A node is its children's farthest points (distances, then rows), least coordinates and
  // greatest. A leaf is its points' distances, rows and coordinates, each in kLeafVectors vectors.
  int64_t node_size() const { return 2 + 2 * dim_; }
  int top() const { return levels_.size() - 1; }
  Vec<T>* node(int level, int64_t i) const { return &levels_[level][i * node_size()]; }
  Vec<T>* leaf(int64_t i) const { return &leaves_[i * kLeafVectors * (dim_ + 2)]; }

  static GSL_INLINE T min_lanes(Vec<T> v) { return -max_lanes(-v); }

  // The farthest of the points whose distances are `Count` vectors, followed by their rows.
  template <int Count>
  static GSL_INLINE Point farthest(const Vec<T>* vectors) {
    Vec<T> most = vectors[0];
    for (int v = 1; v < Count; ++v) most = larger(most, vectors[v]);
    const T distance = max_lanes(most);
    const IntVec<T> none = splat(kNoRow);
    IntVec<T> rows = none;
    for (int v = 0; v < Count; ++v)
      rows = smaller(rows, vectors[v] == distance ? IntVec<T>(vectors[Count + v]) : none);
    return {distance, fold_lanes(rows, [](auto a, auto b) { return smaller(a, b); })};
  }

  // Sets a lane in registers: a vector load would wait for a narrower store to finish.
  static GSL_INLINE void set_child(Vec<T>* own, int lane, Point point) {
    const IntVec<T> here = lane_numbers<T>() == lane;
    own[0] = here ? splat(point.distance) : own[0];
    own[1] = here ? Vec<T>(splat(point.row)) : own[1];
  }

  Point build(int level, int64_t i, Range range, int children) {
    Vec<T>* own = node(level, i);
    std::fill_n(own, 2 + dim_, splat(kInfinity<T>));
    std::fill_n(own + 2 + dim_, dim_, splat(-kInfinity<T>));
    own[0] = splat(T(-1));
    build_children(level, i, range, 0, children);
    return farthest<1>(own);
  }

  // Shares a range among `count` lanes of a node from `lane`. Some may stay empty.
  void build_children(int level, int64_t i, Range range, int lane, int count) {
    if (count > 1 && range.size() > kLeaf) {
      const auto halves = range.halves(kLeaf);
      build_children(level, i, halves[0], lane, count / 2);
      return build_children(level, i, halves[1], lane + count / 2, count / 2);
    }
    Vec<T>*own = node(level, i), *low = own + 2, *high = low + dim_;
    const int64_t child = i * W + lane;
    set_child(own, lane, level ? build(level - 1, child, range, W) : build_leaf(child, range));
    const int count_below = level ? 1 : kLeafVectors;
    for (int64_t t = 0; t < dim_; ++t) {
      const Vec<T>* lows = (level ? node(level - 1, child) : leaf(child)) + (2 + t) * count_below;
      const Vec<T>* highs = level ? lows + dim_ : lows;
      for (int v = 0; v < count_below; ++v) {
        low[t][lane] = std::min(low[t][lane], min_lanes(lows[v]));
        high[t][lane] = std::max(high[t][lane], max_lanes(highs[v]));
      }
    }
  }

  // Spare places repeat the last point.
  Point build_leaf(int64_t i, Range range) {
    Vec<T>* own = leaf(i);
    std::fill_n(own, kLeafVectors, splat(kInfinity<T>));
    auto* rows = reinterpret_cast<Int<T>*>(own + kLeafVectors);
    T* coordinates = reinterpret_cast<T*>(own + 2 * kLeafVectors);
    for (int j = 0; j < kLeaf; ++j) {
      const int64_t row = rows[j] = order_[std::min(range.begin + j, range.end - 1)];
      for (int64_t t = 0; t < dim_; ++t) coordinates[t * kLeaf + j] = points_[row * dim_ + t];
    }
    return farthest<kLeafVectors>(own);
  }

  // `Dim` is the number of coordinates, or 0 for any.
  template <int Dim>
  Point update(int level, int64_t i, const T* sample) {
    const int64_t dim = Dim ? Dim : dim_;
    Vec<T>*own = node(level, i), bound{};
    for (int64_t t = 0; t < dim; ++t) {
      const Vec<T> at = splat(sample[t]);
      const Vec<T> gap = smaller(larger(at, own[2 + t]), own[2 + dim + t]) - at;
      bound = Math::fma(gap, gap, bound);
    }
    for (uint32_t near = lane_bits(bound < own[0]); near; near &= near - 1) {
      const int lane = __builtin_ctz(near);
      const int64_t child = i * W + lane;
      set_child(own, lane,
                level ? update<Dim>(level - 1, child, sample) : update_leaf<Dim>(child, sample));
    }
    return farthest<1>(own);
  }

  template <int Dim>
  GSL_INLINE Point update_leaf(int64_t i, const T* sample) {
    Vec<T>*own = leaf(i), sums[kLeafVectors] = {};
    for (int64_t t = 0; t < (Dim ? Dim : dim_); ++t) {
      GSL_UNROLL
      for (int v = 0; v < kLeafVectors; ++v) {
        const Vec<T> gap = own[(2 + t) * kLeafVectors + v] - sample[t];
        sums[v] = Math::fma(gap, gap, sums[v]);
      }
    }
    GSL_UNROLL
    for (int v = 0; v < kLeafVectors; ++v) own[v] = smaller(own[v], sums[v]);
    return farthest<kLeafVectors>(own);
  }

  const T* points_;
  const int64_t dim_;
  const int64_t* order_;
  int root_children_;
  std::vector<Buffer<Vec<T>>> levels_;  // from the leaves' parents up to the root
  Buffer<Vec<T>> leaves_;
};

// Fills `[next, end)` with the lowest rows of a cloud that are not among `[begin, next)`.
inline void take_unsampled(Range cloud, const int64_t* begin, int64_t* next, const int64_t* end) {
  std::vector<bool> taken(cloud.size());
  for (; begin < next; ++begin) taken[*begin - cloud.begin] = true;
  for (int64_t row = cloud.begin; next < end; ++row) {
    if (!taken[row - cloud.begin]) *next++ = row;
  }
}

template <class T>
void farthest_points(const FarthestJob& job, const Runtime& runtime) {
  using Clock = std::chrono::steady_clock;
  const T* points = static_cast<const T*>(job.points);
  std::vector<Range> ranges;
  for (int64_t i = 0; i < job.clouds; ++i) ranges.push_back({0, job.ptr[i], job.ptr[i + 1]});
  const auto finite = [](int64_t, int64_t) { return kFinitePoint; };
  const SpatialOrder<T> order({points, 1, job.ptr[job.clouds], job.dim}, ranges, finite, kLeaf,
                              runtime);

  struct Cloud {
    int64_t number, done;  // the samples written, of which the tree has yet to take the last
    std::unique_ptr<FarthestTree<T>> tree;
  };
  // Samples for a while, and returns true if that finished the cloud.
  const auto advance = [&](Cloud& cloud) {
    const Range range = ranges[cloud.number];
    int64_t *begin = job.out + job.out_ptr[cloud.number], *next = begin + cloud.done;
    const int64_t* end = job.out + job.out_ptr[cloud.number + 1];
    if (!cloud.tree)
      cloud.tree = std::make_unique<FarthestTree<T>>(points, job.dim, order.of(0), range);
    for (const auto stop = Clock::now() + std::chrono::milliseconds(50); next < end;) {
      const auto [distance, row] = cloud.tree->add(next[-1]);
      if (distance == 0) return take_unsampled(range, begin, next, end), true;  // all duplicates
      *next++ = row;
      cloud.done = next - begin;
      if (cloud.done % 32 == 0 && Clock::now() > stop) break;
    }
    return next == end;
  };

  // A cloud is one thread's work, in rounds, so that Ctrl-C is seen whichever thread has it.
  std::vector<Cloud> left;
  for (int64_t i = 0; i < job.clouds; ++i) {
    job.out[job.out_ptr[i]] = job.start[i];
    left.push_back({i, 1, nullptr});
  }
  while (!left.empty()) {
    parallel_for(runtime, runtime.threads, left.size(), [&](int64_t i, int) {
      if (advance(left[i])) left[i].tree.reset();
    });
    const auto finished = [](const Cloud& cloud) { return !cloud.tree; };
    left.erase(std::remove_if(left.begin(), left.end(), finished), left.end());
    if (runtime.poll && !left.empty()) runtime.poll();
  }
}

}  // namespace gsl::cpu::GSL_ISA
