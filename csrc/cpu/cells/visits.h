// Queries visit cells of keys. Sketches screen each pair, and those that pass are scored in full.
//
// A query first visits its home cell, and then the *near* cells: those whose border with its home
// is within reach. An exact search goes on to each other cell that a bound cannot rule out.
//
// With a the home's centre and c the other cell's, f(x) = x·c - x·a changes by at most ‖c - a‖
// for each unit of distance. So no key is nearer to q than (min f(key) - f(q)) / ‖c - a‖.
#pragma once

#include <vector>

#include "cpu/cells/offers.h"

namespace gsl::cpu::GSL_ISA::cells {

template <class T>
class Visits {
 public:
  Visits(const NeighboursJob& job, BestLists& lists, const Runtime& runtime)
      : job_(job),
        lists_(lists),
        runtime_(runtime),
        queries_(job.queries.sketch, job.width),
        keys_(job.keys.sketch, job.width),
        centres_(job.centres, job.width),
        query_halves_(queries_.half_squares(job.queries.ptr[job.cells], runtime)),
        key_halves_(keys_.half_squares(job.keys.ptr[job.cells], runtime)),
        centre_halves_(centres_.half_squares(job.cells, runtime)),
        margin_(sketch_margin(job.select.dim, job.width)) {}

  void run() {
    in_round(Round::kHome);
    in_round(Round::kNear);
    if (!job_.exact) return;
    find_extents();
    in_round(Round::kUnproven);
  }

 private:
  enum class Round { kHome, kNear, kUnproven };
  static constexpr int kPiece = 4 * kBlock;  // keys of a cell whose distances are held at once

  // What one thread reuses from task to task.
  struct Scratch {
    std::vector<std::vector<uint16_t>> visitors;  // of each cell, counted from the task's first
    std::vector<int32_t> candidates, borders;
    std::vector<float> gaps;
    Chosen chosen;
    Lanes lanes;
  };

  // A task is a run of queries in the order of their homes: long, so that many share each visit.
  void in_round(Round round) {
    const int64_t count = job_.queries.ptr[job_.cells], most = job_.exact ? 1024 : 4096;
    const int64_t piece = std::clamp<int64_t>(count / (16 * runtime_.threads), 256, most);
    std::vector<Scratch> scratches(runtime_.threads);
    parallel_for(runtime_, runtime_.threads, ceil_div(count, piece), [&](int64_t task, int thread) {
      Scratch& own = scratches[thread];
      const int64_t first = task * piece;
      own.visitors.resize(job_.cells);
      for_cells(job_.queries.ptr, job_.cells, first, first + piece,
                [&](int64_t home, int64_t begin, int64_t end) {
                  if (round != Round::kHome) return choose(round, home, begin, end, first, own);
                  for (int64_t i = begin; i < end; ++i) own.visitors[home].push_back(i - first);
                });
      const bool mutual = job_.symmetric && round == Round::kNear;
      Offers<T> offers(job_.select, lists_, job_.keys.order, mutual);
      for (int64_t cell = 0; cell < job_.cells; ++cell) {
        if (!own.visitors[cell].empty()) visit(cell, first, mutual, own, offers);
        own.visitors[cell].clear();
      }
      offers.flush();
    });
  }

  // Lists the cells that a home's queries may visit in this round, with their distances from
  // it. f(q) at or above a cell's border makes it near.
  void list_candidates(Round round, int64_t home, Scratch& own) const {
    own.candidates.clear(), own.borders.clear(), own.gaps.clear();
    const float spacing = job_.spacing[home], horizon = job_.horizon * spacing;
    for (int64_t cell = 0; cell < job_.cells; ++cell) {
      Ints product{};
      along_row<int32_t>(centres_.words, [&](int64_t, auto get, auto) {
        product = add_int16_products(product, get(centres_[home]), get(centres_[cell]));
      });
      const int32_t half = centre_halves_[home] + centre_halves_[cell] - sum_lanes(product);
      const float square = 2.0f * (half + 1);  // halves are rounded down
      const bool within = square <= horizon * horizon;
      if (cell == home || (round == Round::kNear && !within)) continue;
      const double border =
          centre_halves_[cell] - centre_halves_[home] - job_.reach * spacing * std::sqrt(square);
      own.candidates.push_back(cell);
      own.borders.push_back(within ? std::max<double>(border, -kFarthest) : kFarthest);
      own.gaps.push_back(std::sqrt(square) * 1.00001f);
    }
  }

  // Adds the queries in the places `[begin, end)`, of one home, to the visitors of other cells.
  void choose(Round round, int64_t home, int64_t begin, int64_t end, int64_t task_first,
              Scratch& own) const {
    list_candidates(round, home, own);
    const int64_t count = own.candidates.size();
    const Sketches candidates = own.chosen.copy(centres_, own.candidates.data(), count);
    Lanes& lanes = own.lanes;
    Ints products[kTileGroups * kBlock], at_home[kTileGroups];
    Vec<float> distances[kTileGroups];
    for (int64_t at = begin; at < end; at += kTile) {
      lanes.load(queries_, std::min<int64_t>(kTile, end - at), [&](int i) { return at + i; });
      lanes.multiply(centres_, home, 1, products);
      for (int g = 0; g < lanes.groups; ++g) {
        at_home[g] = products[g * kBlock];
        distances[g] = farthest(lanes, g);
      }
      for (int64_t first = 0; first < count; first += kBlock) {
        const int some = std::min<int64_t>(kBlock, count - first);
        lanes.multiply(candidates, first, some, products);
        for (int g = 0; g < lanes.groups; ++g) {
          const auto f = [&](int j) { return products[g * kBlock + j] - at_home[g]; };
          const int32_t *cells = &own.candidates[first], *borders = &own.borders[first];
          const auto add = [&](int j, int lane) {
            own.visitors[cells[j]].push_back(lanes.rows[g * W + lane] - task_first);
          };
          if (round == Round::kNear) {
            for_lanes(some, lanes.live(g), [&](int j) { return f(j) >= borders[j]; }, add);
            continue;
          }
          const auto unproven = [&](int j) {
            const Ints rise = extents_[cells[j] * job_.cells + home] - f(j);
            const Vec<float> allowed = distances[g] * own.gaps[first + j];
            return (f(j) < borders[j]) & (__builtin_convertvector(rise, Vec<float>) <= allowed);
          };
          for_lanes(some, lanes.live(g), unproven, add);
        }
      }
    }
  }

  // For each cell c and each home a: the least f over the keys of c.
  void find_extents() {
    const int64_t cells = job_.cells;
    extents_.reserve(cells * cells);
    parallel_for(runtime_, runtime_.threads, cells, [&](int64_t cell, int) {
      Lanes lanes;
      Ints products[kTileGroups * kBlock], own[kTileGroups];
      std::vector<Ints> least(cells, splat(int32_t(2 * kRadius * kRadius)));
      for (int64_t at = job_.keys.ptr[cell], end = job_.keys.ptr[cell + 1]; at < end; at += kTile) {
        lanes.load(keys_, std::min<int64_t>(kTile, end - at), [&](int i) { return at + i; });
        lanes.multiply(centres_, cell, 1, products);
        for (int g = 0; g < lanes.groups; ++g) own[g] = products[g * kBlock];
        for (int64_t first = 0; first < cells; first += kBlock) {
          const int some = std::min<int64_t>(kBlock, cells - first);
          lanes.multiply(centres_, first, some, products);
          for (int g = 0; g < lanes.groups; ++g) {
            for (int j = 0; j < some; ++j) {
              least[first + j] = smaller(least[first + j], own[g] - products[g * kBlock + j]);
            }
          }
        }
      }
      for (int64_t home = 0; home < cells; ++home) {
        extents_[cell * cells + home] = -max_lanes(-least[home]);
      }
    });
  }

  // Screens a cell's keys for its visitors. `mutual` also passes the pairs that a key may want.
  void visit(int64_t cell, int64_t task_first, bool mutual, Scratch& own, Offers<T>& offers) const {
    const std::vector<uint16_t>& visitors = own.visitors[cell];
    const int64_t count = visitors.size(), end = job_.keys.ptr[cell + 1];
    Lanes& lanes = own.lanes;
    for (int64_t first = job_.keys.ptr[cell]; first < end; first += kPiece) {
      const int keys = std::min<int64_t>(kPiece, end - first);
      const int32_t* halves = &key_halves_[first];
      int32_t key_limits[kPiece + W];
      for (int j = 0; j < keys; j += W) {
        const auto place = [&](int lane) { return first + std::min(j + lane, keys - 1); };
        store(key_limits + j, mutual ? limit(farthest(place)) : splat(-2));
      }
      const int32_t* ids = job_.select.groups;
      int32_t key_ids[kPiece];
      for (int j = 0; ids && j < keys; ++j)
        key_ids[j] = ids[job_.select.queries + job_.keys.order[first + j]];
      for (int64_t at = 0; at < count; at += kTile) {
        lanes.load(queries_, std::min<int64_t>(kTile, count - at), [&](int i) {
          prefetch_row(queries_[task_first + visitors[std::min(at + i + kTile, count - 1)]],
                       queries_.words);
          return task_first + visitors[at + i];
        });
        Ints distances[kPiece / kBlock][kTileGroups * kBlock], own_halves[kTileGroups];
        for (int g = 0; g < lanes.groups; ++g) {
          own_halves[g] = lanes.gather(g, [&](int32_t place) { return query_halves_[place]; });
        }
        for (int j = 0; j < keys; j += kBlock) {
          lanes.multiply(keys_, first + j, std::min(kBlock, keys - j), distances[j / kBlock],
                         [own = &own_halves[0], halves = halves + j](Ints sum, int g, int64_t i) {
                           return own[g] + halves[i] - sum;
                         });
        }
        for (int g = 0; g < lanes.groups; ++g) {
          const int32_t* places = &lanes.rows[g * W];
          if (ids) {  // keys of a query's own id go out of reach
            const Ints own_ids = lanes.gather(g, [&](int32_t i) { return ids[lists_.order[i]]; });
            for (int j = 0; j < keys; ++j) {
              Ints& distance = distances[j / kBlock][g * kBlock + j % kBlock];
              distance = own_ids == key_ids[j] ? splat(kFarthest - 2) : distance;
            }
          }
          const auto offer_where = [&](auto passes) {
            for (int from = 0; from < keys; from += kBlock) {
              const Ints* block = distances[from / kBlock] + g * kBlock;
              offers.collect([&](auto add) {
                for_lanes(
                    std::min(kBlock, keys - from), lanes.live(g),
                    [=](int j) { return passes(block[j], from + j); },
                    [=](int j, int lane) { add(places[lane], first + from + j, true); });
              });
            }
          };
          const auto query_limits = [&] { return limit(farthest(lanes, g)); };
          const Ints limits = query_limits();
          if (2 * keys < 3 * job_.select.k || !lane_bits(limits == kFarthest)) {
            offer_where([&key_limits, limits](Ints d, int j) {
              return d <= larger(limits, splat(key_limits[j]));
            });
            continue;
          }
          // Some list is not full. Its nearest keys go first, so that their scores bar the rest.
          const Ints pivot = smaller(limits, kth_distance(distances, g, keys));
          offer_where([&](Ints d, int) { return d <= pivot; });
          offers.flush();
          offer_where([&, tighter = query_limits()](Ints d, int j) {
            return (d > pivot) & (d <= larger(tighter, splat(key_limits[j])));
          });
        }
      }
    }
  }

  // In each lane, a distance within which lie k + 1 of the keys, or a few more.
  Ints kth_distance(const Ints (*distances)[kTileGroups * kBlock], int g, int keys) const {
    const auto each = [&](auto use) {
      for (int from = 0; from < keys; from += kBlock) {
        const Ints* block = distances[from / kBlock] + g * kBlock;
        for (int j = 0; j < std::min(kBlock, keys - from); ++j) use(block[j]);
      }
    };
    Ints low = splat(kFarthest), high{};
    each([&](Ints d) { low = smaller(low, d), high = larger(high, d); });
    for (int step = 0; step < 7; ++step) {
      const Ints middle = low + ((high - low) >> 1);
      Ints beyond{};
      each([&](Ints d) { beyond -= d > middle; });
      const Ints enough = keys - beyond > int32_t(job_.select.k);
      high = enough ? middle : high;
      low = enough ? low : middle;
    }
    return high;
  }

  // For the query in `place(lane)`: how far its sketch can be from that of a key that it still
  // wants.
  template <class Place>
  GSL_INLINE Vec<float> farthest(Place place) const {
    Vec<float> bars = from_lanes<float>([&](int i) { return lists_.bar(place(i)); });
    if (job_.factor) bars *= from_lanes<float>([&](int i) { return job_.factor[place(i)]; });
    const Vec<float> square = float(job_.offset) - bars;
    const Vec<float> positive = square > 0 ? square : Vec<float>{};  // a NaN bar wants no key
    const Vec<float> distance = from_lanes<float>([&](int i) { return std::sqrt(positive[i]); });
    return distance * (kRadius / float(job_.radius) * (1 + rounding(job_.select.dim))) + margin_;
  }
  Vec<float> farthest(const Lanes& lanes, int g) const {
    return farthest([&](int i) { return lanes.rows[g * W + i]; });
  }

  // Half the square of a distance, rounded up.
  static GSL_INLINE Ints limit(Vec<float> distance) {
    const Vec<float> half = distance * distance * 0.50001f + 1;
    const Ints fits = half < 2e9f;
    return fits ? __builtin_convertvector(fits ? half : Vec<float>{}, Ints) : splat(kFarthest);
  }

  // Calls `use(j, lane)` where `on(j)` holds in a `live` lane, for `j < count <= kBlock`.
  template <class On, class Use>
  static GSL_INLINE void for_lanes(int count, uint32_t live, On on, Use use) {
    constexpr int kRun = 4;  // most runs have no such lane, and are dropped without a branch
    int runs[kBlock / kRun + 1], found = 0, j = 0;
    for (; j + kRun <= count; j += kRun) {
      runs[found] = j;
      found += (lane_bits(on(j) | on(j + 1) | on(j + 2) | on(j + 3)) & live) != 0;
    }
    uint32_t queue[kBlock * W + 1];
    int size = 0;
    const auto check = [&](int at) __attribute__((always_inline)) {
      const uint32_t lanes = lane_bits(on(at)) & live;
      queue[size] = at << 16 | lanes;
      size += lanes != 0;
    };
    for (int run = 0; run < found; ++run) {
      GSL_UNROLL
      for (int i = 0; i < kRun; ++i) check(runs[run] + i);
    }
    for (; j < count; ++j) check(j);
    for (int at = 0; at < size; ++at) {
      const uint32_t hit = queue[at], rest = hit & (hit - 1);
      queue[size] = rest;
      size += uint16_t(rest) != 0;
      use(hit >> 16, __builtin_ctz(hit));
    }
  }

  const NeighboursJob& job_;
  BestLists& lists_;
  const Runtime& runtime_;
  const Sketches queries_, keys_, centres_;
  const Buffer<int32_t> query_halves_, key_halves_, centre_halves_;
  const float margin_;
  Buffer<int32_t> extents_;  // [cells, homes]
};

}  // namespace gsl::cpu::GSL_ISA::cells
