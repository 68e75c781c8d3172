// The tree route, for l2 in few dimensions: rank = -‖query[i] - key[j]‖².
//
// A group of nearby queries walks a k-d tree of its graph's keys together, and skips each box that
// can improve no lane's list.
//
// A box's bound is the exact score of its point nearest to the query. Rounding is monotonic, so no
// key inside scores higher, and the result has the bits of the exact scan.
#pragma once

#include <array>
#include <optional>
#include <vector>

#include "cpu/topk/parts/scan.h"

namespace gsl::cpu::GSL_ISA {

constexpr int kTreeDims = 8;
constexpr int kLeaf = 32;

// A tree skips fewer boxes as k and the dimension grow, so it then needs more points.
template <class T>
bool tree_pays(const Tuning<T>& tuning) {
  const SelectJob& job = tuning.job;
  if (job.pair != Pair::kL2 || job.dim < 1 || job.dim > kTreeDims) return false;
  const double enough = (500 + 12.0 * job.k) * std::max(1.0, std::exp2((job.dim - 3) * 0.6));
  return !job.mask && !job.key_bias && tuning.mean_keys >= enough && tuning.reuses_keys(enough);
}

// Rows `[begin, end)` of one head.
struct Range {
  int64_t head, begin, end;

  int64_t size() const { return end - begin; }
  // Halves meet at a multiple of `unit` from the start, so that all leaves but the last are full.
  std::array<Range, 2> halves(int64_t unit) const {
    const int64_t middle = begin + ceil_div(ceil_div(size(), unit), 2) * unit;
    return {Range{head, begin, middle}, Range{head, middle, end}};
  }
};

// Orders the rows of each range so that each half, at every level, is compact.
template <class T>
class SpatialOrder {
 public:
  SpatialOrder(const void* points, int64_t heads, int64_t rows, int64_t dim, int64_t smallest,
               std::vector<Range> ranges, const Runtime& runtime)
      : points_(static_cast<const T*>(points)),
        rows_(rows),
        dim_(dim),
        smallest_(smallest),
        order_(heads * rows) {
    for (int64_t head = 0; head < heads; ++head) std::iota(of(head), of(head) + rows, 0);
    while (int64_t(ranges.size()) < 2 * runtime.threads && ranges[0].size() > 1024) {
      std::vector<Range> halves(2 * ranges.size());
      parallel_for(runtime, runtime.threads, ranges.size(), [&](int64_t i, int) {
        std::copy_n(split(ranges[i]).begin(), 2, &halves[2 * i]);
      });
      ranges = std::move(halves);
    }
    parallel_for(runtime, runtime.threads, ranges.size(), [&](int64_t i, int) { sort(ranges[i]); });
  }

  int64_t* of(int64_t head) const { return &order_[head * rows_]; }

 private:
  void sort(Range range) {
    if (range.size() <= smallest_) {
      for (int64_t i = range.begin; i < range.end; ++i) of(range.head)[i] &= kRow;
      return;
    }
    for (const Range half : split(range)) sort(half);
  }

  // Splits along the widest dimension of a sample. A row's coordinate is packed into the bits
  // above its number, so that one integer comparison orders by both.
  std::array<Range, 2> split(Range range) {
    if (range.size() <= smallest_) return {range, Range{range.head, range.end, range.end}};
    int64_t* order = of(range.head);
    const T* points = points_ + range.head * rows_ * dim_;
    const int64_t stride = std::max<int64_t>(1, range.size() / 24);
    const auto point = [&](int64_t i) { return points + (order[i] & kRow) * dim_; };
    int widest = 0;
    T width = 0;
    for (int t = 0; t < dim_; ++t) {
      T sum = 0, squares = 0, count = 0;
      for (int64_t i = range.begin; i < range.end; i += stride, ++count) {
        const T gap = point(i)[t] - point(range.begin)[t];
        sum += gap, squares += gap * gap;
      }
      if (const T spread = squares - sum * sum / count; spread > width) width = spread, widest = t;
    }
    for (int64_t i = range.begin; i < range.end; ++i) {
      const auto bits = bit_cast<uint32_t>(float(point(i)[widest]));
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
      for (int64_t* at = begin; at < c; ++at) {
        const int64_t value = *at;
        *at = *boundary;
        *boundary = value;
        boundary += value < pivot;
      }
      std::swap(*boundary, *c);
      boundary < nth ? begin = boundary + 1 : end = boundary;
    }
  }

  static constexpr int64_t kRow = 0x7FFFFFFF;
  const T* points_;
  int64_t rows_, dim_, smallest_;
  Buffer<int64_t> order_;
};

// One tree for each graph and key head.
template <class T>
class Forest {
  static constexpr int W = kLanes<T>;

 public:
  // Returns false, having done nothing, if spans overlap or a key is not finite.
  static bool search_trees(const SelectJob& job, const Runtime& runtime) {
    if (job.queries > 0x7FFFFFFF) return false;
    std::vector<Range> queries, keys;  // of each graph
    for (int64_t i = 0; i < job.queries; ++i) {
      if (keys.empty() || job.first(i) != keys.back().begin || job.last(i) != keys.back().end) {
        if (!keys.empty() && job.first(i) < keys.back().end) return false;  // causal
        queries.push_back({0, i, i});
        keys.push_back({0, job.first(i), job.last(i)});
      }
      ++queries.back().end;
    }
    const T* key = static_cast<const T*>(job.key);
    const int64_t numbers = job.key_heads * job.keys * job.dim;
    if (!all_within(key, numbers, std::numeric_limits<T>::max())) return false;
    job.record(Route::kTree);
    Forest(job, runtime, keys).search(queries, keys);
    return true;
  }

 private:
  struct Box {
    T low[kTreeDims], high[kTreeDims];
    int32_t lowest;  // the lowest index of a key inside
  };

  static std::vector<Range> in_each_head(const std::vector<Range>& ranges, int64_t heads) {
    std::vector<Range> all;
    for (int64_t head = 0; head < heads; ++head) {
      for (const Range& range : ranges) all.push_back({head, range.begin, range.end});
    }
    return all;
  }

  Forest(const SelectJob& job, const Runtime& runtime, const std::vector<Range>& graphs)
      : job_(job),
        runtime_(runtime),
        order_(job.key, job.key_heads, job.keys, job.dim, job.is_self() ? std::max(W, 8) : kLeaf,
               in_each_head(graphs, job.key_heads), runtime),
        points_(job.key_heads * job.keys * job.dim),
        ids_(job.key_heads * job.keys),
        boxes_(2 * (job.key_heads * job.keys / kLeaf + 1)),
        scorer_(job, points_.data()) {
    const std::vector<Range> trees = in_each_head(graphs, job.key_heads);
    parallel_for(runtime, runtime.threads, trees.size(), [&](int64_t i, int) { build(trees[i]); });
  }

  int64_t flat(const Range& range, int64_t row) const { return range.head * job_.keys + row; }

  // The boxes of a range's two halves. No two ranges' middles are less than a leaf apart.
  Box* boxes_of(const Range& range) const {
    return &boxes_[flat(range, range.halves(kLeaf)[0].end) / kLeaf * 2];
  }

  Box build(const Range& range) {
    const int64_t dim = job_.dim;
    Box box;
    std::fill_n(box.low, kTreeDims, kInfinity<T>);
    std::fill_n(box.high, kTreeDims, -kInfinity<T>);
    box.lowest = job_.keys;
    const auto cover = [&](const T* low, const T* high, int32_t lowest) {
      for (int t = 0; t < dim; ++t) {
        box.low[t] = std::min(box.low[t], low[t]);
        box.high[t] = std::max(box.high[t], high[t]);
      }
      box.lowest = std::min(box.lowest, lowest);
    };
    if (range.size() <= kLeaf) {
      for (int64_t i = range.begin; i < range.end; ++i) {
        const int32_t id = ids_[flat(range, i)] = order_.of(range.head)[i];
        const T* point = static_cast<const T*>(job_.key) + flat(range, id) * dim;
        for (int t = 0; t < dim; ++t) points_[flat(range, i) * dim + t] = point[t];
        cover(point, point, id);
      }
      return box;
    }
    Box* half = boxes_of(range);
    for (int i = 0; i < 2; ++i) half[i] = build(range.halves(kLeaf)[i]);
    for (int i = 0; i < 2; ++i) cover(half[i].low, half[i].high, half[i].lowest);
    return box;
  }

  void search(const std::vector<Range>& queries, const std::vector<Range>& keys) {
    const std::vector<Range> all = in_each_head(queries, job_.heads);
    std::optional<SpatialOrder<T>> own;
    const auto same = [](Range a, Range b) { return a.begin == b.begin && a.end == b.end; };
    if (!job_.is_self() || !std::equal(queries.begin(), queries.end(), keys.begin(), same)) {
      own.emplace(job_.query, job_.heads, job_.queries, job_.dim, std::max(W, 8), all, runtime_);
    }
    std::vector<std::pair<Queries, Range>> tasks;
    for (size_t i = 0; i < all.size(); ++i) {
      const int64_t head = all[i].head;
      const Queries graph{head, all[i].begin, all[i].end, (own ? *own : order_).of(head)};
      const Range root{job_.key_head(head), keys[i % keys.size()].begin, keys[i % keys.size()].end};
      for (int64_t at = 0; at < graph.size(); at += 4 * W)
        tasks.push_back({graph.part(at, 4 * W), root});
    }
    std::vector<Scan<T>> scans(runtime_.threads);
    parallel_for(runtime_, runtime_.threads, tasks.size(), [&](int64_t task, int thread) {
      Scan<T>& scan = scans[thread];
      scan.load(scorer_, tasks[task].first);
      for (int g = 0; g < scan.size(); ++g) {
        walk(tasks[task].second, 0, scan.group(g), scan.panel(g), scan.best(g));
      }
      scan.finish();
    });
  }

  GSL_INLINE Vec<T> bound(const Box& box, const Vec<T>* panel) const {
    Vec<T> sum{};
    for (int t = 0; t < job_.dim; ++t) {
      const Vec<T> nearest = smaller(larger(panel[t], splat(box.low[t])), splat(box.high[t]));
      sum = add_feature<Pair::kL2, Math>(sum, panel[t], nearest, sum);
    }
    return sum;
  }

  // Offers the group the keys of a subtree, the nearer half first.
  void walk(const Range& range, int32_t lowest, const Group<T>& group, const Vec<T>* panel,
            Best<T>& best) const {
    const uint32_t live = group.live();
    if (range.size() <= kLeaf) {
      if (range.size() == 0) return;
      Vec<T> scores[kLeaf];
      const KeyIds ids{lowest, &ids_[flat(range, range.begin)]};
      scorer_.score(panel, 1, flat(range, range.begin), range.size(), scores);
      const auto ranks = [&scores](int j) -> const Vec<T>& { return scores[j]; };
      if (!job_.exclude_self) return best.offer(ranks, range.size(), ids, live);
      return best.offer(ranks, range.size(), ids, live,
                        [&](int j) { return lane_bits(group.self != ids.ids[j]); });
    }
    const Box* half = boxes_of(range);
    const auto ranges = range.halves(kLeaf);
    const Vec<T> bounds[2] = {bound(half[0], panel), bound(half[1], panel)};
    const int nearer = sum_lanes(bounds[1] - bounds[0]) > 0;
    for (const int i : {nearer, 1 - nearer}) {
      if (beats(bounds[i], best.bar(half[i].lowest)) & live)
        walk(ranges[i], half[i].lowest, group, panel, best);
    }
  }

  const SelectJob& job_;
  const Runtime& runtime_;
  const SpatialOrder<T> order_;
  Buffer<T> points_;  // the keys, in `order_`
  Buffer<int32_t> ids_;
  Buffer<Box> boxes_;
  const ExactScorer<T> scorer_;
};

}  // namespace gsl::cpu::GSL_ISA
