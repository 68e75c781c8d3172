"""A selection's last steps in torch: from ranks to scores, and from scores to weights.

Each works on `[..., k]`, with a row's best first.
"""

from math import inf

import torch
from torch import Tensor

from .contracts import Selected, Selection


def final_scores(job: Selection, ranks: Tensor, padding: Tensor, scaled: bool = False) -> Tensor:
    """`f(scale·(ranks + u))` for the ranks `pair + v` of a job's kept keys; -inf in padding.

    With `scaled`, the ranks are `scale·(pair + v) + mask`, as under a float mask, and the result
    is `f(ranks + scale·u)`.
    """
    scale = job.scale if job.row_scale is None else job.row_scale[..., None]
    z = ranks
    if job.query_bias is not None:
        z = z + (scale * job.query_bias[..., None] if scaled else job.query_bias[..., None])
    if job.row_scale is not None:  # an infinite rank in padding would make its gradient NaN
        z = z.masked_fill(padding, 0)
    if not scaled and (job.row_scale is not None or job.scale != 1):
        z = z * scale
    return activate(z, job.slope).masked_fill(padding, -inf)


def with_weights(job: Selection, values: Tensor, indices: Tensor) -> Selected:
    """Adds the softmax if the job asks for it. Padding weighs 0, even in a row with a NaN."""
    return values, indices, softmax(values).masked_fill(indices < 0, 0) if job.softmax else None


def softmax(values: Tensor) -> Tensor:
    """Softmax of each row; zeros for a row that is all -inf."""
    empty = values[..., :1] == -inf
    return values.masked_fill(empty, 0).softmax(-1).masked_fill(empty, 0)


def sparsemax(values: Tensor) -> Tensor:
    """The projection of each row on the simplex; zeros for a row that is all -inf."""
    best = values[..., :1].detach()
    # Nothing 1 or more below the best has weight, so the clamp changes no result.
    z = (values - best.masked_fill(best == -inf, 0)).clamp_min(-2)
    rank = torch.arange(1, z.shape[-1] + 1, device=z.device)
    support = 1 + rank * z > z.cumsum(-1)
    level = ((z * support).sum(-1, keepdim=True) - 1) / support.sum(-1, keepdim=True)
    return ((z - level).clamp_min(0) * support).masked_fill(best == -inf, 0)


def activate(z: Tensor, slope: float) -> Tensor:
    """A score's last step: z where it is positive, else slope·z."""
    if slope == 1:
        return z
    return z.relu() if slope == 0 else torch.nn.functional.leaky_relu(z, slope)
