"""Draw a picture of a saved model."""

import argparse
from pathlib import Path

from .. import plots
from ..data.files import check_outputs
from ..loading import load
from ..training.result import MODEL_FILE


def run(args: argparse.Namespace) -> None:
    if (args.kind == "neighbours") != (args.node is not None):
        raise ValueError("neighbours needs --node ID, and the other pictures take none")
    model = Path(args.model)
    path = args.out or (model if model.is_dir() else model.parent) / f"{args.kind}.png"
    check_outputs([path], args.overwrite, (model, model / MODEL_FILE))
    nodes = [] if args.node is None else [args.node]
    try:
        plots.save(getattr(plots, args.kind)(load(model), *nodes), path)
    except plots.NoMatplotlibError as error:
        raise OSError(str(error)) from error
    print(f"Wrote {path}")
