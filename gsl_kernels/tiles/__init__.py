"""Formulas over all pairs of nodes, evaluated a tile at a time and never stored.

`formula` builds them, `program` flattens them into the steps that a back end runs on each tile,
`gradient` differentiates those steps into more of the same, and `sweep` runs them under autograd.
"""
