#!/bin/sh
# The checks of the GPU kernels that plain `pytest` leaves out: their machine code, and the oldest
# supported Triton beside the installed one. Needs no GPU. Run it from the repository root.
# With --full, the oldest Triton takes every check and test, and not a sample.
set -eu
oldest=$(mktemp -d)
trap 'rm -rf "$oldest"' EXIT

compile="sm90 and (nearest or masked or small or large or step or sparse) and kernels_fit or kept or conflicted"
interpret="(test_ties_go_to and screen) or test_every_step or take_one_scan or small_graphs or equal_keys_tie"
tests="tests/gpu tests/ops/test_properties.py"
if [ "${1-}" = --full ]; then
  compile="not nvcc and not cuda_kernels"
  interpret="triton or screen or cuda or test_formula"
  tests="tests/gpu tests/ops"
fi

TRITON_INTERPRET=0 python -m pytest -q tests/gpu/check_compiled.py

python -m pip install -q --no-deps --no-compile --target "$oldest" 'triton==3.6.*'
export PYTHONPATH="$oldest${PYTHONPATH:+:$PYTHONPATH}"
TRITON_INTERPRET=0 python -m pytest -q tests/gpu/check_compiled.py -k "$compile"
python -m pytest -q $tests -k "$interpret"
