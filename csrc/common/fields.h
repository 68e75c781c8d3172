// Declares the enums and records that Python fills by name, so that it mirrors no number or order.
// read_job.h does the filling.
#pragma once

#include <cstdint>
#include <tuple>

// An enum whose values Python gives as strings: kSparseDot is "sparse_dot".
#define GSL_ENUM(Name, ...)                  \
  enum class Name : int64_t { __VA_ARGS__ }; \
  constexpr const char* declared_names(Name) { return #__VA_ARGS__; }

// Lists a record's fields. Leaving one out does not compile.
#define GSL_FIELDS(...)                                \
  static constexpr const char* kFields = #__VA_ARGS__; \
  auto fields() { return std::tie(__VA_ARGS__); }
