"""From a table's columns to scaled features, in a form that is saved and applied to new rows."""

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from .categories import count_levels, level_numbers, merge_lookalikes
from .numbers import MISSING, Numbers, is_number
from .table import Column, Table, as_text, listed, note, quoted

MOST_LEVELS = 100
LIMIT = 3.0
"""Scaled values are squeezed smoothly into ±LIMIT, so that no outlier decides a distance."""
_HINT = ". Correct it, or name the column in --categorical or --ignore"


@dataclass
class Feature:
    """One column. Its fields are part of the saved format."""

    name: str
    shift: float = 0.0
    scale: float = 1.0
    fill: float = 0.0
    """What stands in for a missing number."""
    levels: list[str] | None = None
    """The categories of a text column, each of which becomes a feature."""

    @property
    def width(self) -> int:
        return 1 if self.levels is None else len(self.levels)


def _is_numeric(column: Column) -> bool:
    """Whether at least half of the values are numbers, in a sample spread over the column."""
    if isinstance(column, np.ndarray):
        return True
    values = [cell for cell in column if len(cell) > 4 or cell.casefold() not in MISSING]
    sample = values[:: len(values) // 200 + 1]
    # Accountants' negatives, (12) and 12-, must be refused as numbers, not dropped as text.
    return 2 * sum(is_number(cell.strip("()-")) for cell in sample) >= len(sample)


def _numeric(name: str, values: np.ndarray) -> Feature | str | None:
    """The column's feature, the reason why it has none, or None if it is better read as text."""
    known = values[~np.isnan(values)]
    if not len(known):
        return "empty"
    if known.min() == known.max():
        # A column of ones and blanks is a flag.
        return "constant" if len(known) == len(values) else None
    if len(values) >= 10 and (np.diff(values) == 1).all():
        return "a row counter"
    # One wild value must not flatten the others, so the extremes have no say in the scale.
    low, high = (
        np.quantile(known, 0.005, method="higher"),
        np.quantile(known, 0.995, method="lower"),
    )
    calm = known.clip(low, high) if low < high else known
    return Feature(name, float(calm.mean()), float(calm.std()) or 1.0, float(np.median(known)))


def _categorical(table: Table, name: str, forced: bool) -> Feature | str:
    counts = count_levels(as_text(table.columns[name]))
    common = Counter(dict(counts.most_common(MOST_LEVELS)))
    repeated = sum(count for count in common.values() if count > 1)
    if not counts or repeated == len(table) == max(counts.values()):
        return "constant" if counts else "empty"
    if not forced and 2 * repeated < counts.total():
        return "text with too many different values"
    return Feature(name, levels=sorted(common if forced else merge_lookalikes(table, name, common)))


def choose_features(
    table: Table, names: Sequence[str], categorical: Collection[str]
) -> list[Feature]:
    """A feature for each of the columns `names` that can tell rows apart."""
    numbers, features, unused = Numbers(table), [], defaultdict(list)
    for name in names:
        found = None
        if name not in categorical and _is_numeric(table.columns[name]):
            found = _numeric(name, numbers.read(name, _HINT))
        if found is None:
            found = _categorical(table, name, name in categorical)
        if isinstance(found, str):
            unused[found].append(quoted(name))
        else:
            features.append(found)
    for reason, columns in unused.items():
        note(f"not using column {listed(columns)}: {reason}")
    if texts := [quoted(f.name) for f in features if f.levels and f.name not in categorical]:
        note(f"reading column {listed(texts)} as categories")
    if not features:
        raise ValueError(f"{table.source} has no column that can serve as a feature")
    return features


def encode(table: Table, features: Sequence[Feature]) -> np.ndarray:
    """`[rows, total width]` in float32. Columns are matched by name."""
    names = [table.require(feature.name) for feature in features]
    for name, count in Counter(names).items():
        if count > 1:
            raise ValueError(f"{table.source}: the model needs {count} columns like {quoted(name)}")
    x = np.zeros((len(table), sum(feature.width for feature in features)), np.float32)
    numbers, start = Numbers(table), 0
    missing: list[str] = []
    unknown: list[str] = []
    for name, feature in zip(names, features, strict=True):
        if feature.levels is None:
            values = numbers.read(name)
            odd, report = np.isnan(values), missing
            z = (np.where(odd, feature.fill, values) - feature.shift) / feature.scale
            x[:, start] = z / np.hypot(1, z / LIMIT)
        else:
            cells = as_text(table.columns[name])
            level = level_numbers(cells, feature.levels)
            x[level >= 0, start + level[level >= 0]] = 1
            odd, report = (level < 0) & np.array([bool(cell) for cell in cells]), unknown
        if odd.any():
            more = f" (and {odd.sum() - 1:,} below)" if odd.sum() > 1 else ""
            report.append(table.at(int(odd.argmax()), name) + more)
        start += feature.width
    if missing:
        note(f"the median stands in for a missing value in {listed(missing, 3)}")
    if unknown:
        note(f"a rare or new category counts as blank in {listed(unknown, 3)}")
    return x
