"""Farthest point sampling, with PyG's signature."""

from math import ceil
from typing import Any

import torch
from torch import Tensor

from .. import backends
from ..backends.contracts import FarthestJob
from ..backends.csr import offsets
from ..backends.dtypes import accumulator, cast
from ..primitives import checks
from ..primitives.indices import check_batch
from ..primitives.registration import known_finite, operator
from .clouds import as_batch, as_points, finite_rows


def _sample_counts(sizes: Tensor, graphs: Tensor, ratio: Tensor) -> Tensor:
    """⌈ratio·size⌉ in float32, as in pyg-lib, for the `graphs` that have `sizes` points."""
    valid = (ratio > 0) & (ratio <= 1)
    if not bool(valid.all()):
        raise ValueError(f"ratio must be above 0 and at most 1, got {float(ratio[~valid][0])}")
    ratio = ratio.flatten().float().to(sizes.device)
    if len(ratio) != 1:
        if len(graphs) and len(ratio) <= (last := int(graphs[-1])):
            raise ValueError(f"ratio must have an entry for graph {last}, but has {len(ratio)}")
        ratio = ratio[graphs.long()]
    return torch.minimum((sizes.float() * ratio).ceil().long().clamp(min=1), sizes)


def _like_samples(x: Tensor, _: Any, ratio: Tensor, *__: Any) -> Tensor:
    count: Any
    if x.is_meta:  # as if it were one cloud
        count = ceil(x.shape[0] * (1 if ratio.is_meta else float(ratio.float().max())))
    else:
        count = torch.library.get_ctx().new_dynamic_size()
    return x.new_empty(count, dtype=torch.int64)


@operator(_like_samples)
def farthest_points(
    x: Tensor, batch: Tensor | None, ratio: Tensor, seed: Tensor | None, backend: str
) -> Tensor:
    """The samples among the finite points. The op draws nothing itself: `seed` gives the starts."""
    kernels = backends.resolve(backend, x.device)
    checks.check_key_count(len(x))
    if batch is not None:
        check_batch("batch", batch)
    rows = None if known_finite(x) else finite_rows(x)
    if rows is not None:
        x, batch = x[rows], None if batch is None else batch[rows]
    if batch is None:
        graphs, sizes = torch.tensor([[0], [len(x)]], device=x.device)
    else:
        graphs, sizes = batch.unique_consecutive(return_counts=True)
    ptr, out_ptr = offsets(sizes), offsets(_sample_counts(sizes, graphs, ratio))
    out, start = ptr.new_empty(int(out_ptr[-1])), ptr[:-1]
    if not len(out):
        return out
    if seed is not None:
        generator = torch.Generator().manual_seed(int(seed))
        draws = torch.randint(2**62, sizes.shape, generator=generator, device="cpu")
        start = start + draws.to(x.device) % sizes
    points = cast(x if x.shape[1] else x.new_zeros(len(x), 1), accumulator(x.dtype))
    kernels.farthest_points(FarthestJob(points.contiguous(), ptr, out_ptr, start, out))
    return out if rows is None else rows[out]


def fps(
    x: Tensor,
    batch: Tensor | None = None,
    ratio: float | Tensor = 0.5,
    random_start: bool = True,
    batch_size: int | None = None,
    *,
    backend: str = "auto",
) -> Tensor:
    """Farthest point sampling: each sample is the point farthest from all earlier ones.

    It is exact. Ties go to the lower index, and no point is taken twice, even among duplicates. A
    point with a NaN or infinite coordinate is never taken, and does not count in its graph's size.

    Args:
        x: `[n, d]`, the points. Further dimensions are flattened into the features.
        batch: `[n]`, the sorted graph id of each point. Each graph is sampled by itself.
        ratio: A graph gives ⌈ratio·size⌉ samples, computed in float32. It is above 0 and at most 1.
            A tensor has one ratio, or one for each graph id.
        random_start: Start each graph at a point drawn by torch's generator, which
            `torch.manual_seed` seeds. Otherwise at its first point.
        batch_size: Unused: `batch` says all that is needed.
        backend: "auto", or a name from `available_backends()`.

    Returns:
        `[samples]`: rows of `x`, graph by graph, in the order in which they were taken.

    Examples:
        >>> import torch
        >>> import gsl_kernels as gk
        >>> gk.fps(torch.tensor([[0.0], [1.0], [3.0], [7.0]]), ratio=0.75, random_start=False)
        tensor([0, 3, 2])
    """
    x = as_points("x", x.flatten(1) if isinstance(x, Tensor) and x.dim() > 2 else x)
    checks.check_choice("backend", backend, backends.NAMES)
    if isinstance(ratio, Tensor):
        checks.check_tensor("ratio", ratio, checks.FLOATS)
        if ratio.dim() > 1:
            raise ValueError(f"ratio must have shape [] or [graphs], got {list(ratio.shape)}")
    else:
        checks.check_number("ratio", ratio)
        ratio = torch.tensor(float(ratio), dtype=torch.float64, device="cpu")
    seed = torch.randint(2**62, (), device="cpu") if random_start else None
    return farthest_points(x, as_batch("batch", batch, x), ratio.detach(), seed, backend)
