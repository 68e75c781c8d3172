"""How a column becomes scaled features, in a form that is saved and applied to new rows."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.preprocessing import normalize

from .categories import as_codes, level_numbers
from .dates import read_dates
from .numbers import ANY_UNIT, NO_VALUE, read_numbers
from .table import Table, note, quoted

LIMIT = 3.0  # scaled values are squeezed smoothly into ±LIMIT, so no outlier decides a distance
_MISSING = "the median stands in for a missing value"
_UNKNOWN = "a rare or new category counts as blank"


def word_finder(**options: Any) -> CountVectorizer:
    """A word is a run of letters, or one character of a script that has no spaces."""
    pattern = r"[\u3040-\u9fff]|\b[^\W\d_]+\b"
    return CountVectorizer(token_pattern=pattern, strip_accents="unicode", binary=True, **options)


@dataclass
class Feature:
    """One column. Its fields are part of the saved format."""

    name: str
    shift: float = 0.0
    scale: float = 1.0
    fill: float = 0.0  # stands in for a missing number or date
    levels: Any = None  # the categories, each of which becomes a feature, or the words of a text
    # Format version 1 lacks the fields below, and their defaults read a column as it did.
    kind: str = "plain"  # or date, text, or code: a category whose leading zeros may get lost
    unit: str = ANY_UNIT
    style: str | None = None  # the decimal mark or order of dates, for rows that show none
    sentinels: Sequence[float] = ()
    periods: Sequence[float] = ()  # of a date's cycles in days; each gives a sine and a cosine
    topics: Any = None  # a [words, features] tensor that projects a text's words

    @property
    def width(self) -> int:
        if self.levels is None:
            return 1 + 2 * len(self.periods)
        return len(self.levels) if self.topics is None else self.topics.shape[1]

    def encode(self, table: Table, name: str) -> tuple[np.ndarray, np.ndarray]:
        """`[rows, width]` features, and which rows have a value that could not be used."""
        if self.levels is not None:
            cells, places = table.distinct(name)
            if self.kind == "text":
                found = word_finder(vocabulary=self.levels).transform(cells)
                return normalize(found @ self.topics.numpy())[places], places < 0
            level = level_numbers(as_codes(cells) if self.kind == "code" else cells, self.levels)
            unknown = (level < 0) & [cell not in NO_VALUE for cell in cells]
            return level[places, None] == np.arange(self.width), unknown[places]
        if self.kind == "date":
            values = read_dates(table, name, self.style)[0]
        else:
            values = read_numbers(table, name, self.style, self.unit)[0]
        missing = np.isnan(values) | np.isin(values, self.sentinels)
        z = (np.where(missing, self.fill, values) - self.shift) / self.scale
        angles = 2 * np.pi * values[:, None] / np.array(self.periods)
        cycles = np.nan_to_num([np.sin(angles), np.cos(angles)])
        return np.column_stack((z / np.hypot(1, z / LIMIT), *cycles)), missing


def encode(table: Table, features: Sequence[Feature]) -> np.ndarray:
    """`[rows, total width]` in float32. Columns are matched by name."""
    names = [table.require(feature.name) for feature in features]
    if len(set(names)) < len(names):
        raise ValueError(f"{table.source} has one column for two of similar names in the model")
    x = np.empty((len(table), sum(feature.width for feature in features)), np.float32, order="F")
    start, gaps = 0, defaultdict(list)
    for name, feature in zip(names, features, strict=True):
        x[:, start : start + feature.width], unused = feature.encode(table, name)
        start += feature.width
        if unused.any():
            more = f" (and {unused.sum() - 1:,} below)" * int(unused.sum() > 1)
            where = f"row {table.rows[int(unused.argmax())]}, column {quoted(name)}{more}"
            gaps[_UNKNOWN if feature.levels else _MISSING].append(where)
    for problem, found in gaps.items():
        note(f"{problem} in {'; '.join(found[:3])}{'; and other columns' * (len(found) > 3)}")
    return np.ascontiguousarray(x)
