"""Score the rows of a table with a model that `gslk fit` saved."""

import argparse
import sys
from pathlib import Path

from ..data.files import atomic_write
from ..tables import TableResult
from ..training import load


def check_output(path: Path, overwrite: bool, *inputs: str | None) -> None:
    if not path.exists():
        return
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder: --out takes the name of a file")
    if any(given is not None and path.samefile(given) for given in inputs):
        raise FileExistsError(f"{path} is an input: choose another --out")
    if not overwrite:
        raise FileExistsError(f"{path} exists: choose another --out, or pass --overwrite")


def run(args: argparse.Namespace) -> None:
    if args.out is not None:
        check_output(args.out, args.overwrite, args.model, args.table, args.edges)
    result = load(args.model, args.device)
    if not isinstance(result, TableResult):
        raise ValueError(f"{args.model} was not trained on a table: use result.predict in Python")
    options = {name: getattr(args, name) for name in ("edges", "decimal", "encoding")}
    predictions = result.predictions(args.table, **options)
    if args.out is None:
        predictions.write(sys.stdout.buffer)
    else:
        with atomic_write(args.out) as file:
            predictions.write(file)
