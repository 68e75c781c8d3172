// Where a block's scores come from.
#pragma once

#include "cpu/select/best.h"
#include "cpu/select/group.h"

namespace gsl::cpu::GSL_ISA {

// Shared by all threads, so a scorer keeps what belongs to a group in that group's panel.
template <class T>
class Scorer {
 public:
  Scorer(const SelectJob& job, int64_t panel_size, int64_t keep)
      : job(job), panel_size(panel_size), keep(keep) {}
  virtual ~Scorer() = default;

  virtual void pack(const Group<T>& group, Vec<T>* panel) const = 0;

  // `out[g·kBlock + j]` for consecutive panels and the keys from `key`, counted over all heads.
  virtual void score(const Vec<T>* panels, int groups, int64_t key, int keys,
                     Vec<T>* out) const = 0;

  // When query is key, a score is a part that is the same both ways, plus the key's bias.
  virtual void score_both_ways(const Vec<T>* panels, int groups, int64_t key, int keys,
                               Vec<T>* out) const {
    score(panels, groups, key, keys, out);
  }
  virtual const T* key_bias(int64_t) const { return kNoBias; }

  // Leaves the exact top k in `best`, and returns the lanes for which it could not.
  virtual uint32_t settle(const Group<T>&, Best<T>&, Slot<T>* /*scratch for keep*/,
                          Buffer<Vec<T>>&) const {
    return 0;
  }

  static constexpr T kNoBias[kBlock] = {};
  const SelectJob& job;
  const int64_t panel_size;  // in vectors
  int64_t keep;              // entries that each lane keeps: at least k
};

// The scores that define the result. Every other scorer gives these bits or defers to them.
template <class T>
class ExactScorer : public Scorer<T> {
 public:
  // `key` may be a reordered copy of the job's.
  ExactScorer(const SelectJob& job, const void* key)
      : Scorer<T>(job, job.dim, job.k), key_(static_cast<const T*>(key)) {}

  void pack(const Group<T>& group, Vec<T>* panel) const final {
    group.pack(this->job, static_cast<const T*>(this->job.query), this->job.dim, panel);
  }

  void score(const Vec<T>* panels, int groups, int64_t key, int keys, Vec<T>* out) const override {
    const SelectJob& job = this->job;
    const Block<T> block{panels, job.dim, groups, key_ + key * job.dim, keys, job.dim, out};
    with_pair(job.pair, [&](auto pair) {
      score_block(block, PairStep<T, pair()>{static_cast<const T*>(job.weight)});
    });
  }

 private:
  const T* key_;
};

}  // namespace gsl::cpu::GSL_ISA
