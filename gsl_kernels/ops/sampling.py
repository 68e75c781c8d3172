"""The choice of queries for the degree-sampled mode, `rows=`."""

from numbers import Integral

import torch
from torch import Tensor

from ..primitives import checks
from ..primitives.indices import check_batch, checked_index


def sample_sizes(sizes: Tensor, sample: int | float) -> Tensor:
    """How many nodes to take from graphs of these `sizes`: a count, or a fraction rounded up.

    Args:
        sizes: `[graphs]`, integers.
        sample: An int is a count for each graph, and a float a fraction of each.

    Returns:
        `[graphs]`, each at most its graph's size.

    Examples:
        >>> import torch, gsl_kernels as gk
        >>> gk.sample_sizes(torch.tensor([3, 100]), 0.07)
        tensor([1, 7])
    """
    checks.check_tensor("sizes", sizes, checks.INTEGERS)
    if isinstance(sample, Integral):
        checks.check_count("sample", sample, 0)
        return sizes.clamp_max(min(int(sample), torch.iinfo(sizes.dtype).max))
    checks.check_fraction("sample", sample)
    # 0.07 · 100 is just above 7 in floating point, and must not round up to 8.
    return (sizes.cpu().double() * (sample * (1 - 1e-12))).ceil().to(sizes)


def lowest_degree_nodes(
    edge_index: Tensor, num_nodes: int, sample: int | float, batch: Tensor | None = None
) -> Tensor:
    """The nodes of lowest in-degree in each graph, in ascending order; ties to the lower index.

    Args:
        edge_index: `[2, edges]`, with the targets in row 1.
        num_nodes: The number of nodes in all graphs together.
        sample: An int is a count for each graph, a float a fraction of each, rounded up.
        batch: `[num_nodes]`, the sorted graph id of each node.

    Returns:
        `[s]`, for the `rows` argument of `topk`.

    Examples:
        >>> import torch, gsl_kernels as gk
        >>> edge_index = torch.tensor([[1, 2, 0], [0, 0, 2]])
        >>> gk.lowest_degree_nodes(edge_index, 4, 0.5)
        tensor([1, 3])
    """
    checks.check_edge_index(edge_index)
    num_nodes = checks.check_count("num_nodes", num_nodes, 0)
    least, most = map(int, edge_index.aminmax()) if edge_index.numel() else (0, -1)
    if least < 0 or most >= num_nodes:  # only for its error: its copy would double the time
        checked_index(edge_index, "edge_index", 0, num_nodes, False)
    target = edge_index[1]
    degree = torch.bincount(target, minlength=num_nodes)
    if batch is None:
        return _lowest(degree, int(sample_sizes(torch.tensor([num_nodes], device="cpu"), sample)))
    checks.check_vector("batch", batch, checks.INTEGERS, edge_index.device, num_nodes)
    check_batch("batch", batch)

    _, graph, sizes = batch.unique_consecutive(return_inverse=True, return_counts=True)
    counts = sample_sizes(sizes, sample)
    order = (graph * (len(target) + 1) + degree).argsort(stable=True)
    chosen = (
        torch.arange(num_nodes, device=order.device) < (sizes.cumsum(0) - sizes + counts)[graph]
    )
    return torch.empty_like(chosen).scatter_(0, order, chosen).nonzero().squeeze(1)


def _lowest(degree: Tensor, count: int) -> Tensor:
    """The `count` nodes of lowest degree in one graph. A histogram finds the cut, with no sort."""
    at_most = degree.bincount(minlength=1).cumsum(0)
    cut = int((at_most < count).sum())
    tied = (degree == cut).nonzero().squeeze(1)
    chosen = (degree <= cut).index_fill_(0, tied[len(tied) - (int(at_most[cut]) - count) :], False)
    return chosen.nonzero().squeeze(1)
