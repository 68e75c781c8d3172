// Scorers give a scan its blocks of ranks. Each route that scans brings its own; the exact one
// is here.
#pragma once

#include "cpu/topk/parts/best.h"
#include "cpu/topk/parts/group.h"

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

  // For the triangle: the part of `score` that is symmetric, to which `key_bias` is then added.
  virtual void score_symmetric(const Vec<T>* panels, int groups, int64_t key, int keys,
                               Vec<T>* out) const {
    score(panels, groups, key, keys, out);
  }
  virtual const T* key_bias(int64_t) const { return kNoBias; }

  // For screens: rescores the candidates, and leaves the exact top k in `best`. Returns the lanes
  // that are *unsettled*: those for which the bound could not prove that no better key was missed.
  virtual uint32_t settle(const Group<T>&, Best<T>&, Slot<T>* /*scratch for keep*/,
                          Buffer<Vec<T>>&) const {
    return 0;
  }

  static constexpr T kNoBias[kBlock] = {};
  const SelectJob& job;
  const int64_t panel_size;        // in vectors
  int64_t keep;                    // entries that each lane keeps: at least k
  bool has_candidates = false;     // from elsewhere, so that a scan only calls `settle`
  std::atomic<bool> usable{true};  // false if the constructor found rows that it cannot serve
};

// The scores that define the result. Other scorers give the same bits, or rescore to get them.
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
      score_block(block, AddFeature<T, pair()>{static_cast<const T*>(job.weight)});
    });
  }

 private:
  const T* key_;
};

}  // namespace gsl::cpu::GSL_ISA
