// Compiled once for each instruction set, into the namespace GSL_ISA.
#include "cpu/csr.h"
#include "cpu/edges.h"
#include "cpu/select/select.h"
#include "cpu/sweep/select.h"
#include "cpu/sweep/sweep.h"
#include "cpu/unit.h"

#define GSL_QUOTE(x) #x
#define GSL_NAME(x) GSL_QUOTE(x)

namespace gsl::cpu::GSL_ISA {

template <class Job, auto Single, auto Double>
void by_dtype(const Job& job, const Runtime& runtime) {
  (job.dtype == Dtype::kFloat64 ? Double : Single)(job, runtime);
}

extern const Kernels kernels{
    GSL_NAME(GSL_ISA),
    by_dtype<SelectJob, select<float>, select<double>>,
    by_dtype<EdgePairsJob, edge_pairs<float>, edge_pairs<double>>,
    by_dtype<EdgeSumJob, edge_sum<float>, edge_sum<double>>,
    by_dtype<UnitRowsJob, unit_rows<float>, unit_rows<double>>,
    by_dtype<SparseProductsJob, sparse_products<float>, sparse_products<double>>,
    by_dtype<SweepJob, sweeps::sweep<float>, sweeps::sweep<double>>,
    by_dtype<SparseSelectJob, select_sparse<float>, select_sparse<double>>,
};

}  // namespace gsl::cpu::GSL_ISA
