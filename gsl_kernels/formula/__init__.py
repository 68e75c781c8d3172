"""The tile language: formulas over all pairs of nodes, evaluated a tile at a time, never stored.

`nodes` builds them from the opcodes in `backends.opcodes`, and `ranking` builds those of a score.
`program` flattens them into the steps that a back end runs on each tile, `gradient` differentiates
those steps into more of the same, and `sweep` runs them under autograd. `matrix` writes a formula
out in memory, and `cache` has later sweeps read scores from there.
"""
