// The module `_gsl_kernels`. It takes addresses and sizes, so it needs nothing from libtorch;
// gsl_kernels/backends/cpu.py is its only caller.
#include <pybind11/pybind11.h>

#include <atomic>
#include <cstring>
#include <string>

#include "cpu/api.h"

namespace py = pybind11;
using namespace gsl::cpu;

namespace {

std::atomic<const Kernels*> active{nullptr};

template <class Job>
Job read_job(const py::tuple& fields) {
  int64_t words[sizeof(Job) / 8];
  if (fields.size() != std::size(words)) {
    throw py::value_error("_gsl_kernels does not match gsl_kernels: reinstall gsl-kernels");
  }
  for (size_t i = 0; i < std::size(words); ++i) {
    PyObject* field = PyTuple_GET_ITEM(fields.ptr(), i);
    if (PyFloat_Check(field)) {
      const double number = PyFloat_AS_DOUBLE(field);
      std::memcpy(&words[i], &number, 8);
    } else if (field == Py_None) {
      words[i] = 0;
    } else if (PyLong_Check(field)) {
      words[i] = PyLong_AsLongLong(field);
    } else {  // a tensor, which the tuple keeps alive
      static const py::handle data_ptr = PyUnicode_InternFromString("data_ptr");
      const auto address = py::reinterpret_steal<py::object>(
          PyObject_CallMethodObjArgs(field, data_ptr.ptr(), nullptr));
      if (!address) throw py::error_already_set();
      words[i] = PyLong_AsLongLong(address.ptr());
    }
  }
  if (PyErr_Occurred()) throw py::error_already_set();
  Job job;
  std::memcpy(&job, words, sizeof job);
  return job;
}

void check_signals() {
  py::gil_scoped_acquire gil;
  if (PyErr_CheckSignals()) throw py::error_already_set();
}

template <class Job>
void bind(py::module_& module, const char* name,
          void (*Kernels::*kernel)(const Job&, const Runtime&)) {
  module.def(name, [kernel](const py::tuple& fields, int threads) {
    const Job job = read_job<Job>(fields);
    py::gil_scoped_release release;
    (active.load()->*kernel)(job, Runtime{threads, check_signals});
  });
}

}  // namespace

PYBIND11_MODULE(_gsl_kernels, module) {
  active = supported_kernels().back();
  bind(module, "select", &Kernels::select);
  bind(module, "edge_pairs", &Kernels::edge_pairs);
  bind(module, "edge_sum", &Kernels::edge_sum);
  bind(module, "unit_rows", &Kernels::unit_rows);
  bind(module, "sparse_products", &Kernels::sparse_products);
  bind(module, "sweep", &Kernels::sweep);
  bind(module, "select_sparse", &Kernels::select_sparse);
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
