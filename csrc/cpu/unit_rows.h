// Rows scaled to length 1, for the cosine scores: out[i] = x[i] / length[i].
//
// Dividing by a row's largest entry first keeps its squares in range. A zero row gets length inf.
// gsl_kernels/primitives/unit_rows.py has the same formula in torch.
#pragma once

#include "cpu/parallel.h"
#include "cpu/simd/vec.h"

namespace gsl::cpu::GSL_ISA {

template <class T>
void unit_rows(const UnitRowsJob& job, const Runtime& runtime) {
  const int64_t dim = job.dim;
  prefer_huge_pages(job.out, job.rows * dim * sizeof(T));
  parallel_each(runtime, job.rows, 60.0 + dim, [&](int64_t i) {
    const T* row = static_cast<const T*>(job.x) + i * dim;
    T* out = static_cast<T*>(job.out) + i * dim;
    // A NaN may be lost from the maximum, but not from the sum.
    Vec<T> peaks{}, squares{};
    along_row<T>(dim, [&](int64_t, auto get, auto) { peaks = larger(Math::abs(get(row)), peaks); });
    const T peak = max_lanes(peaks), largest = peak == 0 ? kInfinity<T> : peak;
    along_row<T>(dim, [&](int64_t, auto get, auto) {
      const Vec<T> scaled = get(row) / largest;
      squares = Math::fma(scaled, scaled, squares);
    });
    const T norm = std::max(std::sqrt(sum_lanes(squares)), T(0.5)), inverse = 1 / norm;
    along_row<T>(dim, [&](int64_t, auto get, auto put) { put(out, get(row) / largest * inverse); });
    static_cast<T*>(job.length)[i] = largest * norm;
  });
}

}  // namespace gsl::cpu::GSL_ISA
