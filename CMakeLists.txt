cmake_minimum_required(VERSION 3.24)
project(gsl_kernels LANGUAGES CXX)

option(GSL_PYTHON "Build the Python modules; without it, only the library of CPU kernels" ON)
option(GSL_SANITIZE "Build the CPU kernels with ASan and UBSan" OFF)

if(NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang")
  message(FATAL_ERROR "gsl-kernels needs GCC or Clang, for their vector types")
endif()
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
include_directories(csrc)

# A second OpenMP runtime beside torch's own aborts the process on macOS.
if(NOT APPLE)
  find_package(OpenMP)
endif()

add_library(cpu_options INTERFACE)
target_compile_options(cpu_options INTERFACE
  -Wall -Wextra -Wno-psabi -ffp-contract=off -fno-math-errno -fno-strict-aliasing)
# A short loop's speed varies by 12% with its place in a cache line. Aligned functions keep that
# place the same when unrelated code changes.
target_compile_options(cpu_options INTERFACE -falign-functions=64)
if(OpenMP_CXX_FOUND)
  target_link_libraries(cpu_options INTERFACE OpenMP::OpenMP_CXX)
else()
  message(WARNING "No OpenMP: the CPU kernels will use one thread")
endif()
if(GSL_SANITIZE)
  set(sanitizers -fsanitize=address,undefined -fno-sanitize-recover=all)
  target_compile_options(cpu_options INTERFACE ${sanitizers} -O1 -g1)
  target_link_options(cpu_options INTERFACE ${sanitizers})
endif()

# From oldest to newest. The linker keeps the first copy of an inline function of the standard
# library, so in this order no caller gets instructions newer than its own.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(instruction_sets baseline avx2 avx512)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  set(instruction_sets neon)
else()
  set(instruction_sets baseline)
endif()
# A build that stops at an older one is quicker, and runs on all the same CPUs.
list(FIND instruction_sets "$ENV{GSL_KERNELS_NEWEST_ISA}" newest)
if(newest GREATER -1)
  math(EXPR count "${newest} + 1")
  list(SUBLIST instruction_sets 0 ${count} instruction_sets)
endif()
set(avx2_flags -mavx2 -mfma)
set(avx512_flags ${avx2_flags} -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni)

add_library(cpu_kernels STATIC csrc/cpu/dispatch.cpp)
target_link_libraries(cpu_kernels PUBLIC cpu_options)
foreach(isa ${instruction_sets})
  add_library(${isa} OBJECT csrc/cpu/kernels.cpp)
  target_compile_definitions(${isa} PRIVATE
    GSL_ISA=${isa} GSL_ISA_NAME="${isa}" GSL_KERNELS=${isa}_kernels)
  target_compile_options(${isa} PRIVATE ${${isa}_flags})
  target_link_libraries(${isa} PRIVATE cpu_options)
  target_compile_definitions(cpu_kernels PRIVATE GSL_HAS_${isa})
  target_sources(cpu_kernels PRIVATE $<TARGET_OBJECTS:${isa}>)
endforeach()

if(GSL_PYTHON)
  find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
  find_package(pybind11 CONFIG REQUIRED)
  pybind11_add_module(_gsl_kernels NO_EXTRAS csrc/bindings.cpp)
  target_link_libraries(_gsl_kernels PRIVATE cpu_kernels)
  if(EXISTS ${CMAKE_SOURCE_DIR}/csrc/cuda/CMakeLists.txt AND NOT GSL_SANITIZE)
    add_subdirectory(csrc/cuda)
  endif()
endif()
