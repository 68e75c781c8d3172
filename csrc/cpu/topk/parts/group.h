// A group of queries of one head, one in each lane: which keys they may take, and their output.
#pragma once

#include "cpu/api.h"
#include "cpu/simd/pairs.h"
#include "cpu/topk/parts/values.h"

namespace gsl::cpu::GSL_ISA {

// Some queries of one head: `list[begin, end)`, or that range itself without a list.
struct Queries {
  int64_t head, begin, end;
  const int64_t* list = nullptr;

  int64_t size() const { return end - begin; }
  int64_t operator[](int64_t i) const { return list ? list[begin + i] : begin + i; }
  Queries part(int64_t from, int64_t count) const {
    return {head, begin + from, std::min(end, begin + from + count), list};
  }
};

template <class T>
struct Group {
  static constexpr int W = kLanes<T>;

  IntVec<T> first, last, self;  // `self` is -1 where no key is excluded
  IntVec<T> id;                 // of each lane, if there are `key_ids`
  const int32_t* key_ids;
  int64_t query[W];  // spare lanes repeat the last query
  int64_t head;
  int size;
  int64_t begin, end;                // the keys that any lane sees
  int64_t shared_begin, shared_end;  // those within every lane's span
  int64_t self_begin, self_end;      // a range that holds every lane's `self`

  void load(const SelectJob& job, const Queries& queries) {
    head = queries.head;
    size = queries.size();
    key_ids = job.groups ? job.groups + job.queries : nullptr;
    begin = shared_end = self_begin = job.keys;
    end = shared_begin = self_end = 0;
    for (int lane = 0; lane < W; ++lane) {
      const int64_t i = query[lane] = queries[std::min(lane, size - 1)];
      const int64_t from = job.first(i), to = job.last(i), row = job.row(i);
      const bool excluded = job.exclude_self && row < job.keys;
      first[lane] = from;
      last[lane] = to;
      id[lane] = job.groups ? job.groups[i] : 0;
      self[lane] = excluded ? row : -1;
      if (from < to) begin = std::min(begin, from), end = std::max(end, to);
      if (excluded) self_begin = std::min(self_begin, row), self_end = std::max(self_end, row + 1);
      shared_begin = std::max(shared_begin, from);
      shared_end = std::min(shared_end, to);
    }
  }

  uint32_t live() const { return (1u << size) - 1; }
  // A lane's query, counted over all heads.
  int64_t flat(const SelectJob& job, int lane) const { return head * job.queries + query[lane]; }

  // Whatever their ids.
  bool sees_all(int64_t from, int64_t to) const {
    return shared_begin <= from && to <= shared_end && (to <= self_begin || self_end <= from);
  }
  GSL_INLINE IntVec<T> sees(Int<T> key) const {
    const IntVec<T> lanes = (first <= key) & (last > key) & (self != key);
    return key_ids ? lanes & (id != key_ids[key]) : lanes;
  }

  // For j, the lanes whose id is not that of key `first_key + j`.
  auto other_ids(int64_t first_key) const {
    return [own = id, ids = key_ids + first_key](int j) { return own != ids[j]; };
  }

  // Each lane's value from an optional array `[heads, queries]`.
  Vec<T> gather(const SelectJob& job, const void* array, T otherwise) const {
    Vec<T> v = splat(otherwise);
    for (int lane = 0; array && lane < W; ++lane) {
      v[lane] = static_cast<const T*>(array)[flat(job, lane)];
    }
    return v;
  }
  Vec<T> scale(const SelectJob& job) const { return gather(job, job.row_scale, T(job.scale)); }

  // Packs each lane's row of an array `[heads, queries, dim]`.
  template <class Word>
  void pack(const SelectJob& job, const Word* array, int64_t dim, Vec<Word>* panel) const {
    const Word* rows[W];
    for (int lane = 0; lane < W; ++lane) rows[lane] = array + flat(job, lane) * dim;
    pack_panel(rows, dim, panel);
  }

  // Turns `job.k` slots of ranks, best first, into the job's results. Overwrites `slots`.
  void write(const SelectJob& job, Slot<T>* slots) const {
    const int64_t k = job.k;
    const Vec<T> u = gather(job, job.query_bias, 0), factor = scale(job),
                 lowest = -splat(kInfinity<T>);
    for (int64_t r = 0; r < k; ++r) {
      const Vec<T> value = final_value(slots[r].score, u, factor, T(job.slope), job.float_mask());
      slots[r].score = slots[r].index < 0 ? lowest : value;
    }
    if (!job.value) {
      write_rows(job, job.indices, [&](int64_t r) { return slots[r].index; });
      write_rows(job, static_cast<T*>(job.values), [&](int64_t r) { return slots[r].score; });
      if (!job.weights) return;
    }

    const Vec<T> zero{}, top = slots[0].score == lowest ? zero : slots[0].score;
    Vec<T> total{};
    for (int64_t r = 0; r < k; ++r) total += slots[r].score = exp_lanes(slots[r].score - top);
    const Vec<T> inverse = total == zero ? zero : 1 / total;
    for (int64_t r = 0; r < k; ++r)
      slots[r].score = slots[r].index < 0 ? zero : slots[r].score * inverse;
    if (!job.value) {
      return write_rows(job, static_cast<T*>(job.weights),
                        [&](int64_t r) { return slots[r].score; });
    }
    const int64_t dim = job.value_dim;
    T* out[W];
    for (int lane = 0; lane < W; ++lane)
      out[lane] = static_cast<T*>(job.out) + flat(job, lane) * dim;
    const T* value = static_cast<const T*>(job.value) + job.key_head(head) * job.keys * dim;
    sum_values(slots, k, size, value, dim, out);
  }

 private:
  // Writes each lane of `column(0)` to `column(k - 1)` as that query's row of `out`.
  template <class Out, class Column>
  GSL_INLINE void write_rows(const SelectJob& job, Out* out, Column column) const {
    for (int64_t r = 0; r < job.k; r += W) {
      const int count = std::min<int64_t>(W, job.k - r);
      decltype(column(0)) square[W];
      load_transposed(square, [&](int i) { return column(r + std::min(i, count - 1)); });
      for (int lane = 0; lane < size; ++lane) {
        constexpr int kPiece = kLanes<Out>;
        const auto row = __builtin_convertvector(square[lane], Vec<Out, W * sizeof(Out)>);
        Out* to = out + flat(job, lane) * job.k + r;
        GSL_UNROLL
        for (int i = 0; i < W; i += kPiece) {
          if (i >= count) break;
          const Vec<Out> piece = GSL_ISA::load(reinterpret_cast<const Out*>(&row) + i);
          count - i >= kPiece ? store(to + i, piece) : store_first(to + i, piece, count - i);
        }
      }
    }
  }
};

}  // namespace gsl::cpu::GSL_ISA
