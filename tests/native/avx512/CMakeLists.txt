# The relay, with the AVX-512 kernels compiled against this folder's immintrin.h.
cmake_minimum_required(VERSION 3.24)
project(emulated_avx512 LANGUAGES CXX)

set(root ${CMAKE_CURRENT_SOURCE_DIR}/../../..)
set(GSL_PYTHON OFF)
add_subdirectory(${root} package EXCLUDE_FROM_ALL)  # for its cpu_options

add_executable(relay ../relay.cpp dispatch.cpp ${root}/csrc/cpu/kernels.cpp)
target_compile_features(relay PRIVATE cxx_std_17)
target_include_directories(relay PRIVATE . ${root}/csrc)
target_compile_definitions(relay PRIVATE
  GSL_ISA=avx512 GSL_ISA_NAME="avx512" GSL_KERNELS=avx512_kernels)
target_compile_options(relay PRIVATE -mavx2 -mfma -O1)
target_link_libraries(relay PRIVATE cpu_options)
