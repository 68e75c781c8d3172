"""What each column holds, and how it becomes features, in a form that a saved model keeps."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from sklearn.feature_extraction.text import CountVectorizer, TfidfTransformer
from sklearn.preprocessing import normalize
from sklearn.utils.extmath import randomized_svd

from .categories import as_codes, count_levels, level_numbers, merge_lookalikes
from .dates import COMPACT, DATE, SERIAL, read_dates
from .numbers import ANY_UNIT, MISSING, NO_VALUE, holds_numbers, read_numbers, sentinels
from .table import Table, note, quoted

MOST_LEVELS, MOST_WORDS, MOST_TOPICS = 100, 10_000, 64
CYCLES = {"time of day": 1.0, "weekday": 7.0, "season": 365.2425}
CODE_NAME = r"(customer|user|record|order|row|product)?id|(?<!of )code|zip|(zip|post)code|key"
_QUANTITY_NAME = r"year|month|week|day|hour|time|age|rank"
LIMIT = 3.0  # scaled values are squeezed smoothly into ±LIMIT, so no outlier decides a distance
_MISSING = "the median stands in for a missing value"
_UNKNOWN = "a rare or new category counts as blank"


def _word_finder(**options: Any) -> CountVectorizer:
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
                found = _word_finder(vocabulary=self.levels).transform(cells)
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


def is_called(name: str, pattern: str) -> bool:
    """Whether `pattern` is the last word of a name such as customer_id or CustomerID."""
    words = " ".join(re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)).lower()
    return bool(re.search(rf"\b({pattern})$", words))


def scaled_feature(name: str, known: np.ndarray) -> Feature:
    """One wild value must not flatten the others, so the extremes have no say in the scale."""
    ordered, cut = np.sort(known), (len(known) + 198) // 200  # 0.5%, rounded up
    low, high = ordered[cut], ordered[-1 - cut]
    calm = known.clip(low, high) if low < high else known
    return Feature(name, float(calm.mean()), float(calm.std()) or 1.0, float(np.median(ordered)))


def _date(table: Table, name: str) -> tuple[Any, str]:
    days, order = read_dates(table, name)
    known = days[~np.isnan(days)]
    if not (span := np.ptp(known)):
        return category_feature(table, name)
    # A cycle counts if the table covers it twice, in steps that are finer than it.
    step = np.median(np.diff(np.unique(known)))
    cycles = {cycle: period for cycle, period in CYCLES.items() if 2 * step <= period <= span / 2}
    feature = replace(
        scaled_feature(name, known), kind="date", style=order, periods=[*cycles.values()]
    )
    return feature, ", ".join([f"date ({order})" if order else "date", *cycles])


def _number(table: Table, name: str) -> tuple[Any, str]:
    values, mark, unit = read_numbers(table, name)
    known = values[~np.isnan(values)]
    if not len(known) or known.min() == known.max():
        return category_feature(table, name)  # one value and blanks make a flag
    if len(known) >= 10 and not unit and not (known != known.round()).any():
        years = known.min() >= 1800 and known.max() <= 2100
        counter = np.ptp(known) + 1 == len(known) and not (years or is_called(name, _QUANTITY_NAME))
        if (counter or is_called(name, "no|nr|number")) and len(np.unique(known)) == len(table):
            return None, "not used, as it only names rows"
    marks = sentinels(known)
    is_mark = np.isin(known, marks)
    feature = replace(scaled_feature(name, known[~is_mark]), unit=unit, style=mark, sentinels=marks)
    gaps = [f"{value:g} means missing" for value in np.unique(known[is_mark])]
    return feature, ", ".join([f"number in {unit}" if unit else "number", *gaps])


def _text(table: Table, name: str) -> tuple[Any, str]:
    """Latent semantic analysis: the main directions of the words' TF-IDF weights."""
    cells, finder = table.texts(name), _word_finder(min_df=2, max_df=0.9, max_features=MOST_WORDS)
    cells = [cell for cell in cells[:: len(cells) // 50_000 + 1] if cell not in NO_VALUE]
    with suppress(ValueError):  # no word is left
        found, tfidf = finder.fit_transform(cells), TfidfTransformer()
        if (found.getnnz(1) > 0).mean() >= 0.1:
            count = min(*found.shape, MOST_TOPICS, round(len(cells) ** 0.5))
            axes = randomized_svd(tfidf.fit_transform(found), count, random_state=0)[2]
            topics = torch.from_numpy((axes * tfidf.idf_).T).float().contiguous()
            words = finder.get_feature_names_out().tolist()
            return Feature(name, kind="text", levels=words, topics=topics), "free text"
    return None, "not used, as its values seldom repeat"


def category_feature(
    table: Table, name: str, kind: str = "category", forced: bool = False, blank: Any = NO_VALUE
) -> tuple[Any, str]:
    cells, places = table.distinct(name)
    cells = as_codes(cells) if kind == "code" else cells
    counts = count_levels(cells, places, [""] if forced else blank)
    common = Counter(dict(counts.most_common(MOST_LEVELS)))
    repeated = sum(count for count in common.values() if count > 1)
    if not counts or repeated == len(table) == max(counts.values()):
        return None, f"not used, as it is {'constant' if counts else 'empty'}"
    if not forced and 2 * repeated < counts.total():
        only_names = kind == "code" and len(counts) == counts.total()
        return (None, "not used, as it only names rows") if only_names else _text(table, name)
    levels = sorted(common if forced else merge_lookalikes(name, common))
    cut = f" (the {MOST_LEVELS} commonest of {len(counts):,})" * (len(counts) > MOST_LEVELS)
    return Feature(name, kind=kind, levels=levels), kind + cut


def read_column(table: Table, name: str, categorical: bool = False) -> tuple[Any, str]:
    """The column's `Feature`, or None, and its words in the summary. A sample decides its kind."""
    if categorical:
        return category_feature(table, name, forced=True)
    spread = {name: table.columns[name][:: len(table) // 300 + 1]}
    for part in (Table("", spread, ()), table):  # a column that is mostly blank is seen whole
        cells = [cell for cell in part.texts(name) if cell.casefold() not in MISSING][:300]
        if len(cells) >= 50:
            break
    serial = is_called(name, "date|day") and all(map(SERIAL.fullmatch, cells))
    spelled = sum(bool(DATE.fullmatch(cell)) for cell in cells) >= 0.8 * len(cells)
    if cells and (spelled or serial or all(map(COMPACT.fullmatch, cells))):
        return _date(table, name)
    if is_called(name, CODE_NAME) or any(re.fullmatch(r"0\d+", cell) for cell in cells):
        return category_feature(table, name, "code")
    return _number(table, name) if holds_numbers(cells) else category_feature(table, name)
