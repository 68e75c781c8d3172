"""How IDGL's graph and scores move from one iteration to the next."""

from math import nan
from numbers import Integral

import torch
from torch import Tensor
from torch_geometric.data import Data

from ..models.idgl import IDGL
from .devices import seeded
from .inputs import as_float
from .result import Result
from .tasks import score


@torch.no_grad()
def convergence(result: Result, iterations: int | None = None) -> list[dict[str, float]]:
    """How a trained IDGL model's graph and scores change from one iteration to the next.

    Args:
        result: From `fit`, with "idgl" or "idgl-anchor".
        iterations: Run exactly this many, in place of the stopping rule.

    Returns:
        A record for each pass, from pass 0, in evaluation mode. Each has `iteration`, `val_score`,
        `test_score` and `change`: the ratio that the stopping rule compares with `tolerance`, NaN
        for pass 0. For a data set, `change` is the mean over the validation and test graphs still
        iterating, and one that has stopped keeps its prediction.

    Examples:
        >>> import torch, gsl_models as gm
        >>> from torch_geometric.data import Data
        >>> y = torch.arange(40) % 2
        >>> data = Data(x=torch.randn(40, 4) + 6 * y[:, None], y=y)
        >>> records = gm.convergence(gm.fit("idgl", data, epochs=2), iterations=2)
        >>> [record["iteration"] for record in records]
        [0, 1, 2]
    """
    model, data, (_, val, test) = result.model, result.data, result.split
    if not isinstance(model, IDGL):
        raise ValueError(f"only idgl and idgl-anchor iterate, not {result.name}")
    if data is None or data.y is None:
        raise ValueError("the result must hold its labelled data, which a graph task's file omits")
    if iterations is not None and (not isinstance(iterations, Integral) or iterations < 0):
        raise ValueError(f"iterations must be a whole number, 0 or more, got {iterations!r}")
    ids, y = torch.cat((val, test)), torch.as_tensor(data.y).cpu()
    y = y.reshape(len(y), -1)[ids]
    y = model.scaled_targets(as_float(y)).cpu() if model.shape.regression else y.long().squeeze(1)
    if isinstance(data, Data):
        batches = iter([data])
    else:
        chunks = (ids if len(ids) else result.split.train).split(result.settings.batch_size)
        batches = map(data.batch, chunks)
    logits, changes = [], []
    for batch in batches:
        with seeded(0, model.device):  # the anchors of `Result.output`
            output = model.eval().run(model.prepare(batch), iterations, record=True)
        logits.append(output.passes.cpu()[:, ids if isinstance(data, Data) else slice(None)])
        changes.append(output.changes.cpu())

    def scored(values: Tensor, part: slice) -> float:
        return score(values[part], y[part]) if len(y[part]) else nan

    records = []
    for t in range(max(map(len, logits))):
        values = torch.cat([passes[min(t, len(passes) - 1)] for passes in logits])
        records.append(
            {
                "iteration": t,
                "change": float(torch.cat([c[t] for c in changes if t < len(c)]).nanmean()),
                "val_score": scored(values, slice(len(val))),
                "test_score": scored(values, slice(len(val), None)),
            }
        )
    return records
