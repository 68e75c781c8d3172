"""Results as data: a JSON Lines file for each data set.

A line holds a model, its whole settings, the software and hardware, and the runs made with them.
"""

import json
import platform
import re
from collections.abc import Iterable
from dataclasses import asdict
from functools import cache
from pathlib import Path
from typing import Any

import torch
import torch_geometric
from filelock import FileLock

import gsl_kernels as gk
from gsl_models.data.files import atomic_write
from gsl_models.models import find_model

from .cell import Cell, Record, Run


def environment(device: torch.device) -> Record:
    cpuinfo = Path("/proc/cpuinfo")
    text = cpuinfo.read_text() if cpuinfo.exists() else ""
    names = re.findall(r"^(model name|cpu family|model)\s*: (.*)", text, re.MULTILINE)
    return {
        "gsl-kernels": gk.__version__,
        "torch": str(torch.__version__),
        "torch-geometric": torch_geometric.__version__,
        "python": platform.python_version(),
        "cpu": dict(names) or platform.machine(),
        "vectors": torch.backends.cpu.get_cpu_capability(),
        "threads": torch.get_num_threads(),
        "gpu": torch.cuda.get_device_name(device) if device.type == "cuda" else None,
    }


@cache
def _parse(line: str) -> tuple[Record, tuple[Any, ...]]:
    """Settings that are newer than a line take their defaults, as they do in a saved model."""
    record = json.loads(line)
    settings = find_model(record["model"]).settings.from_dict(record["settings"])
    return record, (record["model"], record["purpose"], settings)


def _key(cell: Cell) -> tuple[Any, ...]:
    return cell.model, cell.purpose, cell.settings


class Store:
    """Several processes may share one, if they share `scratch`."""

    def __init__(self, folder: Path, scratch: Path) -> None:
        self.folder, self.scratch = folder, scratch
        for path in (folder, scratch):
            path.mkdir(parents=True, exist_ok=True)
        self._lock = FileLock(scratch / "results.lock")

    def _lines(self, dataset: str) -> list[str]:
        path = self.folder / f"{dataset}.jsonl"
        return path.read_text().splitlines() if path.exists() else []

    def _write(self, dataset: str, lines: Iterable[str]) -> None:
        with atomic_write(self.folder / f"{dataset}.jsonl") as file:
            file.write("".join(f"{line}\n" for line in lines).encode())

    def runs(self, cell: Cell) -> dict[Run, Record]:
        """Those of the cell's runs that are done."""
        key, wanted = _key(cell), cell.runs
        records = (record for record, own in map(_parse, self._lines(cell.dataset)) if own == key)
        found = {(run["seed"], run["fold"]): run for record in records for run in record["runs"]}
        return {run: found[run] for run in wanted if run in found}

    def keep(self, cells: Iterable[Cell]) -> None:
        """Removes the results of every other cell."""
        wanted = {(cell.dataset, _key(cell)) for cell in cells}
        with self._lock:
            for name in [path.stem for path in self.folder.glob("*.jsonl")]:
                self._write(name, [x for x in self._lines(name) if (name, _parse(x)[1]) in wanted])

    def add(self, cell: Cell, run: Record, where: Record) -> None:
        with self._lock:
            key, lines, runs = _key(cell), [], []
            for line in self._lines(cell.dataset):
                record, own = _parse(line)
                if own == key and record["environment"] == where:
                    runs = record["runs"]
                else:
                    lines.append(line)
            record = {
                "model": cell.model,
                "dataset": cell.dataset,
                "purpose": cell.purpose,
                "runs": [*runs, run],
                "settings": asdict(cell.settings),
                "environment": where,
            }
            self._write(cell.dataset, [*lines, json.dumps(record)])
