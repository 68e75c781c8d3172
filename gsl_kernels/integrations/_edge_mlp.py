"""EdgeConv's first linear layer, applied once to each point instead of once to each edge:

[A B]·[x_i, x_j - x_i] + b  =  ((A - B)·x_i + b) + B·x_j
"""

from copy import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear
from torch_geometric.nn import MLP, Linear

from .._checks import accumulator, autocast_dtype
from .._products import aggregate
from ..backends.base import Edges


def has_hooks(module: nn.Module) -> bool:
    """Torch's or PyG's. Whoever set one expects the module to be called as it stands."""
    return any(hooks for name, hooks in vars(module).items() if name.endswith("_hooks"))


def _split(network: Any) -> tuple[Any, nn.Module] | None:
    """The linear layer that `network` starts with, and the rest, which shares its state."""
    kind = type(network)  # a subclass may do anything
    if kind not in (nn.Linear, Linear, nn.Sequential, MLP) or has_hooks(network):
        return None
    if kind in (nn.Linear, Linear):
        return network, nn.Identity()
    layers = list(network.lins if kind is MLP else network)
    if not layers or (head := _split(layers[0])) is None:
        return None
    rest = nn.Sequential(head[1], *layers[1:])
    if kind is not MLP:
        return head[0], rest
    shallow = copy(network)
    shallow._modules = {**network._modules, "lins": rest}
    return head[0], shallow


def edge_messages(
    network: Any, source: Tensor, target: Tensor, edges: Tensor, backend: str
) -> Tensor | None:
    """`network([x_i, x_j - x_i])` on each edge, or None where the shortcut does not suit."""
    # In half precision, the difference of two rounded products would lose the neighbours' offsets.
    exact = source.dtype == target.dtype == accumulator(source.dtype) and not autocast_dtype(source)
    if not exact or torch.compiler.is_compiling() or (parts := _split(network)) is None:
        return None
    first, rest = parts
    if first.weight.shape[1] != 2 * source.shape[1]:
        return None
    own, offset = first.weight.chunk(2, 1)
    rows = torch.cat((linear(source, offset), linear(target, own - offset, first.bias)))
    ends = torch.stack((edges[0], edges[1] + len(source)), 1)
    return rest(aggregate(rows.new_ones(ends.shape), rows, Edges(None, ends), [len(ends)], backend))
