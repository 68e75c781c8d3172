"""Random deletion and addition of edges, for robustness experiments."""

from copy import copy
from dataclasses import replace

import torch
from torch import Tensor
from torch_geometric.data import Data

from .graphs import GraphSet


def _pair_keys(edges: Tensor, size: int) -> Tensor:
    return edges.amin(0) * size + edges.amax(0)


def _new_pairs(taken: Tensor, ptr: Tensor, add: float, generator: torch.Generator) -> Tensor:
    """Keys of distinct absent pairs: `add` times as many in each graph as it has, if they fit."""
    size, sizes = int(ptr[-1]), ptr.diff()

    def counts(keys: Tensor) -> Tensor:
        owner = torch.searchsorted(ptr, keys // size, right=True) - 1
        return torch.bincount(owner, minlength=len(sizes))

    have = counts(taken[taken // size != taken % size])
    missing = torch.minimum((have * add).round().long(), sizes * (sizes - 1) // 2 - have)
    new = taken[:0]
    while bool(missing.any()):
        owner = torch.repeat_interleave(missing)
        draws = torch.randint(2**62, (2, len(owner)), generator=generator)
        ends = ptr[owner] + draws % sizes[owner]
        keys = _pair_keys(ends[:, ends[0] != ends[1]], size).unique()
        keys = keys[~torch.isin(keys, torch.cat((taken, new)))]
        new, missing = torch.cat((new, keys)), missing - counts(keys)
    return new


def perturb_edges(
    edges: Tensor, weights: Tensor | None, ptr: Tensor, delete: float, add: float, seed: int
) -> tuple[Tensor, Tensor | None]:
    """Deletes a fraction of the linked pairs and links new ones, both ways and within a graph.

    `ptr` holds the first node of each graph, and then the number of nodes.
    """
    generator, size = torch.Generator().manual_seed(seed), int(ptr[-1])
    pairs, pair = _pair_keys(edges, size).unique(return_inverse=True)
    keep = (torch.randperm(len(pairs), generator=generator) >= round(delete * len(pairs)))[pair]
    new = _new_pairs(pairs, ptr, add, generator)
    added = torch.stack((new // size, new % size))
    if weights is not None:
        weights = torch.cat((weights[keep], weights.new_ones(2 * len(new))))
    return torch.cat((edges[:, keep], added, added.flip(0)), 1), weights


def perturb(data: Data | GraphSet, delete: float, add: float, seed: int) -> Data | GraphSet:
    """A copy of `data` with its edges perturbed."""
    if not (delete or add) or data.edge_index is None:
        return data
    if isinstance(data, Data):
        data, ptr = copy(data).cpu(), torch.tensor([0, data.num_nodes])
        data.edge_index, data.edge_weight = perturb_edges(
            data.edge_index, data.edge_weight, ptr, delete, add, seed
        )
        return data
    ptr = data.node_ptr
    edges = data.edge_index + ptr[:-1].repeat_interleave(data.edge_ptr.diff())
    edges, weights = perturb_edges(edges, data.edge_weight, ptr, delete, add, seed)
    owner, order = (torch.searchsorted(ptr, edges[0], right=True) - 1).sort(stable=True)
    return replace(
        data,
        edge_index=edges[:, order] - ptr[owner],
        edge_ptr=torch.searchsorted(owner, torch.arange(len(ptr))),
        edge_weight=None if weights is None else weights[order],
    )
