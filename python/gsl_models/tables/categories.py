"""Texts as categories, for features and for class labels."""

import re
from collections import Counter
from collections.abc import Collection, Sequence

import numpy as np

from .table import note, quoted, same_text, similar_text


def _loose(text: str) -> str:
    return re.sub(r"\.0*$", "", similar_text(text))


def as_codes(cells: Sequence[str]) -> list[str]:
    return [cell.lstrip("0") or cell[:1] for cell in cells]


def count_levels(cells: Sequence[str], places: np.ndarray, blank: Collection[str]) -> Counter[str]:
    """How often each cell that is not `blank` occurs, under the spelling that came first."""
    spelling: dict[str, str] = {}
    counts: Counter[str] = Counter()
    for cell, count in zip(cells, np.bincount(places).tolist(), strict=True):
        if cell not in blank:
            counts[spelling.setdefault(same_text(cell), cell)] += count
    return counts


def _case_has_meaning(spellings: Sequence[str]) -> bool:
    """In short codes and inside words it may, as in the genotypes Aa and aa, or AaBb and AABb."""
    word = _loose(spellings[0])
    if len(word) <= 2 and word != "no":
        return word != word.upper()
    return any(s not in (s.lower(), s.upper(), s.title(), s.capitalize()) for s in spellings)


def merge_lookalikes(name: str, counts: Counter[str]) -> Counter[str]:
    """Counts "Red", "red" and "red.", or "1" and "1.0", under their commonest spelling."""
    groups: dict[str, list[str]] = {}
    for level, _ in counts.most_common():
        groups.setdefault(_loose(level) or level, []).append(level)
    merged = counts.copy()
    for usual, *others in (group for group in groups.values() if len(group) > 1):
        if not _case_has_meaning([usual, *others]):
            merged[usual] += sum(merged.pop(other) for other in others)
    if lost := [level for level in counts if level not in merged]:
        note(f"column {name!r}: {quoted(*lost)} joins a like spelling, unless it is --categorical")
    return merged


def level_numbers(cells: Sequence[str], levels: Sequence[str]) -> np.ndarray:
    """Each cell's position in `levels`, or that of the only level it resembles, or -1."""
    exact = {same_text(level): number for number, level in enumerate(levels)}
    alike = Counter(map(_loose, levels))
    loose = {key: n for n, key in enumerate(map(_loose, levels)) if key and alike[key] == 1}
    return np.array([exact.get(same_text(cell), loose.get(_loose(cell), -1)) for cell in cells])
