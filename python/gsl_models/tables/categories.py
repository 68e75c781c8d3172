"""Texts as categories, for features and for class labels."""

import re
from collections import Counter
from collections.abc import Sequence

import numpy as np

from .table import Table, as_text, note, quoted, same_text, similar_text


def _loose(text: str) -> str:
    return re.sub(r"\.0*$", "", similar_text(text))


def count_levels(cells: Sequence[str]) -> Counter[str]:
    """How often each value that is not blank occurs, under the spelling that came first."""
    spelling: dict[str, str] = {}
    counts: Counter[str] = Counter()
    for cell, count in Counter(cells).items():
        if cell:
            counts[spelling.setdefault(same_text(cell), cell)] += count
    return counts


def note_lookalikes(table: Table, name: str, counts: Counter[str]) -> None:
    """Case can carry meaning, as in the genotypes AA, Aa and aa, so such values stay apart."""
    commonest: dict[str, str] = {}
    for level, _ in counts.most_common():
        other = commonest.setdefault(_loose(level), level)
        if other != level:
            where = table.at(as_text(table.columns[name]).index(level), name)
            note(f"{where}: {quoted(level)} and {quoted(other)} count as different values")
            return


def level_numbers(cells: Sequence[str], levels: Sequence[str]) -> np.ndarray:
    """Each cell's position in `levels`, or that of the only level it resembles, or -1."""
    exact = {same_text(level): number for number, level in enumerate(levels)}
    loose: dict[str, int] = {}
    for number, level in enumerate(levels):
        loose[_loose(level)] = -1 if _loose(level) in loose else number
    loose.pop("", None)
    numbers = {cell: exact.get(same_text(cell), loose.get(_loose(cell), -1)) for cell in set(cells)}
    return np.array([numbers[cell] for cell in cells], dtype=np.int64)
