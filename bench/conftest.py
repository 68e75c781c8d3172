"""`pytest bench/` times each case beside its peers; `bench/report.py` turns that into tables."""

import gc
import json
import math
import subprocess
import tempfile
import time
from collections.abc import Callable
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import pytest
import torch

import gsl_kernels as gk
from gsl_kernels.backends import cpu
from gsl_models.memory import peak_extra_mb

SECONDS = 0.15
"""Spent on repeating a short measurement. The best round counts."""


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--shapes", type=int, default=0, help="a seed that moves n, d and k a little")
    parser.addoption("--root", default=None, help="where Cora and PROTEINS are, for real features")


@cache
def peaks() -> dict[str, Any]:
    """A core's GFLOP/s for each format, and under "reads" the GB/s for arrays of some MB."""
    with tempfile.TemporaryDirectory() as folder:
        source, program = Path(__file__).with_name("peak.cpp"), f"{folder}/peak"
        flags = ["-std=c++17", "-O2", "-march=native", "-ffp-contract=fast", "-fopenmp"]
        subprocess.run(["c++", *flags, source, "-o", program], check=True)
        return dict(json.loads(subprocess.check_output(program)))


def pytest_benchmark_update_machine_info(config: Any, machine_info: dict[str, Any]) -> None:
    peers = ("torch", "faiss-cpu", "scikit-learn", "scipy", "entmax", "gsl-kernels")
    machine_info["gsl"] = {
        "instruction_set": cpu.native.instruction_set(),
        "peaks": peaks(),
        "threads": torch.get_num_threads(),
        "shapes": config.getoption("--shapes"),
        "versions": {name: version(name) for name in peers[:-1]} | {peers[-1]: gk.__version__},
    }


def pytest_collection_finish() -> None:
    gc.freeze()  # otherwise each collection walks all that the peers imported


def pytest_unconfigure() -> None:
    gc.unfreeze()


@pytest.fixture
def measure(benchmark: Any) -> Callable[..., None]:
    """Records a function's time and extra resident memory under a table, a case and a name."""

    def run(function: Callable[[], object], table: str, case: str, name: str, **info: Any) -> None:
        seconds = []

        def once() -> None:
            start = time.perf_counter()
            function()
            seconds.append(time.perf_counter() - start)

        time.sleep(0.02)  # the previous library's threads are still spinning
        memory = peak_extra_mb(once)
        if seconds[0] < 0.1:  # beside so short a call, what is loaded on first use would show
            memory = peak_extra_mb(once)
        if min(seconds) < 1e-3:
            once()
        iterations = math.ceil(1e-3 / min(seconds))
        rounds = 1 if min(seconds) > 0.5 else max(2, min(30, int(SECONDS / min(seconds))))
        benchmark.group = f"{table}: {case}"
        benchmark.extra_info.update(table=table, case=case, name=name, memory_mb=memory, **info)
        benchmark.pedantic(function, rounds=rounds, iterations=iterations)

    return run
