"""The error for a misspelt name."""

from collections.abc import Collection
from difflib import get_close_matches
from typing import Any


def unknown(kind: str, name: object, known: Collection[str]) -> ValueError:
    """The error for a name that is not among `known`."""
    close = get_close_matches(str(name), list(known), 1)
    hint = f" Did you mean {close[0]!r}?" if close else ""
    return ValueError(f"unknown {kind} {name!r}.{hint} Choose from: {', '.join(known)}")


def one_of(kind: str, name: Any, known: Collection[str]) -> Any:
    """`name`, once it is known to be among `known`."""
    if name not in known:
        raise unknown(kind, name, known)
    return name
