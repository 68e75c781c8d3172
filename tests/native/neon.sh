#!/usr/bin/env bash
# Cross-compiles the NEON kernels and runs the conformance suite on them under qemu-user.
# Needs Debian's g++-aarch64-linux-gnu and qemu-user, cmake, ninja, and the package installed.
set -euo pipefail
cd "$(dirname "$0")/../.."
build=$(mktemp -d)
trap 'rm -rf "$build"' EXIT

cmake -S . -B "$build" -GNinja -DGSL_PYTHON=OFF --log-level=WARNING \
  -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 \
  -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++
cmake --build "$build"
aarch64-linux-gnu-g++ -std=c++17 -O1 -fopenmp -Icsrc tests/native/relay.cpp \
  "$build/libcpu_kernels.a" -o "$build/relay"

# Left out: large inputs, which are slow to emulate and reach no code particular to NEON.
python -m pytest -q tests/ops -p native.relay \
  --relay "qemu-aarch64 -L /usr/aarch64-linux-gnu $build/relay" \
  -k "relayed and not screen and not tree and not depend_on" "$@"
