"""The `gslk` command. Each subcommand is a module with `configure(parser)` and `run(args)`, and
the first line of its docstring is its help."""

import argparse
import sys
from collections.abc import Sequence
from importlib import import_module

import gsl_kernels as gk

from ..memory import keep_freed_memory

COMMANDS = [
    "demo",
    "fit",
    "predict",
    "plot",
    "train",
    "info",
]
_USER_ERRORS = (ValueError, TypeError, IndexError, OSError, FloatingPointError, MemoryError)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("gslk", description="Graph structure learning.")
    parser.add_argument("--version", action="version", version=f"gsl-kernels {gk.__version__}")
    parser.add_argument("--traceback", action="store_true", help="show where an error arose")
    commands = parser.add_subparsers(dest="command", required=True)
    for name in COMMANDS:
        module = import_module(f"{__name__}.{name}")
        summary = str(module.__doc__).splitlines()[0]
        command = commands.add_parser(name, help=summary, description=summary)
        module.configure(command)
        command.set_defaults(run=module.run)
    args = parser.parse_args(argv)
    keep_freed_memory()
    try:
        args.run(args)
    except KeyboardInterrupt:
        print("gslk: interrupted", file=sys.stderr)
        return 130
    except _USER_ERRORS as error:
        if args.traceback:
            raise
        print(f"gslk {args.command}: error: {error}", file=sys.stderr)
        return 2
    return 0
