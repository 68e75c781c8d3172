// A warm start: each query is offered the keys that it had before, and those of its partners.
#pragma once

#include <numeric>
#include <vector>

#include "cpu/cells/offers.h"

namespace gsl::cpu::GSL_ISA::cells {

// The queries in small clusters of partners, whose keys are then found in cache.
inline std::vector<int64_t> clustered_queries(const NeighboursJob& job) {
  constexpr int64_t kCluster = 256, kFollowed = 8;
  const uint64_t queries = job.select.queries;
  std::vector<int64_t> order;
  order.reserve(queries);
  std::vector<bool> placed(queries);
  const auto place = [&](uint64_t row) {
    if (row >= queries || placed[row]) return;
    placed[row] = true;
    order.push_back(row);
    __builtin_prefetch(job.partners + row * job.listed);
  };
  // A cluster grows from the rim of the last one, while there is any.
  std::vector<int64_t> rim;
  for (uint64_t root = 0; root < queries;) {
    const size_t first = order.size();
    const auto follow = [&](int64_t row) {
      const int64_t* partners = job.partners + row * job.listed;
      std::for_each(partners, partners + std::min(job.listed, kFollowed), place);
    };
    if (rim.empty()) {
      place(root++);
    } else {
      follow(rim.back());
      rim.pop_back();
    }
    size_t at = first;
    for (; at < order.size() && order.size() < first + kCluster; ++at) follow(order[at]);
    rim.insert(rim.end(), order.begin() + at, order.end());
  }
  return order;
}

// The place of each row.
inline Buffer<int32_t> places_in(const int64_t* order, int64_t rows) {
  Buffer<int32_t> places(rows);
  for (int64_t place = 0; place < rows; ++place) places[order[place]] = place;
  return places;
}

template <class T>
void join(const NeighboursJob& job, BestLists& lists, const Runtime& runtime) {
  const uint64_t queries = job.select.queries, keys = job.select.keys;
  const int64_t piece = 1024, listed = job.listed;
  std::vector<int64_t> own_order(job.symmetric ? 0 : keys);
  std::iota(own_order.begin(), own_order.end(), 0);
  const int64_t* key_order = job.symmetric ? lists.order : own_order.data();
  const Buffer<int32_t> key_places = places_in(key_order, keys);
  parallel_for(runtime, runtime.threads, ceil_div(queries, piece), [&](int64_t task, int) {
    Offers<T> offers(job.select, lists, key_order, job.symmetric);
    // The last pair seen with each hash. A repeat that it forgets only costs time.
    constexpr int kSlots = 2048;
    uint64_t seen[kSlots];
    std::fill_n(seen, kSlots, ~uint64_t{0});
    const int64_t end = std::min<int64_t>(queries, (task + 1) * piece);
    for (int64_t place = task * piece; place < end; ++place) {
      const auto partners = [&](int64_t ahead) {
        return job.partners + lists.order[std::min(place + ahead, end - 1)] * listed;
      };
      prefetch_row(partners(2), job.depth + 1);
      for (int64_t i = 0; i < job.depth; ++i) {
        prefetch_row(job.start + std::max<int64_t>(partners(1)[i], 0) * listed, listed);
      }
      const auto is_new = [&seen, place](uint32_t key) {
        const uint64_t pair = uint64_t(place) << 32 | key;
        return std::exchange(seen[key % kSlots], pair) != pair;
      };
      const auto offer_keys_of = [&](uint64_t partner) {
        const int32_t* places = key_places.data();
        for (int64_t first = 0; partner < queries && first < listed; first += offers.kRoom) {
          const int64_t* given = job.start + partner * listed;
          offers.collect([=](auto add) {
            for (int64_t i = first; i < std::min<int64_t>(listed, first + Offers<T>::kRoom); ++i) {
              const bool valid = uint64_t(given[i]) < keys;
              add(place, places[valid ? given[i] : 0], valid && is_new(given[i]));
            }
          });
        }
      };
      lists.lock(place);  // the pairs already listed were scored for the other row
      for (int64_t rank = 0; rank < lists.size; ++rank) is_new(lists.key(place, rank));
      lists.unlock(place);
      offer_keys_of(lists.order[place]);
      for (int64_t i = 0; i < job.depth; ++i) offer_keys_of(partners(0)[i]);
    }
    offers.flush();
  });
}

}  // namespace gsl::cpu::GSL_ISA::cells
