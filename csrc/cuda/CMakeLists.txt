# Builds the optional module `_gsl_kernels_cuda`. Triton serves the GPU without it, so no fault of
# nvcc may fail the build. That is why this is a command whose failure can be ignored, and not
# CMake's CUDA language. In the environment, GSL_KERNELS_CUDA=0 skips it and =1 insists on it.
set(wanted "$ENV{GSL_KERNELS_CUDA}")

macro(skip reason)
  if(wanted STREQUAL "1")
    message(FATAL_ERROR "GSL_KERNELS_CUDA=1, but ${reason}")
  endif()
  message(STATUS "Skipping the CUDA C++ kernels: ${reason}")
  return()
endmacro()

if(wanted STREQUAL "0")
  skip("GSL_KERNELS_CUDA=0")
endif()
if(DEFINED ENV{CUDACXX})
  set(nvcc "$ENV{CUDACXX}")
else()
  find_program(nvcc nvcc HINTS ENV CUDA_HOME ENV CUDA_PATH PATHS /usr/local/cuda PATH_SUFFIXES bin)
endif()
if(NOT nvcc OR NOT CMAKE_SYSTEM_NAME STREQUAL "Linux")
  skip("they need Linux and nvcc")
endif()
execute_process(COMMAND "${nvcc}" --version OUTPUT_VARIABLE version ERROR_QUIET)
if(NOT version MATCHES "release ([0-9.]+)" OR CMAKE_MATCH_1 VERSION_LESS 11.8)
  skip("${nvcc} is not a working nvcc from release 11.8")
endif()

set(list "$ENV{TORCH_CUDA_ARCH_LIST}")
if(NOT list)
  set(list "8.0 9.0+PTX")
endif()
string(REPLACE "Ampere" "8.0 8.6+PTX" list "${list}")
string(REPLACE "Ada" "8.9+PTX" list "${list}")
string(REPLACE "Hopper" "9.0+PTX" list "${list}")
string(REPLACE "Blackwell" "10.0 12.0+PTX" list "${list}")
string(REGEX MATCHALL "[0-9]+\\.[0-9][af]?(\\+PTX)?" list "${list}")
foreach(entry ${list})
  string(REGEX MATCH "([0-9]+)\\.([0-9][af]?)(.*)" entry "${entry}")
  set(arch ${CMAKE_MATCH_1}${CMAKE_MATCH_2})
  if(CMAKE_MATCH_1 GREATER_EQUAL 8)
    set(code sm_${arch})
    if(CMAKE_MATCH_3)
      set(code "[sm_${arch},compute_${arch}]")
    endif()
    list(APPEND targets "-gencode=arch=compute_${arch},code=${code}")
    string(APPEND names " sm_${arch}${CMAKE_MATCH_3}")
  endif()
endforeach()
if(NOT targets)
  skip("TORCH_CUDA_ARCH_LIST names no architecture from 8.0")
endif()
string(STRIP "${names}" names)
message(STATUS "Building the CUDA C++ kernels for ${names} with ${nvcc}")

add_library(cuda_bindings OBJECT bindings.cpp)
target_link_libraries(cuda_bindings PRIVATE pybind11::module)
target_compile_definitions(cuda_bindings PRIVATE GSL_CUDA_ARCHITECTURES="${names}")

if(NOT CMAKE_LIBRARY_OUTPUT_DIRECTORY)
  set(CMAKE_LIBRARY_OUTPUT_DIRECTORY "${CMAKE_BINARY_DIR}")
endif()
set(module "${CMAKE_LIBRARY_OUTPUT_DIRECTORY}/_gsl_kernels_cuda${PYTHON_MODULE_EXTENSION}")
if(NOT wanted STREQUAL "1")
  set(or_go_on || "${CMAKE_COMMAND}" -E echo "nvcc failed: going on without the CUDA C++ kernels")
endif()
file(GLOB headers *.h ../common/*.h)
set(sources "${CMAKE_CURRENT_SOURCE_DIR}/screen.cu" "${CMAKE_CURRENT_SOURCE_DIR}/small.cu")
# The runtime is linked statically and hidden, so it needs no library and cannot clash with torch's.
add_custom_command(
  OUTPUT "${module}"
  COMMAND "${CMAKE_COMMAND}" -E rm -f "${module}"
  COMMAND "${nvcc}" -std=c++17 -O3 --fmad=false --threads 2 --shared --cudart static ${targets}
          -Xcompiler=-fPIC,-fvisibility=hidden -Xlinker=--exclude-libs,ALL
          "-I${CMAKE_CURRENT_SOURCE_DIR}/.." ${sources} $<TARGET_OBJECTS:cuda_bindings>
          -o "${module}" ${or_go_on}
  DEPENDS ${sources} ${headers} $<TARGET_OBJECTS:cuda_bindings>
  VERBATIM)
add_custom_target(_gsl_kernels_cuda ALL DEPENDS "${module}")
add_dependencies(_gsl_kernels_cuda cuda_bindings)
