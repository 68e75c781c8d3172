// Fills a job from a Python dict, field by field. A missing, unknown or mistyped field throws.
//
//   int64_t, double   a Python number
//   an enum           its name, or a torch dtype
//   a pointer         a tensor, which the caller keeps alive, or None
//   an array          a list or tuple; the places past its end are 0
//   a record          a dict, or None for all zeros
//
// A tensor is any object with `data_ptr()` and `itemsize`, so nothing links to libtorch.
#pragma once

#include <Python.h>

#include <algorithm>
#include <stdexcept>
#include <string>
#include <vector>

namespace gsl {

// Splits a list of C++ names, and spells them as Python does: "kRow, kRowId" gives row and row_id.
inline std::vector<std::string> python_names(const char* list) {
  std::vector<std::string> names(1);
  for (const char* c = list; *c; ++c) {
    if (*c == ',') names.emplace_back();
    if (*c == ',' || *c == ' ' || (names.back().empty() && *c == 'k' && isupper(c[1]))) continue;
    if (isupper(*c) && !names.back().empty() && !isupper(c[-1])) names.back() += '_';
    names.back() += tolower(*c);
  }
  return names;
}

inline void require(bool matches, const char* field) {
  if (matches && !PyErr_Occurred()) return;
  PyErr_Clear();
  throw std::invalid_argument(std::string("reinstall gsl-kernels: bad job field: ") + field);
}

// The value of an int that a Python call returned, which this releases. -1 if the call failed.
inline int64_t take_int(PyObject* result) {
  const int64_t number = result ? PyLong_AsLongLong(result) : -1;
  Py_XDECREF(result);
  return number;
}

// The place of a name, or of a dtype such as torch.float32, in an enum's list of names.
inline long enum_number(PyObject* value, const char* list, const char* field) {
  const std::vector<std::string> names = python_names(list);
  PyObject* text = PyObject_Str(value);
  const std::string full = text ? PyUnicode_AsUTF8(text) : "";
  Py_XDECREF(text);
  const auto found = std::find(names.begin(), names.end(), full.substr(full.find('.') + 1));
  require(found != names.end(), field);
  return found - names.begin();
}

template <class Field>
void read_field(PyObject* value, Field& field, const char* name) {
  if constexpr (std::is_same_v<Field, double>) {
    field = PyFloat_AsDouble(value);
    require(PyFloat_Check(value) || PyLong_Check(value), name);
  } else if constexpr (std::is_same_v<Field, int64_t>) {
    field = PyLong_AsLongLong(value);
    require(PyLong_Check(value), name);
  } else if constexpr (std::is_enum_v<Field>) {
    static PyObject* const numbers = PyDict_New();  // of the values seen so far
    PyObject* number = PyDict_GetItemWithError(numbers, value);
    if (!number) {
      number = PyLong_FromLong(enum_number(value, declared_names(field), name));
      PyDict_SetItem(numbers, value, number);
    }
    field = Field(PyLong_AsLong(number));
  } else if constexpr (std::is_array_v<Field>) {
    const size_t size = PyList_Check(value) || PyTuple_Check(value) ? PySequence_Size(value) : -1;
    require(size <= std::size(field), name);
    PyObject** items = PySequence_Fast_ITEMS(value);
    for (size_t i = 0; i < size; ++i) read_field(items[i], field[i], name);
  } else if (value == Py_None) {
    field = {};
  } else if constexpr (std::is_pointer_v<Field>) {
    static PyObject* const data_ptr = PyUnicode_InternFromString("data_ptr");
    static PyObject* const itemsize = PyUnicode_InternFromString("itemsize");
    if constexpr (std::is_arithmetic_v<std::remove_pointer_t<Field>>) {
      require(take_int(PyObject_GetAttr(value, itemsize)) == sizeof(*field), name);
    }
    field = reinterpret_cast<Field>(take_int(PyObject_CallMethodNoArgs(value, data_ptr)));
    require(!PyErr_Occurred(), name);
  } else {
    static const std::vector<std::string> names = python_names(Field::kFields);
    static std::vector<PyObject*> keys(names.size());  // interned, so that a look-up is quick
    require(PyDict_Check(value) && size_t(PyDict_Size(value)) <= names.size(), name);
    size_t i = 0;
    const auto read_next = [&](auto& member) {
      if (!keys[i]) keys[i] = PyUnicode_InternFromString(names[i].c_str());
      PyObject* given = PyDict_GetItemWithError(value, keys[i]);
      require(given, names[i].c_str());
      read_field(given, member, names[i++].c_str());
    };
    const auto read_all = [&](auto&... members) {
      static_assert((sizeof(members) + ...) == sizeof(Field), "GSL_FIELDS must list every field");
      (read_next(members), ...);
    };
    std::apply(read_all, field.fields());
  }
}

template <class Job>
Job read_job(PyObject* fields) {
  Job job{};
  require(fields != Py_None, "job");
  read_field(fields, job, "job");
  return job;
}

}  // namespace gsl
