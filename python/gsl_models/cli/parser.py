"""The arguments of every subcommand. Nothing here may import torch: `--help` answers at once."""

from argparse import Action, ArgumentParser, RawDescriptionHelpFormatter
from importlib import import_module
from pathlib import Path
from textwrap import fill
from typing import Any

from . import names
from .options import add_training_options, positive

PICTURES = ("graphs", "neighbours", "embedding", "training", "convergence")
READING_OPTIONS = ("edges", "decimal", "encoding", "dates", "sheet")


def _listed(words: str) -> str:
    return ", ".join(words.split())


def _settings_help(models: str) -> str:
    """The keys of `--set`, for each family that has one of `models`."""
    lines = [f"every model: {_listed(names.COMMON_SETTINGS)}"]
    for family, keys in names.SETTINGS.items():
        if members := [name for name in family.split() if name in models.split()]:
            lines.append(f"{', '.join(members)}: {_listed(keys)}")
    wrapped = (fill(line, 79, initial_indent="  ", subsequent_indent="      ") for line in lines)
    return "\n".join(("keys of --set:", *wrapped))


def _add_reading_options(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("table", metavar="TABLE", help="CSV (also .gz, .bz2, .xz), Excel, Parquet, Feather or .npz")
    add("--edges", metavar="FILE", help="undirected edges between ids: source,target[,weight]")
    add("--decimal", choices=(".", ","), metavar="MARK", help=". or , if the table is ambiguous")
    add("--encoding", metavar="NAME", help="of the text files (default: UTF-8)")
    add("--dates", metavar="ORDER", help="day-first, month-first or year-first, if ambiguous")
    add("--sheet", metavar="NAME", help="of a workbook (default: the one that has the columns)")


def _demo(parser: ArgumentParser) -> None:
    parser.add_argument("--seed", type=int, default=0, help="decides the split and the weights")
    parser.add_argument("--quiet", action="store_true", help="show no progress")


def _fit(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--label", required=True, metavar="COLUMN", help="what to predict; blank where unknown")
    add("--out", type=Path, metavar="DIR", help="for the results (default: X-result for X.csv)")
    add("--id", metavar="COLUMN", help="names the rows (default: a column called id)")
    _add_reading_options(parser)
    models = _listed(names.NODE_MODELS)
    add("--model", default="topk", metavar="NAME", help=f"{models} (default: %(default)s)")
    for name, effect in (("ignore", "leave out"), ("categorical", "read as categories")):
        help = f"a column to {effect}; may be repeated"
        add(f"--{name}", action="append", default=[], metavar="COLUMN", help=help)
    add("--unlabelled", metavar="TEXT", help="a label that also means no label, such as unknown")
    add("--overwrite", action="store_true", help="replace an earlier result in DIR")
    add("--no-refit", dest="refit", action="store_false", help="skip the run on all labels")
    add("--no-plots", dest="plots", action="store_false", help="draw no pictures")
    add("--seed", type=int, default=0, help="decides the split and the weights")
    add_training_options(parser)
    parser.epilog = _settings_help(names.NODE_MODELS)


def _predict(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="DIR", help="the folder of `gslk fit`, or its model.pt")
    _add_reading_options(parser)
    add("--out", type=Path, metavar="FILE", help="(default: standard output)")
    add("--overwrite", action="store_true", help="replace FILE if it exists")
    add("--device", help="cpu, cuda, cuda:1 ... (default: cuda if there is one)")


def _plot(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="DIR", help="the folder of `gslk fit`, or a saved model")
    add("kind", choices=PICTURES, help="convergence is for IDGL")
    add("--node", metavar="ID", help="the row whose neighbours to draw")
    add("--out", type=Path, metavar="FILE", help=".png, .pdf or .svg (default: KIND.png in DIR)")
    add("--overwrite", action="store_true", help="replace FILE if it exists")


def _train(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="NAME", help=_listed(names.MODELS))
    add("--dataset", required=True, help=f"{_listed(names.DATASETS)}, or another TU data set")
    add("--root", default="data", metavar="DIR", help="the folder of data sets (default: data)")
    add("--seeds", type=positive, default=1, metavar="N", help="run seeds 0 to N-1 (default: 1)")
    add(
        "--split",
        choices=("folds", "random"),
        help="for TU data sets: ten folds for each seed (default), or one 80/10/10 split",
    )
    add("--folds", type=positive, metavar="N", help="run the first N folds only")
    add(
        "--no-attributes",
        dest="attributes",
        action="store_const",
        const=False,
        help="for TU data sets: use the nodes' labels only, not their real-valued attributes",
    )
    add(
        "--vectors",
        metavar="FILE_OR_MODEL",
        help="for 20News and MRD: a GloVe-format file or a Hugging Face model",
    )
    add_training_options(parser)
    add("--json", action="store_true", help="print the result as one JSON object")
    parser.epilog = _settings_help(names.MODELS)


def _check(parser: ArgumentParser) -> None:
    add, help = parser.add_argument, "check only this back end; may be repeated"
    add("--backend", action="append", default=[], metavar="NAME", help=help)
    add("--device", help="cpu, cuda, cuda:1 ... (default: cuda if there is one)")


COMMANDS = {
    "demo": (_demo, "Learn a graph on scikit-learn's Digits, and time the op beside a dense one."),
    "fit": (_fit, "Learn a graph and predict the labels of your own table."),
    "predict": (_predict, "Score the rows of a table with a model that `gslk fit` saved."),
    "plot": (_plot, "Draw a picture of a saved model."),
    "train": (_train, "Train a model on a public data set, and report its scores."),
    "check": (_check, "Check the installed back ends against the reference, on your own device."),
    "info": (None, "Print versions, back ends and models."),
}
"""For each subcommand, what adds its arguments, and its help."""


class _Version(Action):
    """Unlike argparse's own action, it imports the package only when asked."""

    def __call__(self, parser: ArgumentParser, *_: Any, **__: Any) -> None:
        print(f"gsl-kernels {import_module('gsl_kernels').__version__}")
        parser.exit()


def make_parser() -> ArgumentParser:
    """The parser of `gslk`, which leaves the subcommand's name in `command`."""
    parser = ArgumentParser("gslk", description="Graph structure learning.")
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    parser.add_argument("--traceback", action="store_true", help="show where an error arose")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, (configure, summary) in COMMANDS.items():
        command = commands.add_parser(
            name, help=summary, description=summary, formatter_class=RawDescriptionHelpFormatter
        )
        if configure is not None:
            configure(command)
    return parser
