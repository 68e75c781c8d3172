"""The `gslk` command: `parser.py` reads the arguments, and the module that bears the
subcommand's name has `run(args)`, which may return an exit status."""

import sys
from collections.abc import Sequence
from importlib import import_module

from ..memory import keep_freed_memory
from .parser import make_parser

_USER_ERRORS = (ValueError, TypeError, IndexError, OSError, FloatingPointError, MemoryError)


def main(argv: Sequence[str] | None = None) -> int:
    """Runs `gslk` with the arguments `argv`, and returns its exit status."""
    args = make_parser().parse_args(argv)
    keep_freed_memory()
    try:
        return import_module(f".{args.command}", __name__).run(args) or 0
    except KeyboardInterrupt:
        print("gslk: interrupted", file=sys.stderr)
        return 130
    except _USER_ERRORS as error:
        if args.traceback:
            raise
        print(f"gslk {args.command}: error: {error}", file=sys.stderr)
        return 2
