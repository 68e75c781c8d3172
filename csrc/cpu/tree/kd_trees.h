// A k-d tree of keys for each graph and head, and the walk that every search of them shares.
//
// A group of nearby queries walks its tree together, and skips each box that no lane wants. What a
// lane wants is up to the *search*, a type with these members:
//
//   bool kNearestFirst
//       true if it wants less as it goes, so that the order of the boxes matters
//   IntVec<T> wants(Vec<T> bound, int32_t lowest)
//       the lanes that could use a key whose rank is `bound` and whose index is `lowest`
//   void take(const Vec<T>* ranks, int keys, KeyIds ids, uint32_t lanes)
//       is given the ranks of a leaf that `lanes` want
//
// No key in a box ranks above the box's bound, where NaN is above all. For l2 the bound is the
// exact score of the box's nearest point, since rounding is monotonic. Keys are scored by the exact
// scan's code, so results have its bits.
#pragma once

#include <optional>

#include "cpu/topk/parts/mask.h"
#include "cpu/topk/parts/scorer.h"
#include "cpu/tree/order.h"

namespace gsl::cpu::GSL_ISA {

// The queries and the keys of each graph of a job.
struct Graphs {
  std::vector<Range> queries, keys;
  double mean_keys = 0;  // in a query's span

  // A graph is a run of queries whose spans start together, so causal spans make one. There are
  // none if the keys of two graphs overlap.
  explicit Graphs(const SelectJob& job) {
    for (int64_t i = 0; i < job.queries; ++i) {
      if (keys.empty() || job.first(i) != keys.back().begin) {
        if (!keys.empty() && job.first(i) < keys.back().end) {
          keys.clear();
          return;
        }
        queries.push_back({0, i, i});
        keys.push_back({0, job.first(i), job.first(i)});
      }
      ++queries.back().end;
      keys.back().end = std::max(keys.back().end, job.last(i));
      mean_keys += job.last(i) - job.first(i);
    }
    mean_keys /= job.queries;
  }

  bool are_disjoint() const { return !keys.empty(); }
  bool are_square() const {
    const auto same = [](Range a, Range b) { return a.begin == b.begin && a.end == b.end; };
    return std::equal(queries.begin(), queries.end(), keys.begin(), same);
  }
};

// A few groups of nearby queries, and the number of their tree.
struct Task {
  Queries queries;
  int64_t tree;
};

template <class T>
class KdTrees {
  static constexpr int W = kLanes<T>;

 public:
  // True if boxes can bound the job's ranks. A mask must be the same for all of a head's queries.
  static bool serves(const SelectJob& job) {
    const bool l2 = job.pair == Pair::kL2;
    if (job.float_mask() && !(l2 && !job.row_scale && std::isnormal(T(job.scale)))) return false;
    return (l2 || job.pair == Pair::kDot) && job.dim >= 1 && job.queries <= 0x7FFFFFFF &&
           !job.key_bias && !job.mask.row_stride;
  }

  KdTrees(const SelectJob& job, const Graphs& graphs, const Runtime& runtime)
      : job_(job),
        runtime_(runtime),
        keys_{static_cast<const T*>(job.key), job.mask ? job.heads : job.key_heads, job.keys,
              job.dim, job.mask ? job.heads / job.key_heads : 1},
        mask_(read_mask(job)),
        shares_order_(graphs.are_square() && has_equal_sides(job)),
        order_(
            keys_, in_each_head(graphs.keys, keys_.heads),
            [this](int64_t head, int64_t row) { return key_kind(head, row); },
            shares_order_ ? kNearby : kLeaf, runtime),
        points_(keys_.heads * job.keys * job.dim),
        ids_(keys_.heads * job.keys),
        boxes_((keys_.heads * job.keys / kLeaf + 1) * 2 * box_size()),
        lowest_((keys_.heads * job.keys / kLeaf + 1) * 2),
        scorer_(job, points_.data()) {
    for (int64_t head = 0; head < keys_.heads; ++head) copy_keys(head);
    parallel_for(runtime, runtime.threads, keys_.heads * graphs.keys.size(), [&](int64_t i, int) {
      if (const Range root = order_.parts(i)[kFinitePoint]; root.size() > kLeaf) build(root);
    });
    list_tasks(graphs);
  }

  // Packs the panels that `walk` takes.
  const Scorer<T>& scorer() const { return scorer_; }

  // Shows `search` each key of a tree that it may want. Returns the work done, in keys scored.
  template <class Search>
  int64_t walk(int64_t tree, const Group<T>& group, const Vec<T>* panel, Search& search) const {
    Walk<Search> walk{*this, group, panel, search};
    const Parts& parts = order_.parts(tree);
    Vec<T> nan_if_odd{};
    for (int t = 0; t < job_.dim; ++t) nan_if_odd += panel[t] - panel[t];
    for (int t = 0; is_dot() && t < job_.dim; ++t) walk.query_term += panel[t] * panel[t];
    walk.query_term = half_with_margin(walk.query_term);
    walk.list(parts[kNaNPoint], splat(kNaN<T>));
    walk.list(parts[kInfinitePoint], nan_if_odd - kInfinity<T>);
    walk.subtree(parts[kFinitePoint], 0, group.live());
    return walk.work;
  }

  // Calls `run(task, thread)` on tasks that hold each query once.
  template <class Run>
  void for_each_task(Run run) const {
    parallel_for(runtime_, runtime_.threads, tasks_.size(),
                 [&](int64_t task, int thread) { run(tasks_[task], thread); });
  }

  // The mean of what `run` returns on a sample of tasks, each cut down to one group.
  template <class Run>
  double probe(Run run) const {
    const int64_t count = std::min<int64_t>(tasks_.size(), 12);
    std::atomic<int64_t> work{0};
    parallel_for(runtime_, runtime_.threads, count, [&](int64_t i, int thread) {
      const Task& task = tasks_[(2 * i + 1) * tasks_.size() / (2 * count)];
      work += run(Task{task.queries.part(0, W), task.tree}, thread);
    });
    return double(work) / count;
  }

 private:
  static constexpr int kNearby = std::max(W, 8);  // queries are ordered down to this many
  static constexpr int kWorkOfSplit = 12;         // bounding two boxes, in keys scored

  template <class Search>
  struct Walk {
    const KdTrees& trees;
    const Group<T>& group;
    const Vec<T>* panel;
    Search& search;
    Vec<T> query_term{};
    int64_t work = 0;

    GSL_INLINE uint32_t wanted(Vec<T> bound, int32_t lowest) const {
      return lane_bits(search.wants(bound, lowest) & (group.last > lowest)) & group.live();
    }

    __attribute__((noinline)) void leaf(const Range& range, int32_t lowest, uint32_t lanes) {
      Vec<T> ranks[kLeaf];
      const int64_t first = trees.flat(range, range.begin);
      const KeyIds ids{lowest, &trees.ids_[first]};
      const T* keys = &trees.points_[first * trees.job_.dim];
      const Block<T> block{panel, 0, 1, keys, int(range.size()), trees.job_.dim, ranks};
      trees.is_dot() ? score_tiles<1>(block, AddFeature<T, Pair::kDot>{})
                     : score_tiles<1>(block, AddFeature<T, Pair::kL2>{});
      for (int j = 0; trees.job_.float_mask() && j < range.size(); ++j) {
        const T mask = trees.mask_[trees.flat(range, ids[j])];
        ranks[j] = masked_rank(ranks[j], splat(T(trees.job_.scale)), splat(mask));
      }
      search.take(ranks, range.size(), ids, lanes);
      work += range.size();
    }

    // The nearer half goes first, or on a tie the one with the lower index.
    void subtree(const Range& range, int32_t lowest, uint32_t lanes) {
      if (range.size() <= kLeaf) return range.size() ? leaf(range, lowest, lanes) : void();
      const auto halves = range.halves(kLeaf);
      const int64_t box = trees.boxes_of(range);
      const int32_t* lowests = &trees.lowest_[box];
      const auto bounds = trees.bounds(box, panel, query_term);
      const T lead = sum_lanes(bounds[1] - bounds[0]);
      const int nearer =
          Search::kNearestFirst & ((lead > 0) | (!(lead < 0) & (lowests[1] < lowests[0])));
      work += kWorkOfSplit;
      for (const int i : {nearer, 1 - nearer}) {
        if (const uint32_t own = wanted(bounds[i], lowests[i])) subtree(halves[i], lowests[i], own);
      }
    }

    // Keys in ascending order that share one bound.
    void list(const Range& range, Vec<T> bound) {
      for (int64_t at = range.begin; at < range.end; at += kLeaf) {
        const int32_t lowest = trees.ids_[trees.flat(range, at)];
        const uint32_t lanes = wanted(bound, lowest);
        if (!lanes) return;
        leaf({range.head, at, std::min(at + kLeaf, range.end)}, lowest, lanes);
      }
    }
  };

  static std::vector<Range> in_each_head(const std::vector<Range>& ranges, int64_t heads) {
    std::vector<Range> all;
    for (int64_t head = 0; head < heads; ++head) {
      for (const Range& range : ranges) all.push_back({head, range.begin, range.end});
    }
    return all;
  }

  // Equal values count too, as when both sides were filtered or converted apart.
  static bool has_equal_sides(const SelectJob& job) {
    const size_t bytes = job.heads * job.queries * job.dim * sizeof(T);
    return job.is_self() || (job.heads == job.key_heads && job.queries == job.keys &&
                             std::memcmp(job.query, job.key, bytes) == 0);
  }

  // `[heads, keys]`: the mask as numbers to add.
  static Buffer<T> read_mask(const SelectJob& job) {
    Buffer<T> numbers(job.mask ? job.heads * job.keys : 0);
    for (int64_t head = 0; job.mask && head < job.heads; ++head) {
      Group<T> any_query;
      any_query.load(job, {head, 0, 1});
      for (int64_t first = 0; first < job.keys; first += kBlock) {
        Vec<T> block[kBlock];
        const int keys = std::min<int64_t>(kBlock, job.keys - first);
        load_mask(job, any_query, first, keys, block);
        for (int j = 0; j < keys; ++j) numbers[head * job.keys + first + j] = block[j][0];
      }
    }
    return numbers;
  }

  bool is_dot() const { return job_.pair == Pair::kDot; }
  int64_t flat(const Range& range, int64_t row) const { return range.head * job_.keys + row; }

  // Under l2 an infinite key scores -inf with every finite query. Any other odd key has no bound.
  PointKind key_kind(int64_t head, int64_t row) const {
    const T mask = job_.mask ? mask_[head * job_.keys + row] : 0;
    if (mask == -kInfinity<T>) return kMaskedPoint;
    const PointKind kind = point_kind(keys_.at(head, row), job_.dim);
    return !(mask < kInfinity<T>) || (is_dot() && kind != kFinitePoint) ? kNaNPoint : kind;
  }

  void copy_keys(int64_t head) {
    const int64_t dim = job_.dim;
    const T* from = keys_.at(head, 0);
    const int64_t* order = order_.of(head);
    T* to = &points_[head * job_.keys * dim];
    int32_t* ids = &ids_[head * job_.keys];
    parallel_ranges(runtime_, job_.keys, 4 + dim, [=](int64_t begin, int64_t end) {
      std::copy(order + begin, order + end, ids + begin);
      for (int64_t t = 0; t < dim; ++t) {
        for (int64_t i = begin; i < end; ++i) to[i * dim + t] = from[order[i] * dim + t];
      }
    });
  }

  // An inner product is ½‖q‖² + ½‖k‖² - ½‖q - k‖². This gives either of the first two terms from
  // its squared norm, enlarged to cover the rounding of all three and of the product itself.
  template <class V>
  V half_with_margin(V squared_norm) const {
    using Limits = std::numeric_limits<T>;
    const T steps = job_.dim + 4;
    return squared_norm * (T(0.5) + steps * Limits::epsilon()) + steps * Limits::min();
  }

  // A box is its keys' least coordinates, their greatest, and their greatest *key term*: the part
  // of a rank that depends on the key alone.
  int64_t box_size() const { return 2 * job_.dim + 1; }
  // The first of the boxes of a range's halves. No two ranges' middles are less than a leaf apart.
  int64_t boxes_of(const Range& range) const {
    return flat(range, range.halves(kLeaf)[0].end) / kLeaf * 2;
  }

  T key_term(const Range& range, int64_t at) const {
    if (!is_dot()) return job_.mask ? mask_[flat(range, ids_[at])] : 0;
    const T* point = &points_[at * job_.dim];
    return half_with_margin(std::inner_product(point, point + job_.dim, point, T(0)));
  }

  // Fills the boxes of a range's halves, and all those below them.
  void build(const Range& range) {
    const int64_t dim = job_.dim;
    int64_t own = boxes_of(range);
    for (const Range& half : range.halves(kLeaf)) {
      T *low = &boxes_[own * box_size()], *high = low + dim;
      int32_t& lowest = lowest_[own++] = job_.keys;
      std::fill_n(low, dim, kInfinity<T>);
      std::fill_n(high, dim + 1, -kInfinity<T>);
      const auto cover = [&](const T* from, const T* to, T term, int32_t id) {
        for (int t = 0; t < dim; ++t) {
          low[t] = std::min(low[t], from[t]);
          high[t] = std::max(high[t], to[t]);
        }
        high[dim] = std::max(high[dim], term);
        lowest = std::min(lowest, id);
      };
      if (half.size() <= kLeaf) {
        for (int64_t at = flat(half, half.begin); at < flat(half, half.end); ++at)
          cover(&points_[at * dim], &points_[at * dim], key_term(half, at), ids_[at]);
        continue;
      }
      build(half);
      for (const int64_t below : {boxes_of(half), boxes_of(half) + 1}) {
        const T* box = &boxes_[below * box_size()];
        cover(box, box + dim, box[2 * dim], lowest_[below]);
      }
    }
  }

  // The bounds of two boxes from `first`.
  GSL_INLINE std::array<Vec<T>, 2> bounds(int64_t first, const Vec<T>* panel,
                                          Vec<T> query_term) const {
    const int64_t dim = job_.dim;
    const T* boxes[2] = {&boxes_[first * box_size()], &boxes_[(first + 1) * box_size()]};
    const auto add = [&](Vec<T> sum, const T* box, int64_t t) __attribute__((always_inline)) {
      const Vec<T> nearest = smaller(larger(panel[t], splat(box[t])), splat(box[dim + t]));
      return add_feature<Pair::kL2, Math>(sum, panel[t], nearest, sum);
    };
    const auto rank = [&](Vec<T> sum, const T* box) __attribute__((always_inline)) {
      const Vec<T> term = splat(box[2 * dim]);
      if (!is_dot()) return job_.float_mask() ? masked_rank(sum, splat(T(job_.scale)), term) : sum;
      const Vec<T> bound = sum * T(0.5) + (term + query_term);
      return bound + (bound - bound);  // NaN if a term overflowed
    };
    Vec<T> sum{}, other{};
    for (int64_t t = 0; t < dim; ++t) sum = add(sum, boxes[0], t), other = add(other, boxes[1], t);
    return {rank(sum, boxes[0]), rank(other, boxes[1])};
  }

  void list_tasks(const Graphs& graphs) {
    const int64_t count = graphs.queries.size(), heads_per_tree = job_.heads / keys_.heads;
    if (!shares_order_) {
      const Points<T> queries{static_cast<const T*>(job_.query), job_.heads, job_.queries,
                              job_.dim};
      const auto kind = [&](int64_t head, int64_t row) {
        return point_kind(queries.at(head, row), job_.dim);
      };
      // Queries that lie among the same few keys walk alike, in whatever order.
      const int64_t nearby = std::max<int64_t>(kNearby, job_.queries / job_.keys);
      query_order_.emplace(queries, in_each_head(graphs.queries, job_.heads), kind, nearby,
                           runtime_);
    }
    const SpatialOrder<T>& order = shares_order_ ? order_ : *query_order_;
    for (int64_t i = 0; i < job_.heads * count; ++i) {
      const int64_t head = i / count, tree = head / heads_per_tree * count + i % count;
      for (const Range& part : order.parts(i)) {
        const Queries queries{head, part.begin, part.end, order.of(head)};
        for (int64_t at = 0; at < queries.size(); at += 4 * W)
          tasks_.push_back({queries.part(at, 4 * W), tree});
      }
    }
  }

  const SelectJob& job_;
  const Runtime& runtime_;
  const Points<T> keys_;  // a mask may differ between heads, so under one no two share a tree
  const Buffer<T> mask_;
  const bool shares_order_;  // whether the queries are the keys
  const SpatialOrder<T> order_;
  std::optional<SpatialOrder<T>> query_order_;
  Buffer<T> points_;  // the keys, in `order_`
  Buffer<int32_t> ids_;
  Buffer<T> boxes_;
  Buffer<int32_t> lowest_;  // the lowest index of a key in each box
  const ExactScorer<T> scorer_;
  std::vector<Task> tasks_;
};

}  // namespace gsl::cpu::GSL_ISA
