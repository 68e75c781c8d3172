"""EdgeConv's first linear layer, applied once to each point instead of once to each edge:

[A B]·[x_i, x_j - x_i] + b  =  ((A - B)·x_i + b) + B·x_j
"""

from copy import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, pad
from torch_geometric.nn import MLP, Linear

from ..backends.contracts import Edges
from ..backends.dtypes import accumulator, cast
from ..primitives.checks import autocast_dtype
from ..primitives.edges import aggregate
from ..primitives.registration import known_finite

MAX_LOSS = 256
"""The shortcut's rounding grows with the points, not their offsets: the largest ratio allowed."""


def has_hooks(module: nn.Module) -> bool:
    """Whether `module` has a hook, torch's or PyG's. If so, it must be called as it stands."""
    return any(hooks for name, hooks in vars(module).items() if name.endswith("_hooks"))


def _split_first_layer(network: Any) -> tuple[Any, nn.Module] | None:
    """The linear layer that `network` starts with, and the rest, which shares its state."""
    kind = type(network)  # a subclass may do anything
    if kind not in (nn.Linear, Linear, nn.Sequential, MLP) or has_hooks(network):
        return None
    if kind in (nn.Linear, Linear):
        return network, nn.Identity()
    layers = list(network.lins if kind is MLP else network)
    if not layers or (head := _split_first_layer(layers[0])) is None:
        return None
    rest = nn.Sequential(head[1], *layers[1:])
    if kind is not MLP:
        return head[0], rest
    shallow = copy(network)  # the same MLP, but for its list of linear layers
    vars(shallow)["lins"] = rest
    return head[0], shallow


def _sum_of_ends(source: Tensor, target: Tensor, edges: Tensor, backend: str) -> Tensor:
    """`source[j] + target[i]` on each edge, with no gathered copy of either."""
    rows, ends = torch.cat((source, target)), torch.stack((edges[0], edges[1] + len(source)), 1)
    total = aggregate(rows.new_ones(ends.shape), rows, Edges(None, ends), [len(ends)], backend)
    return cast(total, rows.dtype)


def _keeps_offsets(source: Tensor, target: Tensor, edges: Tensor) -> bool:
    """Whether the offsets between neighbours are large enough to survive the shortcut."""
    # Evenly spaced samples could all fall on one neighbour of each point, such as the point itself.
    spread = torch.linspace(0, 1, min(edges.shape[1], 1024), dtype=torch.float64).square()
    j, i = edges[:, (spread * (edges.shape[1] - 1)).long()]
    source, target = source.detach()[j], target.detach()[i]
    return bool(target.abs().sum() <= MAX_LOSS * (source - target).abs().sum())


def edge_messages(
    network: Any, source: Tensor, target: Tensor, edges: Tensor, backend: str
) -> Tensor:
    """`network([x_i, x_j - x_i])` on each edge."""
    d = source.shape[1]
    # In half precision, the difference of two rounded products would lose the neighbours' offsets.
    exact = source.dtype == target.dtype == accumulator(source.dtype) and not autocast_dtype(source)
    # A point that is not finite has no edges, but 0·NaN would reach the first layer's gradient.
    safe = known_finite(source) and known_finite(target)
    shortcut = exact and safe and _keeps_offsets(source, target, edges)
    parts = _split_first_layer(network) if shortcut else None
    if parts is None or parts[0].weight.shape[1] != 2 * d:
        source, target = pad(source, (d, 0)), torch.cat((target, -target), 1)
        return network(_sum_of_ends(source, target, edges, backend))
    first, rest = parts
    own, offset = first.weight.chunk(2, 1)
    source, target = linear(source, offset), linear(target, own - offset, first.bias)
    return rest(_sum_of_ends(source, target, edges, backend))
