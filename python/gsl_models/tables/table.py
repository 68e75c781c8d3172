"""A table as named columns, and the words in which messages point at its cells."""

import logging
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from difflib import get_close_matches

import numpy as np

Column = Sequence[str] | np.ndarray
"""Cells as typed, less the spaces around them, or an array of numbers."""

_log = logging.getLogger("gsl_models.tables")


def note(text: str) -> None:
    """Tells the user of a decision made on their behalf."""
    _log.warning("note: %s", text)


def listed(items: Sequence[str], most: int = 5) -> str:
    more = f" and {len(items) - most:,} more" if len(items) > most else ""
    return ", ".join(items[:most]) + more


def quoted(text: str) -> str:
    return repr(text if len(text) <= 60 else text[:57] + "...")


def same_text(text: str) -> str:
    """Equal for texts that look the same, however their accents are encoded."""
    return unicodedata.normalize("NFC", text)


def similar_text(text: str) -> str:
    """Equal for texts that differ only in letter case, width or spacing."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def as_text(column: Column) -> Sequence[str]:
    """Numbers as they would be typed; NaN is blank."""
    if not isinstance(column, np.ndarray):
        return column
    return ["" if value != value else str(value).removesuffix(".0") for value in column]


@dataclass
class Table:
    source: str
    """The file's name, for messages."""
    columns: dict[str, Column]
    rows: Sequence[int]
    """The number by which the user finds each row: its line in a file, or its index in an array."""
    decimal: str | None = None
    """The decimal mark, if the user named it."""
    edges: tuple[np.ndarray, np.ndarray | None] | None = None
    """The `edge_index` and `edge_weight` that came with arrays."""

    def __len__(self) -> int:
        return len(self.rows)

    def at(self, position: int, name: str) -> str:
        return f"row {self.rows[position]}, column {quoted(name)}"

    def error(self, position: int, name: str, problem: str) -> ValueError:
        return ValueError(f"{self.source}, {self.at(position, name)}: {problem}")

    def find(self, name: str) -> str | None:
        """The column of that name or, failing that, the only one of a similar name."""
        if name in self.columns:
            return name
        wanted = similar_text(name)
        found = [other for other in self.columns if similar_text(other) == wanted]
        if len(found) > 1:
            names = listed([quoted(other) for other in found])
            raise ValueError(f"{self.source}: {quoted(name)} could be any of the columns {names}")
        return found[0] if found else None

    def require(self, name: str) -> str:
        found = self.find(name)
        if found is None:
            close = get_close_matches(name, list(self.columns), 1)
            hint = f" Did you mean {quoted(close[0])}?" if close else ""
            names = listed([quoted(other) for other in self.columns], 12)
            raise ValueError(f"{self.source} has no column {quoted(name)}.{hint} It has {names}")
        return found

    def ids(self, name: str | None) -> list[str]:
        """The distinct ids in the column `name`; without one, positions from 0."""
        if name is None:
            return [str(position) for position in range(len(self))]
        ids = list(as_text(self.columns[name]))
        first: dict[str, int] = {}
        for position, text in enumerate(ids):
            if not text:
                raise self.error(position, name, "the id is blank")
            earlier = first.setdefault(same_text(text), position)
            if earlier != position:
                problem = f"duplicate id {quoted(text)}, first seen in row {self.rows[earlier]}"
                raise self.error(position, name, problem)
        return ids
