// The module `_gsl_kernels_cuda`, whose only caller is gsl_kernels/backends/cuda.py.
#include <pybind11/pybind11.h>

#include "cuda/api.h"

namespace py = pybind11;

namespace {

template <class Job>
void bind(py::module_& module, const char* name, void (*run)(const Job&)) {
  module.def(name, [run](std::string_view bytes) {
    const Job job = gsl::cuda::read_job<Job>(bytes);
    py::gil_scoped_release release;
    run(job);
  });
}

}  // namespace

PYBIND11_MODULE(_gsl_kernels_cuda, module) {
  bind(module, "select", gsl::cuda::select);
  bind(module, "aggregate", gsl::cuda::aggregate);
  module.attr("architectures") = GSL_CUDA_ARCHITECTURES;
  module.attr("emulated") = false;
}
