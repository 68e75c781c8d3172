"""Learn a graph and predict the labels of your own table."""

import argparse
from inspect import signature
from math import isnan, sqrt
from pathlib import Path

from ..data.files import check_outputs
from ..data.splits import is_labelled
from ..tables import TableResult, fit_table, write_outputs
from ..tables.fitting import CHECKPOINTS
from ..tables.outputs import OUTPUTS
from ..training.checkpoint import OtherRunError
from .options import chosen_settings
from .parser import READING_OPTIONS

_PASSED_ON = ("id", "model", "ignore", "categorical", "unlabelled", "refit", "seed", "device")


def _report(result: TableResult) -> None:
    classes, shape = result.classes, result.model.shape
    labelled = int(is_labelled(result.data.y).sum())
    rows = result.extras["table"]["validation_rows"]
    task = f"{len(classes):,} classes" if classes else "regression"
    print(f"{len(result.ids):,} rows, {shape.features:,} features, {labelled:,} labels, {task}")
    if isnan(result.val_score):
        print("No validation score: there are too few labels to hold any out")
        return
    ours, plain = result.val_score, result.baseline_score
    measure, form = ("accuracy", "6.1%") if classes else ("R2", "6.3f")
    print(f"Validation {measure} on {rows:,} held-out labels")
    print(f"  {ours:{form}}  {result.name}")
    print(f"  {plain:{form}}  baseline: {'logistic' if classes else 'ridge'} regression, no graph")
    if classes and (lead := round(abs(ours - plain) * rows)):
        # Two standard errors of the difference, as if the two models erred independently.
        mean = (ours + plain) / 2
        doubt = ", which could be chance" * (lead <= 2 * sqrt(2 * rows * mean * (1 - mean)))
        winner = result.name if ours > plain else "The baseline"
        print(f"{winner} is ahead by {lead:,} of {rows:,}{doubt}")


def run(args: argparse.Namespace) -> None:
    folder = args.out or Path(Path(args.table).name.partition(".")[0] + "-result")
    settings = chosen_settings(args)
    for key in settings.keys() & {*signature(fit_table).parameters, *READING_OPTIONS}:
        raise ValueError(f"{key} is not a setting; see the other options")
    inputs = args.table, args.edges
    check_outputs([folder / name for name in OUTPUTS], args.overwrite, inputs)
    check_outputs([folder / name for name in CHECKPOINTS], True, inputs)
    options = {name: getattr(args, name) for name in (*_PASSED_ON, *READING_OPTIONS)}
    options |= {"checkpoints": folder, "progress": not args.quiet, **settings}

    def forget() -> None:
        for name in CHECKPOINTS:
            (folder / name).unlink(missing_ok=True)

    try:
        try:
            result = fit_table(args.table, args.label, **options)
        except OtherRunError as error:
            if not args.overwrite:
                raise ValueError(
                    f"{error}. Repeat that run's command to resume it, or pass --overwrite"
                ) from None
            forget()
            result = fit_table(args.table, args.label, **options)
    except FloatingPointError:
        forget()  # resuming would only diverge again
        raise
    _report(result)
    written = write_outputs(result, folder, args.overwrite, args.plots)
    forget()
    print(f"Wrote {', '.join(written)} in {folder}")
