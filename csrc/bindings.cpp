// The module `_gsl_kernels`. It takes addresses and sizes, so it needs nothing from libtorch;
// gsl_kernels/backends/cpu.py is its only caller.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <atomic>

#include "common/read_job.h"
#include "cpu/api.h"

namespace py = pybind11;
using namespace gsl::cpu;

namespace {

std::atomic<const Kernels*> active{nullptr};

void check_signals() {
  py::gil_scoped_acquire gil;
  if (PyErr_CheckSignals()) throw py::error_already_set();
}

// A record's bytes: for a program's table of steps, and to send a job to another process.
template <class Job>
py::bytes pack(py::handle fields) {
  const Job job = gsl::read_job<Job>(fields.ptr());
  return {reinterpret_cast<const char*>(&job), sizeof job};
}

template <class Job>
void bind(py::module_& module, const std::string& name,
          void (*Kernels::*kernel)(const Job&, const Runtime&)) {
  module.def(("pack_" + name).c_str(), pack<Job>);
  module.def(name.c_str(), [kernel](py::handle fields, int threads) {
    const Job job = gsl::read_job<Job>(fields.ptr());
    py::gil_scoped_release release;
    (active.load()->*kernel)(job, Runtime{threads, check_signals});
  });
}

}  // namespace

PYBIND11_MODULE(_gsl_kernels, module) {
  active = supported_kernels().back();
  bind(module, "select", &Kernels::select);
  bind(module, "within", &Kernels::within);
  bind(module, "gather_lists", &Kernels::gather_lists);
  bind(module, "farthest_points", &Kernels::farthest_points);
  bind(module, "edge_pairs", &Kernels::edge_pairs);
  bind(module, "edge_sum", &Kernels::edge_sum);
  bind(module, "unit_rows", &Kernels::unit_rows);
  bind(module, "sparse_products", &Kernels::sparse_products);
  bind(module, "sweep", &Kernels::sweep);
  bind(module, "sketch", &Kernels::sketch);
  bind(module, "regroup", &Kernels::regroup);
  bind(module, "neighbours", &Kernels::neighbours);
  module.def("pack_step", pack<Step>);
  module.attr("opcodes") = gsl::python_names(declared_names(Op{}));
  module.attr("routes") = gsl::python_names(declared_names(Route{}));
  module.def("instruction_sets", [] {
    py::list names;
    for (const Kernels* kernels : supported_kernels()) names.append(kernels->name);
    return names;
  });
  module.def("instruction_set", [] { return active.load()->name; });
  module.def("use_instruction_set", [](const std::string& name) {
    for (const Kernels* kernels : supported_kernels()) {
      if (name == kernels->name) active = kernels;
    }
  });
#ifdef _OPENMP
  module.attr("threaded") = true;
#else
  module.attr("threaded") = false;
#endif
}
