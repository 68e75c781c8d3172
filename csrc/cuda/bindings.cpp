// The module `_gsl_kernels_cuda`, whose only caller is gsl_kernels/backends/cuda.py.
#include <pybind11/pybind11.h>

#include "common/read_job.h"
#include "cuda/api.h"

namespace py = pybind11;

namespace {

template <class Job>
void bind(py::module_& module, const char* name, void (*run)(const Job&)) {
  module.def(name, [run](py::handle fields) {
    const Job job = gsl::read_job<Job>(fields.ptr());
    py::gil_scoped_release release;
    run(job);
  });
}

}  // namespace

PYBIND11_MODULE(_gsl_kernels_cuda, module) {
  bind(module, "screen", gsl::cuda::screen);
  bind(module, "attend", gsl::cuda::attend);
  bind(module, "gradients", gsl::cuda::gradients);
  module.attr("architectures") = GSL_CUDA_ARCHITECTURES;
  module.attr("emulated") = false;
}
