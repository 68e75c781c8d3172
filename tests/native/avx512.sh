#!/usr/bin/env bash
# Runs the conformance suite on the AVX-512 kernels of a CPU that lacks them, with the intrinsics
# of avx512/immintrin.h. Needs AVX2, Debian's libsimde-dev, cmake, ninja, and the package installed.
set -euo pipefail
cd "$(dirname "$0")/../.."
sets=$(python -P -c "import _gsl_kernels; print(*_gsl_kernels.instruction_sets())")
if [[ $sets == *avx512* ]]; then
  echo "This CPU has AVX-512, so pytest itself tests those kernels."
  exit
fi
build=$(mktemp -d)
trap 'rm -rf "$build"' EXIT

cmake -S tests/native/avx512 -B "$build" -GNinja --log-level=WARNING
cmake --build "$build"
# Left out: large inputs that only vary the number of threads.
python -m pytest -q tests/ops -p native.relay --relay "$build/relay" \
  -k "relayed and not depend_on" "$@"
