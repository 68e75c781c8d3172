#!/bin/sh
# The checks of the GPU kernels that plain `pytest` leaves out: their machine code, and the oldest
# supported Triton beside the installed one. Needs no GPU. Run it from the repository root.
set -eu
oldest=$(mktemp -d)
trap 'rm -rf "$oldest"' EXIT

TRITON_INTERPRET=0 python -m pytest -q tests/gpu/check_compiled.py

python -m pip install -q --no-deps --no-compile --target "$oldest" 'triton==3.6.*'
export PYTHONPATH="$oldest${PYTHONPATH:+:$PYTHONPATH}"
TRITON_INTERPRET=0 python -m pytest -q tests/gpu/check_compiled.py -k "(90 and not cuda) or two_blocks"
python -m pytest -q tests/ops/test_properties.py -k "screen"
