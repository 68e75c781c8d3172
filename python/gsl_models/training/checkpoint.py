"""Checkpoints, from which an interrupted run goes on as if it had never stopped."""

import os
from collections.abc import Iterator
from dataclasses import replace
from hashlib import sha256
from itertools import product
from math import inf
from pathlib import Path
from time import monotonic
from typing import Any

import torch
from torch import Tensor

from ..data import features
from ..models.settings import Settings
from .loop import Callback, Trainer
from .storage import read_file, upgrade_weights, write_file

FORMAT = "gsl-models checkpoint"
VERSION = 2


class OtherRunError(ValueError):
    """The checkpoint belongs to other data, other settings or another seed."""


def _digest(trainer: Trainer, settings: Settings, x: Tensor, y: Tensor, *more: object) -> str:
    """A hash of the model's kind, its settings, the seed, the data and the split."""
    run = f"{type(trainer.model).__name__} {settings.identity()} {torch.initial_seed()}"
    digest, data, parts = sha256(run.encode()), trainer.task.data, [x]
    if features.is_sparse(x):
        x = features.to_csr(x)
        parts = [x.crow_indices(), x.col_indices(), x.values()]
    for part in (*parts, data.edge_index, data.edge_weight, y, *trainer.task.split, *more):
        if isinstance(part, Tensor) and part.numel():
            digest.update(str(part.shape).encode())
            digest.update(part.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _fingerprint(trainer: Trainer) -> str:
    data, vectors = trainer.task.data, trainer.task.shape.extras.get("vectors")
    bounds = (getattr(data, name, None) for name in ("batch", "node_ptr", "edge_ptr"))
    return _digest(trainer, trainer.settings, data.x, trainer.task.y, *bounds, vectors)


def _version_1_fingerprints(trainer: Trainer) -> Iterator[str]:
    """What version 1 may have recorded for this run.

    It rounded targets, and large integer features, to float32. It also took a data set's preset
    from the data's name, so the first preset and its scaling may not be among the settings.
    """
    now, x, y = trainer.settings, trainer.task.data.x, trainer.task.y
    y = y.float() if y.is_floating_point() else y
    presets, scalings = (now.preset, now.preset.partition(",")[2]), (now.scaling, "auto")
    for preset, scaling, hashed in product(presets, scalings, (x, x.float())):
        yield _digest(trainer, replace(now, preset=preset, scaling=scaling), hashed, y)


def _first_version(content: dict[str, Any]) -> int:
    return content.get("first version", content["version"])


class Checkpoint(Callback):
    """A callback that saves a run as it goes, and resumes it if `path` exists.

    It writes after the first epoch, after the last, and every `seconds` in between. The file is
    left for the caller to delete.

    Args:
        path: The checkpoint's file. One from a run with other data, settings or seed is refused.
        seconds: The least time between two writes.

    Examples:
        >>> import tempfile
        >>> import torch, gsl_models as gm
        >>> from torch_geometric.data import Data
        >>> y = torch.arange(40) % 2
        >>> data = Data(x=torch.randn(40, 4) + 6 * y[:, None], y=y)
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     checkpoint = gm.Checkpoint(f"{folder}/run.checkpoint")
        ...     for _ in range(2):
        ...         result = gm.fit("gcn", data, epochs=3, callbacks=[checkpoint])
        >>> checkpoint.resumed_at
        3
    """

    def __init__(self, path: str | os.PathLike[str], seconds: float = 2.0) -> None:
        self.path, self.seconds = Path(path), seconds
        self.resumed_at = 0
        """The epochs that the file held."""

    def first_version(self) -> int:
        """The format version in which the file's run began, or this one's if there is no file."""
        if not self.path.exists():
            return VERSION
        return _first_version(read_file(self.path, FORMAT, VERSION, "checkpoint"))

    def on_start(self, trainer: Trainer) -> None:
        self._run, self._written = _fingerprint(trainer), -inf
        self._first_version = VERSION
        if not self.path.exists():
            return
        content = read_file(self.path, FORMAT, VERSION, "checkpoint")
        self._first_version = _first_version(content)
        state, old = content["state"], content["version"] == 1
        if content["run"] not in (_version_1_fingerprints(trainer) if old else [self._run]):
            raise OtherRunError(
                f"{self.path} is the checkpoint of a run with other data, settings or seed"
            )
        if old:
            for weights in (state["model"], state["best"][2]):
                upgrade_weights(weights)
        trainer.load_state_dict(state)
        self.resumed_at = len(trainer.history)

    def on_epoch(self, trainer: Trainer) -> None:
        if trainer.finished or monotonic() - self._written >= self.seconds:
            content = {"run": self._run, "state": trainer.state_dict()}
            write_file(self.path, FORMAT, VERSION, content | {"first version": self._first_version})
            self._written = monotonic()
