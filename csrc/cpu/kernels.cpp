// The table of all the CPU kernels. CMakeLists.txt compiles this file once for each instruction
// set, and names its namespace (GSL_ISA) and its table (GSL_KERNELS).
#include "cpu/cells/neighbours.h"
#include "cpu/cells/regroup.h"
#include "cpu/csr/products.h"
#include "cpu/edges/pairs.h"
#include "cpu/edges/sum.h"
#include "cpu/formula/sweep.h"
#include "cpu/topk/select.h"
#include "cpu/tree/farthest.h"
#include "cpu/tree/within.h"
#include "cpu/unit_rows.h"

namespace gsl::cpu::GSL_ISA {

template <class Job, auto Single, auto Double>
void by_dtype(const Job& job, const Runtime& runtime) {
  (job.dtype == Dtype::kFloat64 ? Double : Single)(job, runtime);
}

extern "C" const Kernels GSL_KERNELS{
    GSL_ISA_NAME,
    by_dtype<SelectJob, select<float>, select<double>>,
    by_dtype<WithinJob, within<float>, within<double>>,
    by_dtype<GatherListsJob, gather_lists<float>, gather_lists<double>>,
    by_dtype<FarthestJob, farthest_points<float>, farthest_points<double>>,
    by_dtype<EdgePairsJob, edge_pairs<float>, edge_pairs<double>>,
    by_dtype<EdgeSumJob, edge_sum<float>, edge_sum<double>>,
    by_dtype<UnitRowsJob, unit_rows<float>, unit_rows<double>>,
    by_dtype<SparseProductsJob, sparse_products<float>, sparse_products<double>>,
    by_dtype<SweepJob, formula::sweep<float>, formula::sweep<double>>,
    by_dtype<SketchJob, cells::sketch<float>, cells::sketch<double>>,
    cells::regroup,
    cells::neighbours_by_dtype,
};

}  // namespace gsl::cpu::GSL_ISA
