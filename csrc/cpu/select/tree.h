// l2 in few dimensions: a k-d tree over each graph's keys, which a group of nearby queries walks
// together, skipping the boxes that no lane can gain from.
//
// A box's bound is the exact score of its point nearest to the query. Rounding is monotonic, so no
// key inside scores higher, and the result has the bits of the full sweep.
#pragma once

#include <optional>
#include <tuple>
#include <vector>

#include "cpu/select/sweep.h"

namespace gsl::cpu::GSL_ISA {

constexpr int kTreeDims = 8;
constexpr int kLeaf = 32;

// Rows `[begin, end)` of one head.
struct Span {
  int64_t head, begin, end;

  int64_t size() const { return end - begin; }
  // Halves meet at a multiple of `unit` from the start, so that all leaves but the last are full.
  int64_t middle(int64_t unit) const { return begin + ceil_div(ceil_div(size(), unit), 2) * unit; }
};

// Orders the rows of each span so that each half, at every level, is compact.
template <class T>
class SpatialOrder {
 public:
  SpatialOrder(const void* points, int64_t heads, int64_t rows, int64_t dim, int64_t smallest,
               std::vector<Span> spans, const Runtime& runtime)
      : points_(static_cast<const T*>(points)),
        rows_(rows),
        dim_(dim),
        smallest_(smallest),
        order_(heads * rows) {
    for (int64_t head = 0; head < heads; ++head) std::iota(of(head), of(head) + rows, 0);
    while (int64_t(spans.size()) < 2 * runtime.threads && spans[0].size() > 1024) {
      std::vector<Span> halves(2 * spans.size());
      parallel_for(runtime, runtime.threads, spans.size(), [&](int64_t i, int) {
        std::tie(halves[2 * i], halves[2 * i + 1]) = split(spans[i]);
      });
      spans = std::move(halves);
    }
    parallel_for(runtime, runtime.threads, spans.size(), [&](int64_t i, int) { sort(spans[i]); });
  }

  int64_t* of(int64_t head) const { return &order_[head * rows_]; }

 private:
  void sort(Span span) {
    if (span.size() <= smallest_) {
      for (int64_t i = span.begin; i < span.end; ++i) of(span.head)[i] &= kRow;
      return;
    }
    const auto [low, high] = split(span);
    sort(low);
    sort(high);
  }

  // Splits along the widest dimension of a sample. A row's coordinate rides above its number, so
  // that one integer comparison orders by both.
  std::pair<Span, Span> split(Span span) {
    if (span.size() <= smallest_) return {span, {span.head, span.end, span.end}};
    int64_t* order = of(span.head);
    const T* points = points_ + span.head * rows_ * dim_;
    const int64_t stride = std::max<int64_t>(1, span.size() / 24);
    const auto point = [&](int64_t i) { return points + (order[i] & kRow) * dim_; };
    int widest = 0;
    T width = 0;
    for (int t = 0; t < dim_; ++t) {
      T sum = 0, squares = 0, count = 0;
      for (int64_t i = span.begin; i < span.end; i += stride, ++count) {
        const T gap = point(i)[t] - point(span.begin)[t];
        sum += gap, squares += gap * gap;
      }
      if (const T spread = squares - sum * sum / count; spread > width) width = spread, widest = t;
    }
    for (int64_t i = span.begin; i < span.end; ++i) {
      const float coordinate = point(i)[widest];
      uint32_t bits;
      std::memcpy(&bits, &coordinate, 4);
      order[i] = int64_t(to_ordered<32>(bits)) << 31 | (order[i] & kRow);
    }
    const int64_t middle = span.middle(span.size() > kLeaf ? kLeaf : smallest_);
    partition_at(order + span.begin, order + middle, order + span.end);
    return {{span.head, span.begin, middle}, {span.head, middle, span.end}};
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

template <class T>
class Forest {
  static constexpr int W = kLanes<T>;

 public:
  // Runs the job and returns true, if trees apply to it and are likely to pay.
  static bool try_select(const SelectJob& job, const Runtime& runtime, double mean_keys) {
    if (job.pair != Pair::kL2 || job.dim < 1 || job.dim > kTreeDims || job.mask || job.key_bias ||
        job.queries > 0x7FFFFFFF) {
      return false;
    }
    const double enough = (500 + 12.0 * job.k) * std::max(1.0, std::exp2((job.dim - 3) * 0.6));
    if (mean_keys < enough ||
        mean_keys * job.queries * job.heads < enough * job.keys * job.key_heads)
      return false;
    std::vector<Span> queries, keys;  // of each graph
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
    if (std::count_if(key, key + numbers, [](T x) { return x - x != 0; }))
      return false;  // not finite
    Forest(job, runtime, keys).search(queries, keys);
    return true;
  }

 private:
  struct Box {
    T low[kTreeDims], high[kTreeDims];
    int32_t lowest;  // index of a key inside
  };

  static std::vector<Span> in_each_head(const std::vector<Span>& spans, int64_t heads) {
    std::vector<Span> all;
    for (int64_t head = 0; head < heads; ++head) {
      for (const Span& span : spans) all.push_back({head, span.begin, span.end});
    }
    return all;
  }

  Forest(const SelectJob& job, const Runtime& runtime, const std::vector<Span>& graphs)
      : job_(job),
        runtime_(runtime),
        order_(job.key, job.key_heads, job.keys, job.dim, job.is_self() ? std::max(W, 8) : kLeaf,
               in_each_head(graphs, job.key_heads), runtime),
        points_(job.key_heads * job.keys * job.dim),
        ids_(job.key_heads * job.keys),
        boxes_(2 * (job.key_heads * job.keys / kLeaf + 1)),
        scorer_(job, points_.data()) {
    const std::vector<Span> trees = in_each_head(graphs, job.key_heads);
    parallel_for(runtime, runtime.threads, trees.size(), [&](int64_t i, int) { build(trees[i]); });
  }

  int64_t flat(const Span& span, int64_t row) const { return span.head * job_.keys + row; }

  // The boxes of a span's two halves. No two spans' middles are less than a leaf apart.
  Box* halves(const Span& span) const {
    return &boxes_[flat(span, span.middle(kLeaf)) / kLeaf * 2];
  }

  Box build(const Span& span) {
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
    if (span.size() <= kLeaf) {
      for (int64_t i = span.begin; i < span.end; ++i) {
        const int32_t id = ids_[flat(span, i)] = order_.of(span.head)[i];
        const T* point = static_cast<const T*>(job_.key) + flat(span, id) * dim;
        for (int t = 0; t < dim; ++t) points_[flat(span, i) * dim + t] = point[t];
        cover(point, point, id);
      }
      return box;
    }
    Box* half = halves(span);
    half[0] = build({span.head, span.begin, span.middle(kLeaf)});
    half[1] = build({span.head, span.middle(kLeaf), span.end});
    for (int i = 0; i < 2; ++i) cover(half[i].low, half[i].high, half[i].lowest);
    return box;
  }

  void search(const std::vector<Span>& queries, const std::vector<Span>& keys) {
    const std::vector<Span> all = in_each_head(queries, job_.heads);
    std::optional<SpatialOrder<T>> own;
    const auto same = [](Span a, Span b) { return a.begin == b.begin && a.end == b.end; };
    if (!job_.is_self() || !std::equal(queries.begin(), queries.end(), keys.begin(), same)) {
      own.emplace(job_.query, job_.heads, job_.queries, job_.dim, std::max(W, 8), all, runtime_);
    }
    std::vector<std::pair<Queries, Span>> tasks;
    for (size_t i = 0; i < all.size(); ++i) {
      const int64_t head = all[i].head;
      const Queries graph{head, all[i].begin, all[i].end, (own ? *own : order_).of(head)};
      const Span root{job_.key_head(head), keys[i % keys.size()].begin, keys[i % keys.size()].end};
      for (int64_t at = 0; at < graph.size(); at += 4 * W)
        tasks.push_back({graph.part(at, 4 * W), root});
    }
    std::vector<Sweep<T>> sweeps(runtime_.threads);
    parallel_for(runtime_, runtime_.threads, tasks.size(), [&](int64_t task, int thread) {
      Sweep<T>& sweep = sweeps[thread];
      sweep.load(scorer_, tasks[task].first);
      for (int g = 0; g < sweep.size(); ++g) {
        walk(tasks[task].second, 0, sweep.group(g), sweep.panel(g), sweep.best(g));
      }
      sweep.finish();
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

  void walk(const Span& span, int32_t lowest, const Group<T>& group, const Vec<T>* panel,
            Best<T>& best) const {
    const uint32_t live = group.live();
    if (span.size() <= kLeaf) {
      if (span.size() == 0) return;
      Vec<T> scores[kLeaf];
      const KeyIds ids{lowest, &ids_[flat(span, span.begin)]};
      scorer_.score(panel, 1, flat(span, span.begin), span.size(), scores);
      if (!job_.exclude_self) return best.offer(scores, span.size(), ids, live);
      return best.offer(scores, span.size(), ids, live,
                        [&](int j) { return lane_bits(group.self != ids.ids[j]); });
    }
    const Box* half = halves(span);
    const Span spans[2] = {{span.head, span.begin, span.middle(kLeaf)},
                           {span.head, span.middle(kLeaf), span.end}};
    const Vec<T> bounds[2] = {bound(half[0], panel), bound(half[1], panel)};
    const int nearer = sum_lanes(bounds[1] - bounds[0]) > 0;
    for (const int i : {nearer, 1 - nearer}) {
      if (beats(bounds[i], best.bar(half[i].lowest)) & live)
        walk(spans[i], half[i].lowest, group, panel, best);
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
