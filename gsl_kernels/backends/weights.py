"""A selection's last steps in torch: from ranks to scores, and from scores to weights.

Each works on `[..., k]`, with a row's best first.
"""

from math import inf

import torch
from torch import Tensor

from .contracts import Selection


def final_scores(job: Selection, ranks: Tensor, padding: Tensor) -> Tensor:
    """`f(scale·(ranks + u))` for the ranks `pair + v` of a job's kept keys; -inf in padding."""
    z = ranks if job.query_bias is None else ranks + job.query_bias[..., None]
    if job.row_scale is not None:  # an infinite rank in padding would make its gradient NaN
        z = z.masked_fill(padding, 0) * job.row_scale[..., None]
    elif job.scale != 1:
        z = z * job.scale
    return activate(z, job.slope).masked_fill(padding, -inf)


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
