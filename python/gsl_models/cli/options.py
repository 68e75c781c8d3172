"""Options that the commands which train have in common."""

import argparse
from typing import Any

_WORDS = {"true": True, "false": False, "null": None}
_NOT_SETTINGS = ("name", "data", "seed", "device", "split", "progress", "callbacks", "trainer")


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number above 0, got {text!r}")
    return int(text)


def _assignment(text: str) -> tuple[str, Any]:
    key, equals, value = (part.strip() for part in text.partition("="))
    if not equals:
        raise argparse.ArgumentTypeError(f"expected KEY=VALUE, got {text!r}")
    key = key.replace("-", "_")
    if key in _NOT_SETTINGS:
        raise argparse.ArgumentTypeError(f"{key} is not a setting; see the other options")
    for kind in (int, float):
        try:
            return key, kind(value)
        except ValueError:
            continue
    return key, None if value == "None" else _WORDS.get(value.lower(), value)


def add_training_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--epochs", type=positive, metavar="N", help="the most epochs to train")
    parser.add_argument("--preset", help="named settings, such as as-printed")
    parser.add_argument(
        "--set",
        type=_assignment,
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="change a setting; may be repeated",
    )
    parser.add_argument("--device", help="cpu, cuda, cuda:1 ... (default: cuda if there is one)")
    parser.add_argument("--quiet", action="store_true", help="show no progress")


def chosen_settings(args: argparse.Namespace) -> dict[str, Any]:
    """The keyword arguments for `fit` that `add_training_options` gathered."""
    named = {"epochs": args.epochs, "preset": args.preset}
    return dict(args.set) | {key: value for key, value in named.items() if value is not None}
