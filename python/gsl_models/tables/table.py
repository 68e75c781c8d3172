"""A table as named columns, and the words in which messages point at its cells."""

import logging
import re
import unicodedata
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from difflib import get_close_matches
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

note = partial(logging.getLogger("gsl_models.tables").warning, "note: %s")
"""Tells the user of a decision made on their behalf."""
same_text = partial(unicodedata.normalize, "NFC")
"""Equal for texts that look the same, however their accents are encoded."""


def similar_text(text: str) -> str:
    """Equal for texts that differ only in letter case, width or spacing."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def quoted(*texts: str, most: int = 5) -> str:
    shown = ", ".join(repr(text if len(text) <= 60 else text[:57] + "...") for text in texts[:most])
    return shown + (f" and {len(texts) - most:,} more" if len(texts) > most else "")


def as_literal(text: str) -> str:
    """`text`, behind an apostrophe if a spreadsheet would run it as a formula."""
    return re.sub(r"^(?=[=+@-])(?![+-](\d+[.,]?\d*([eE][+-]?\d+)?|[.,]\d+)?\Z)", "'", text)


@dataclass
class Table:
    source: str
    columns: dict[str, Any]  # NumPy arrays of numbers, or Arrow arrays of the trimmed cells
    rows: Sequence[int] | np.ndarray  # each row's number in a spreadsheet, or its index in arrays
    separator: str | None = None  # None for arrays
    decimal: str | None = None  # this and the next two are the user's options
    dates: str | None = None
    encoding: str | None = None
    version: int | None = None  # 1 if it must be read as a run of format version 1 read it
    edges: dict[str, np.ndarray] = field(default_factory=dict)  # edge_index and edge_weight
    parsed: dict[Any, np.ndarray] = field(default_factory=dict, init=False)  # by read_numbers

    def __len__(self) -> int:
        return len(self.rows)

    def distinct(self, name: str) -> tuple[list[str], np.ndarray]:
        """A column's different cells in order of appearance, and each row's place among them."""
        coded = pa.array(self.columns[name]).dictionary_encode()
        cells = list(coded.dictionary.to_numpy(zero_copy_only=False))
        if isinstance(self.columns[name], np.ndarray):
            cells = ["" if value != value else str(value).removesuffix(".0") for value in cells]
        return cells, coded.indices.to_numpy()

    def texts(self, name: str) -> list[str]:
        cells, places = self.distinct(name)
        return [cells[place] for place in places.tolist()]

    def refuse(self, name: str, wrong: Any, problem: str) -> None:
        """Raises at the first row that is `wrong`, if any. Its cell replaces {} in `problem`."""
        for row in np.flatnonzero(wrong)[:1]:
            problem = problem.replace("{}", quoted(self.texts(name)[row]), 1)
            raise ValueError(f"{self.source}, row {self.rows[row]}, column {name!r}: {problem}")

    def find(self, name: str) -> str | None:
        """The column of that name or, failing that, the only one of a similar name."""
        if name in self.columns:
            return name
        found = [other for other in self.columns if similar_text(other) == similar_text(name)]
        if len(found) > 1:
            raise ValueError(f"{self.source}: {quoted(name)} could be any of {quoted(*found)}")
        return found[0] if found else None

    def require(self, name: str) -> str:
        if (found := self.find(name)) is None:
            close = get_close_matches(name, list(self.columns), 1)
            hint = f" Did you mean {quoted(*close)}?" if close else ""
            names = quoted(*self.columns, most=12)
            raise ValueError(f"{self.source} has no column {quoted(name)}.{hint} It has {names}")
        return found

    def id_column(self, names: Sequence[str], taken: Collection[str]) -> str | None:
        """The first of `names` that is there, is not `taken`, and can name every row."""
        found = (name for name in map(self.find, names) if name is not None and name not in taken)
        return next((n for n in found if len(set(self.texts(n)) - {""}) == len(self)), None)

    def ids(self, name: str | None) -> list[str]:
        """The ids in the column `name`, which must all differ; without one, positions from 0."""
        if name is None:
            return list(map(str, range(len(self))))
        ids, first = self.texts(name), dict[str, int]()
        self.refuse(name, [not text for text in ids], "the id is blank")
        seen = np.array(list(map(first.setdefault, map(same_text, ids), self.rows)))
        again = seen != self.rows
        self.refuse(name, again, f"duplicate id {{}}, first seen in row {seen[again.argmax()]}")
        return ids
