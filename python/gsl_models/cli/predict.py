"""Score the rows of a table with a model that `gslk fit` saved."""

import argparse
import sys
from pathlib import Path

from ..data.files import atomic_write, check_outputs
from ..loading import load
from ..tables import TableResult
from ..training.result import MODEL_FILE
from .parser import READING_OPTIONS


def run(args: argparse.Namespace) -> None:
    if args.out is not None:
        inputs = (args.model, Path(args.model, MODEL_FILE), args.table, args.edges)
        check_outputs([args.out], args.overwrite, inputs)
    result = load(args.model, args.device)
    if not isinstance(result, TableResult):
        raise ValueError(f"{args.model} was not trained on a table: use result.predict in Python")
    options = {name: getattr(args, name) for name in READING_OPTIONS}
    predictions = result.predictions(args.table, **options)
    if args.out is None:
        predictions.write(sys.stdout.buffer)
    else:
        with atomic_write(args.out) as file:
            predictions.write(file)
