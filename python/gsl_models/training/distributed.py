"""Training on a data set of graphs with several processes, under `torchrun`."""

import gc
import os
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ..data.graphs import GraphSet
from ..models import Model
from ..nn.norm import BatchNorm
from .devices import find_device, seeded
from .loop import Callback, Trainer
from .tasks import Batch, Task


def launched() -> bool:
    """Whether this process is one of several that `torchrun` started."""
    return "RANK" in os.environ and int(os.environ.get("WORLD_SIZE", 1)) > 1


@contextmanager
def process_group(device: str | None) -> Iterator[torch.device]:
    """Joins the ranks, by NCCL on GPUs and by gloo otherwise. Yields this rank's device."""
    if device == "cuda" or (device is None and torch.cuda.is_available()):
        device = f"cuda:{os.environ.get('LOCAL_RANK', 0)}"
    own = find_device(device)
    if own.type == "cuda":
        torch.cuda.set_device(own)
    dist.init_process_group("nccl" if own.type == "cuda" else "gloo")
    try:
        yield own
    finally:
        # DDP must go first: if it outlives the group, gloo's shutdown can deadlock on the GIL.
        gc.collect()
        dist.destroy_process_group()


@contextmanager
def in_turns() -> Iterator[None]:
    """Rank 0 goes first, then each machine's first rank, then the rest.

    So a data set is downloaded and processed once, whether or not the machines share a disk.
    """
    turn = 0 if dist.get_rank() == 0 else 1 if os.environ.get("LOCAL_RANK") == "0" else 2
    for _ in range(turn):
        dist.barrier()
    yield
    for _ in range(2 - turn):
        dist.barrier()


class _Loss(nn.Module):
    """DDP must see the whole loss, since a model's `loss` may use parameters too."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model = model
        # If every parameter is used, DDP warns that `find_unused_parameters` is needless.
        self.unused = nn.Parameter(next(model.parameters()).new_zeros(1))

    def forward(self, batch: Batch) -> Tensor:
        return self.model.loss(self.model(batch.state), batch.criterion)


class _SumOverRanks(torch.autograd.Function):
    """The sum over a group's ranks. Its gradient is the same sum."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Any) -> Tensor:
        ctx.group, x = group, x.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(x, group=group)
        return x

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _SumOverRanks.apply(grad, ctx.group), None


class DistributedTrainer(Trainer):
    """Shares each batch among the ranks, so that a step has the gradient of one process.

    Give it to `fit` as `trainer=` on every rank, with the same data, seed and settings. All ranks
    end with the same weights and scores.

    Examples:
        >>> import gsl_models as gm
        >>> from gsl_models.training.distributed import DistributedTrainer
        >>> def train(graphs):  # on each rank, after torch.distributed.init_process_group
        ...     return gm.fit("dgsln-h", graphs, trainer=DistributedTrainer)
    """

    def __init__(self, model: Model, task: Task, callbacks: Sequence[Callback] = ()) -> None:
        if not isinstance(task.data, GraphSet):
            raise ValueError(
                "several processes can share only a data set of graphs: train a node task in one"
            )
        super().__init__(model, task, callbacks)
        self.rank, self.ranks = dist.get_rank(), dist.get_world_size()
        self.device, self.sizes = model.device, task.data.node_ptr.diff()
        # Which parameters a pass uses can depend on its graphs.
        self.parallel = DistributedDataParallel(_Loss(model), find_unused_parameters=True)
        self.norms = [module for module in model.modules() if isinstance(module, BatchNorm)]
        # Batch norm sums in a group of its own: ranks may start DDP's reductions at other
        # moments, and the collectives of one group must come in the same order on all.
        self.norm_group = dist.new_group() if self.norms else None

    @contextmanager
    def _whole_batch_statistics(self, counted: bool) -> Iterator[None]:
        for norm in self.norms:
            norm.total = lambda x: _SumOverRanks.apply(x * counted, self.norm_group)
        try:
            yield
        finally:
            for norm in self.norms:
                norm.total = None

    def _own_randomness(self) -> AbstractContextManager[None]:
        """Ranks must drop different units. Outside this block their random states stay equal, so
        that any rank's checkpoint serves them all."""
        seed = hash((torch.initial_seed(), len(self.history), self.rank)) % 2**63
        return seeded(seed, self.device)

    def _share(self, ids: Tensor) -> Tensor:
        """This rank's graphs. They are dealt out by size, in the order 0, 1, 1, 0, 0, 1...,
        so that the ranks take about equal time."""
        place = self.sizes[ids].argsort(descending=True, stable=True).argsort() % (2 * self.ranks)
        return ids[place.minimum(2 * self.ranks - 1 - place) == self.rank]

    def train_epoch(self) -> float:
        self.model.train()
        train = self.task.split.train
        order = train[torch.randperm(len(train))].to(self.device)
        dist.broadcast(order, 0)
        total = torch.zeros((), dtype=torch.float64, device=self.device)
        with self._own_randomness():
            for ids in order.cpu().split(self.settings.batch_size):
                own = self._share(ids)
                # A rank with no graph must still join the reduction: it runs one, at weight 0.
                (batch,) = self.batches(own if len(own) else ids[:1], False)
                self.optimizer.zero_grad()
                with self._whole_batch_statistics(len(own) > 0):
                    loss = self.parallel(batch)
                (loss * (len(own) * self.ranks / len(ids))).backward()
                self.optimizer.step()
                total += loss.detach() * len(own)
        dist.all_reduce(total)
        return float(total) / max(len(train), 1)

    def predictions(self, ids: Tensor) -> tuple[Tensor, Tensor, float]:
        """In the order of the ranks' shares, not of `ids`."""
        own, part = self._share(ids), None
        if len(own):
            with self._own_randomness():
                logits, targets, total = super().predictions(own)
            part = (logits.cpu(), targets.cpu(), total)
        parts: list[Any] = [None] * self.ranks
        dist.all_gather_object(parts, part)
        all_logits, all_targets, totals = zip(*filter(None, parts), strict=True)
        return torch.cat(all_logits), torch.cat(all_targets), sum(totals)
