"""Train a model on a public data set, over seeds or folds, and report its scores."""

import argparse
import json
import sys
from contextlib import nullcontext, redirect_stdout
from dataclasses import asdict
from itertools import product
from statistics import fmean, median, pstdev
from typing import Any

import torch.distributed as dist

from ..data import Benchmark, load_dataset
from ..memory import process_peak_mb
from ..models import find_model
from ..presets import with_dataset
from ..training import distributed, fit
from ..training.devices import find_device
from .options import chosen_settings


def _folds(args: argparse.Namespace, benchmark: Benchmark) -> range:
    """The folds to run; none for a single split. An option that cannot apply is refused."""
    if args.split == "random" and benchmark.split is None:
        raise ValueError(f"--split does not apply to {benchmark.name}, which has a public split")
    if args.split == "random" and args.folds:
        raise ValueError("--folds does not apply to --split random")
    if (args.split == "folds" and not benchmark.folds) or (args.folds or 0) > len(benchmark.folds):
        raise ValueError(f"{benchmark.name} has {len(benchmark.folds) or 'no'} folds")
    return range(0 if args.split == "random" else args.folds or len(benchmark.folds))


def evaluate(args: argparse.Namespace, shared: bool = False, **options: Any) -> dict[str, Any]:
    """Trains every run, and returns the report. `options` go to `fit`.

    `shared` says that the other ranks of a process group make the same call.
    """
    spec, settings = find_model(args.model), chosen_settings(args)
    find_device(args.device)  # refuse mistakes before the slow part
    spec.settings.from_dict(settings)
    with redirect_stdout(sys.stderr), distributed.in_turns() if shared else nullcontext():
        given = {name: getattr(args, name) for name in ("vectors", "attributes")}
        given = {name: value for name, value in given.items() if value is not None}
        benchmark = load_dataset(args.dataset, args.root, **given)
    settings["preset"] = with_dataset(spec, benchmark.name, settings.get("preset", ""))
    runs: list[dict[str, Any]] = []
    seconds = []
    for seed, fold in product(range(args.seeds), _folds(args, benchmark) or [None]):
        split = benchmark.split_of(seed, fold)
        label = f"seed {seed}" if fold is None else f"seed {seed}, fold {fold}"
        shown = {"split": split, "progress": not args.quiet and label, **options}
        result = fit(spec.name, benchmark.data, seed, args.device, **shown, **settings)
        val, test, epochs = 100 * result.val_score, 100 * result.test_score, len(result.history)
        runs.append({"seed": seed, "fold": fold, "val": val, "test": test, "epochs": epochs})
        seconds += [record["seconds"] for record in result.history]
        if not args.quiet:
            print(f"{label}: val {val:.1f}, test {test:.1f}, {epochs} epochs", file=sys.stderr)
    vals, tests = ([run[part] for run in runs] for part in ("val", "test"))
    return {
        "model": spec.name,
        "dataset": benchmark.name,
        "test_mean": fmean(tests),
        "test_std": pstdev(tests),
        "val_mean": fmean(vals),
        "epoch_seconds": median(seconds),
        "peak_memory_mb": process_peak_mb(),
        "test_scores": tests,
        "val_scores": vals,
        "runs": runs,
        "device": str(result.model.device),
        "settings": asdict(result.settings),
    }


def show(report: dict[str, Any], as_json: bool) -> None:
    """Prints the report of `evaluate`."""
    if as_json:
        print(json.dumps(report))
        return
    count, memory = len(report["runs"]), report["peak_memory_mb"]
    print(
        f"{report['model']} on {report['dataset']}: "
        f"test {report['test_mean']:.1f} ± {report['test_std']:.1f}, "
        f"validation {report['val_mean']:.1f} ({count} run{'s' * (count > 1)})"
    )
    print(f"preset: {report['settings']['preset'] or 'none'}")
    peak = "" if memory is None else f", peak memory {memory:.0f} MB"
    print(f"{1000 * report['epoch_seconds']:.1f} ms an epoch on {report['device']}{peak}")


def run(args: argparse.Namespace) -> None:
    """Runs `gslk train`, alone or as one of the processes of `torchrun`."""
    if not distributed.launched():
        show(evaluate(args), args.json)
        return
    with distributed.process_group(args.device) as args.device:
        first, ranks = dist.get_rank() == 0, dist.get_world_size()
        args.quiet = args.quiet or not first
        report = evaluate(args, shared=True, trainer=distributed.DistributedTrainer)
        if first:
            show(report | {"processes": ranks}, args.json)
