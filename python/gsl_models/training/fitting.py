"""`fit`: from a model's name and some data to a trained model."""

from collections.abc import Callable, Sequence
from math import nan
from typing import Any

import torch

from ..data import Split
from ..models import find_model
from ..presets import resolve
from .checkpoint import Checkpoint
from .devices import find_device, seeded
from .inputs import checked_data, has_edges, level_of
from .loop import Callback, Trainer
from .progress import ProgressBar
from .result import Result
from .tasks import Task


def make_trainer(
    name: str,
    data: Any,
    seed: int = 0,
    device: str | torch.device | None = None,
    *,
    split: Split | None = None,
    callbacks: Sequence[Callback] = (),
    trainer: Callable[..., Trainer] = Trainer,
    **settings: Any,
) -> Trainer:
    """All of `fit` that comes before the first epoch. Weights come from torch's generator."""
    spec, data = find_model(name), checked_data(data)
    chosen = resolve(spec, level_of(data), has_edges(data), settings)
    task = Task(data, chosen, seed, split)
    # A value that the presets set anyway passes, so that a result's settings can be reused.
    usual = resolve(spec, level_of(data), has_edges(data), {"preset": chosen.preset})
    # So does any value of a run that has begun, as its checkpoint accepts no others.
    begun = any(isinstance(each, Checkpoint) and each.path.exists() for each in callbacks)
    for key, need in () if begun else chosen.unused(task.shape).items():
        if need is not None and getattr(chosen, key) != getattr(usual, key):
            raise ValueError(f"{key} would have no effect here: it needs {need}")
    model = spec.build(task.shape, chosen)
    task.fit_scalers(model)
    model.fit_inputs(task.data)
    return trainer(model.to(find_device(device)), task, callbacks)


def fit(
    name: str,
    data: Any,
    seed: int = 0,
    device: str | torch.device | None = None,
    *,
    split: Split | None = None,
    progress: bool | str = False,
    callbacks: Sequence[Callback] = (),
    trainer: Callable[..., Trainer] = Trainer,
    **settings: Any,
) -> Result:
    """Trains the model `name`, and keeps the weights of its best epoch on validation.

    Args:
        name: Such as "dgsln", "dgsln-h", "idgl" or "gcn".
        data: A PyG `Data`, to predict its nodes; or a data set or list of graphs, to predict each
            graph. `x` is `[nodes, features]`, and edges and masks are optional. `y` holds classes
            numbered from 0, or floats to regress; -1 or NaN marks an unlabelled example.
        seed: Decides the weights, dropout, and any split that has to be drawn. The caller's
            random state is left as it was.
        device: A CUDA device if there is one, else the CPU, by default.
        split: Training, validation and test indices, in place of masks or a drawn split.
        progress: Show a progress bar; a string labels it.
        callbacks: Called around each epoch.
        trainer: A subclass of `Trainer` to use in its place.
        **settings: Fields of the model's `Settings`. One that is unknown, or that would have no
            effect, is an error.

    Returns:
        The trained model, with its scores and its learned graph.

    Examples:
        >>> import torch, gsl_models as gm
        >>> from torch_geometric.data import Data
        >>> y = torch.arange(40) % 2
        >>> data = Data(x=torch.randn(40, 4) + 6 * y[:, None], y=y)
        >>> result = gm.fit("dgsln", data, epochs=30, k=5)
        >>> result.test_score > 0.8
        True
    """
    device = find_device(device)
    if progress:
        callbacks = [*callbacks, ProgressBar(progress if isinstance(progress, str) else name)]
    with seeded(seed, device), torch.enable_grad():
        run = make_trainer(
            name, data, seed, device, split=split, callbacks=callbacks, trainer=trainer, **settings
        )
        run.run()
        val, test = (run.evaluate(ids)["score"] if len(ids) else nan for ids in run.task.split[1:])
    name = find_model(name).name
    return Result(name, run.model, val, test, run.history, run.task.split, run.task.data)
