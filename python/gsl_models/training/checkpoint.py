"""Checkpoints, from which an interrupted run goes on as if it had never stopped."""

import os
from hashlib import sha256
from math import inf
from pathlib import Path
from time import monotonic

import torch
from torch import Tensor

from ..data import features
from .loop import Callback, Trainer
from .storage import read_file, write_file

FORMAT = "gsl-models checkpoint"
VERSION = 1


class OtherRunError(ValueError):
    """The checkpoint belongs to other data, other settings or another seed."""


def _fingerprint(trainer: Trainer) -> str:
    task, model = trainer.task, trainer.model
    run = f"{type(model).__name__} {trainer.settings.identity()} {torch.initial_seed()}"
    digest = sha256(run.encode())
    x = task.data.x
    if features.is_sparse(x):
        x = features.to_csr(x)
    parts = (x.crow_indices(), x.col_indices(), x.values()) if features.is_sparse(x) else (x,)
    for part in (*parts, task.data.edge_index, task.data.edge_weight, task.y, *task.split):
        if isinstance(part, Tensor) and part.numel():
            digest.update(str(part.shape).encode())
            digest.update(part.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().data)
    return digest.hexdigest()


class Checkpoint(Callback):
    """Resumes from `path` if it exists, and writes it after the first epoch, after the last, and
    every `seconds` in between. The file is left for the caller to delete."""

    def __init__(self, path: str | os.PathLike[str], seconds: float = 2.0) -> None:
        self.path, self.seconds = Path(path), seconds
        self.resumed_at = 0
        """The epochs that the file held."""

    def on_start(self, trainer: Trainer) -> None:
        self._run, self._written = _fingerprint(trainer), -inf
        if not self.path.exists():
            return
        content = read_file(self.path, FORMAT, VERSION, "checkpoint")
        if content["run"] != self._run:
            raise OtherRunError(
                f"{self.path} is the checkpoint of a run with other data, settings or seed"
            )
        trainer.load_state_dict(content["state"])
        self.resumed_at = len(trainer.history)

    def on_epoch(self, trainer: Trainer) -> None:
        if trainer.finished or monotonic() - self._written >= self.seconds:
            content = {"run": self._run, "state": trainer.state_dict()}
            write_file(self.path, FORMAT, VERSION, content)
            self._written = monotonic()
