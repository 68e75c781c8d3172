"""Measured changes to the defaults in `tuning.py`, by a GPU's major compute capability.

`bench/gpu.py` writes this file.
"""

TUNED: dict[int, dict[str, int | tuple[int, ...]]] = {}
