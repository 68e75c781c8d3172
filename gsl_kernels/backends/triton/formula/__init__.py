"""Runs a program of `backends.opcodes` as one fused kernel.

`sweep` launches it, and `source` writes it from the steps in `entries` and `outputs`, which work on
a `window` of pairs.
"""
