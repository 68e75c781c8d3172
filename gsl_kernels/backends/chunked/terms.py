"""Pair scores and edge terms in torch, for all the primitives of the chunked back end."""

import torch
from torch import Tensor

CHUNK = 1 << 21
"""Elements in the largest temporary."""

TERMS = {"difference": lambda x: x, "sign": torch.sign, "distance": torch.abs}


def pair_values(pair: str, query: Tensor, key: Tensor, weight: Tensor | None) -> Tensor:
    # A sum over the last dimension, unlike a matrix product, gives equal rows equal bits.
    if pair == "l2":
        return -(query - key).square_().sum(-1)
    if weight is not None:
        return (query - key).abs_().mul_(weight).sum(-1)
    return (query * key).sum(-1)
