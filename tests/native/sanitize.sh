#!/usr/bin/env bash
# Builds the CPU kernels with ASan and UBSan, and runs their tests on every instruction set that
# this CPU has. Needs GCC, cmake, ninja and pybind11.
set -euo pipefail
cd "$(dirname "$0")/../.."
build=$(mktemp -d)
trap 'rm -rf "$build"' EXIT

GSL_KERNELS_NEWEST_ISA=$(python -P -c "import _gsl_kernels as k; print(k.instruction_sets()[-1])")
export GSL_KERNELS_NEWEST_ISA
cmake -S . -B "$build" -GNinja -DGSL_SANITIZE=ON --log-level=WARNING -DCMAKE_CXX_COMPILER=g++ \
  -DCMAKE_LIBRARY_OUTPUT_DIRECTORY="$build/module" -DPython_EXECUTABLE="$(command -v python)" \
  -Dpybind11_DIR="$(python -m pybind11 --cmakedir)"
cmake --build "$build"

# Python is not instrumented, so the runtime must be loaded first; it also never frees at exit.
LD_PRELOAD="$(g++ -print-file-name=libasan.so) $(g++ -print-file-name=libstdc++.so)" \
  ASAN_OPTIONS=detect_leaks=0 PYTHONPATH="$build/module:${PYTHONPATH:-}" \
  python -m pytest -q --capture=sys tests/ops -k "baseline or avx or neon" "$@"
