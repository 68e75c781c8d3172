"""The training loop: epochs, validation, early stopping."""

from collections.abc import Iterator, Sequence
from math import cos, inf, isfinite, pi
from time import perf_counter
from typing import Any

import torch
from torch import Tensor

from ..models import Model
from .tasks import Batch, Task, score, task_loss


class Callback:
    """Watches training, for progress or checkpoints. Override what is needed.

    Examples:
        >>> import torch, gsl_models as gm
        >>> from torch_geometric.data import Data
        >>> y = torch.arange(40) % 2
        >>> data = Data(x=torch.randn(40, 4) + 6 * y[:, None], y=y)
        >>> from gsl_models.training import Callback
        >>> class Count(Callback):
        ...     def on_epoch(self, trainer):
        ...         print(len(trainer.history))
        >>> result = gm.fit("gcn", data, epochs=2, callbacks=[Count()])
        1
        2
    """

    def on_start(self, trainer: "Trainer") -> None:
        """Before the first epoch: the place to call `trainer.load_state_dict`."""

    def on_epoch(self, trainer: "Trainer") -> None:
        """After each epoch, whose record is `trainer.history[-1]`."""

    def on_end(self, trainer: "Trainer") -> None:
        """After the last epoch, or an error."""


class Trainer:
    """Trains `model` on `task`, and leaves it with the weights of its best epoch.

    A subclass may change how examples are shared out (`batches`), how gradients are found
    (`backward`), or how predictions are gathered (`predictions`).

    Args:
        model: The model, on its device.
        task: The data, its labels and its split.
        callbacks: Called around each epoch.

    Examples:
        >>> import torch, gsl_models as gm
        >>> from torch_geometric.data import Data
        >>> y = torch.arange(40) % 2
        >>> data = Data(x=torch.randn(40, 4) + 6 * y[:, None], y=y)
        >>> from gsl_models.training import Trainer
        >>> class Clipped(Trainer):
        ...     def backward(self, batch):
        ...         loss = super().backward(batch)
        ...         torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        ...         return loss
        >>> len(gm.fit("gcn", data, epochs=2, trainer=Clipped).history)
        2
    """

    def __init__(self, model: Model, task: Task, callbacks: Sequence[Callback] = ()) -> None:
        self.model, self.task, self.callbacks = model, task, callbacks
        self.settings = model.settings
        self.optimizer = model.make_optimizer()
        self.history: list[dict[str, float]] = []
        self.best_rank, self.best_epoch = [-inf, -inf], 0
        self.best_weights: dict[str, Tensor] = {}

    def run(self) -> None:
        """Trains until `finished`, and then restores the best epoch's weights."""
        try:
            for callback in self.callbacks:
                callback.on_start(self)
            while not self.finished:
                self.run_epoch()
                for callback in self.callbacks:
                    callback.on_epoch(self)
        finally:
            for callback in self.callbacks:
                callback.on_end(self)
        self.model.set_epoch(self.best_epoch)
        self.model.load_state_dict(self.best_weights)
        self.model.zero_grad()
        self.model.eval()

    @property
    def finished(self) -> bool:
        """Whether the epochs, or the patience after any warm-up, have run out."""
        done = len(self.history)
        stalled = done - self.best_epoch > self.settings.patience
        return done >= self.settings.epochs or (stalled and done > self.model.warmup_epochs)

    def run_epoch(self) -> None:
        """Trains for one epoch, validates, and appends a record to `history`."""
        epoch, start, split = len(self.history), perf_counter(), self.task.split
        self.model.set_epoch(epoch)
        if self.settings.anneal:
            for group in self.optimizer.param_groups:
                first = group.setdefault("initial_lr", group["lr"])
                group["lr"] = first * (1 + cos(pi * epoch / self.settings.epochs)) / 2
        record = {"epoch": epoch, "train_loss": self.train_epoch()}
        if not isfinite(record["train_loss"]):
            raise FloatingPointError(
                f"the training loss is {record['train_loss']} in epoch {epoch}: "
                "lower lr, or scale the features"
            )
        figures = self.evaluate(split.val if len(split.val) else split.train)
        record |= {f"val_{name}": value for name, value in figures.items()}
        monitor = self.settings.monitor
        # Scores tie often on a small validation set; the loss decides between them.
        rank = [figures[monitor] * (1 if monitor == "score" else -1), -figures["loss"]]
        if rank > self.best_rank or epoch in (0, self.model.warmup_epochs):
            self.best_rank, self.best_epoch = rank, epoch
            self.best_weights = {k: v.clone() for k, v in self.model.state_dict().items()}
        self.history.append(record | {"seconds": perf_counter() - start})

    def batches(self, ids: Tensor, training: bool) -> Iterator[Batch]:
        """The examples `ids` in batches, shuffled for training."""
        return self.task.batches(self.model, ids, training)

    def train_epoch(self) -> float:
        """One pass over the training examples. Returns their mean loss."""
        self.model.train()
        total, count = 0.0, 0
        for batch in self.batches(self.task.split.train, True):
            self.optimizer.zero_grad()
            loss = self.backward(batch)
            self.optimizer.step()
            total, count = total + float(loss) * len(batch.target), count + len(batch.target)
        return total / max(count, 1)

    def backward(self, batch: Batch) -> Tensor:
        """Leaves the gradients of one batch in the model. Returns its loss."""
        loss = self.model.loss(self.model(batch.state), batch.criterion)
        loss.backward()
        return loss.detach()

    @torch.no_grad()
    def predictions(self, ids: Tensor) -> tuple[Tensor, Tensor, float]:
        """The logits and targets of the examples `ids`, and the sum of their whole losses."""
        self.model.eval()
        logits, targets, total = [], [], 0.0
        for batch in self.batches(ids, False):
            output = self.model(batch.state)
            logits.append(batch.select(output.logits))
            targets.append(batch.target)
            if self.settings.monitor == "objective":
                total += float(self.model.loss(output, batch.criterion)) * len(batch.target)
        return torch.cat(logits), torch.cat(targets), total

    def evaluate(self, ids: Tensor) -> dict[str, float]:
        """The "score" and task "loss" of the examples `ids`, and the "objective" if monitored."""
        logits, target, total = self.predictions(ids)
        figures = {"score": score(logits, target), "loss": float(task_loss(logits, target).mean())}
        if self.settings.monitor == "objective":
            figures["objective"] = total / len(target)
        return figures

    def state_dict(self) -> dict[str, Any]:
        """All that a run needs to go on as if never stopped, as tensors and plain values."""
        device = self.model.device
        return {
            "model": self.model.state_dict(),
            "optimizer": self.optimizer.state_dict(),
            "history": self.history,
            "best": [self.best_rank, self.best_epoch, self.best_weights],
            "rng": torch.get_rng_state(),
            "cuda_rng": torch.cuda.get_rng_state(device) if device.type == "cuda" else None,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Goes back to what `state_dict` returned, the random state included."""
        self.model.load_state_dict(state["model"])
        self.optimizer.load_state_dict(state["optimizer"])
        self.history = list(state["history"])
        self.best_rank, self.best_epoch, self.best_weights = state["best"]
        torch.set_rng_state(state["rng"].cpu())
        device = self.model.device
        if device.type == "cuda" and state["cuda_rng"] is not None:
            torch.cuda.set_rng_state(state["cuda_rng"].cpu(), device)
