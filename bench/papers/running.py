"""Trains the runs that a cell lacks."""

import sys
from contextlib import redirect_stdout, suppress
from dataclasses import dataclass
from functools import lru_cache
from hashlib import sha256
from pathlib import Path
from statistics import median

from filelock import FileLock, Timeout

import gsl_models as gm
from gsl_models.data import Benchmark, load_dataset
from gsl_models.training import Checkpoint

from .cell import Cell, Record, Run
from .store import Store, environment

CHECKPOINT_SECONDS = 30


@lru_cache(maxsize=1)
def benchmark(name: str, root: Path) -> Benchmark:
    with redirect_stdout(sys.stderr):
        return load_dataset(name, root)


def _record(cell: Cell, run: Run, result: gm.Result) -> Record:
    seconds = [epoch["seconds"] for epoch in result.history]
    record = {
        "seed": run[0],
        "fold": run[1],
        "val": round(100 * result.val_score, 3),
        "test": round(100 * result.test_score, 3),
        "epochs": len(seconds),
        "seconds": round(sum(seconds), 1),
        "epoch_seconds": round(median(seconds), 4),
        "parameters": sum(parameter.numel() for parameter in result.model.parameters()),
    }
    if cell.purpose == "search":
        del record["test"]
    return record


@dataclass
class Runner:
    store: Store
    root: Path
    device: str | None = None

    def complete(self, cell: Cell) -> None:
        """Trains the runs that the store lacks, but for those that another process is training."""
        for run in cell.runs:
            path = self._checkpoint(cell, run)
            with suppress(Timeout), FileLock(path.with_suffix(".lock"), timeout=0):
                if run not in self.store.runs(cell):
                    result = self.train(cell, run)
                    record = _record(cell, run, result)
                    self.store.add(cell, record, environment(result.model.device))
                    print(f"{cell}: {record}", file=sys.stderr, flush=True)
                    path.unlink()

    def train(self, cell: Cell, run: Run) -> gm.Result:
        """Goes on from the run's checkpoint if there is one, and leaves one."""
        source, (seed, fold) = benchmark(cell.dataset, self.root), run
        return gm.fit(
            cell.model,
            source.data,
            seed,
            self.device,
            split=source.split_of(seed, fold),
            callbacks=[Checkpoint(self._checkpoint(cell, run), CHECKPOINT_SECONDS)],
            **cell.arguments,
        )

    def _checkpoint(self, cell: Cell, run: Run) -> Path:
        name = f"{cell.model} {cell.dataset} {cell.purpose} {cell.settings.identity()} {run}"
        return self.store.scratch / sha256(name.encode()).hexdigest()[:20]
