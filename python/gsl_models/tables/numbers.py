"""Cells as numbers: under either decimal mark, with a currency or a unit."""

import re
import unicodedata
from collections import Counter
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from .table import Table

_ERRORS = ("#N/A", "#DIV/0!", "#VALUE!", "#REF!", "#NAME?", "#NUM!", "#NULL!")
NO_VALUE = {"", "?", "NA", "N/A", "n/a", "<NA>", "NaN", "nan", "NULL", "null", "\\N", *_ERRORS}
"""What programs write for a missing value. Among numbers, `MISSING` means it too, in any case."""
MISSING = {cell.casefold() for cell in NO_VALUE} | {"none", "unknown", "missing", "--", *"-.–—"}
SENTINELS = (-99, -999, -9999, -99999, -999.9, -9999.9, 999, 9999, 99999, 999999)
ANY_UNIT = "*"

_MONEY = r"(?i:[a-z]{0,2}[$€£¥₹₩₽₺]|usd|eur|gbp|chf|jpy|cny|inr|cad|aud)"
_UNIT = r"(?i:[mk]g|lb|oz|[mck]m|in|ft|mi|m?l|sec|min|hr|hour|day|week|month|year|[kmgt]b|°[cf])"
_QUANTITY = re.compile(
    rf"([+-]?) ?({_MONEY}|) ?([+-]?[\d.,](?:[\d.,'’ ]*[\d.,])?(?:[eE][+-]?\d+)?)"
    rf" ?({_MONEY}|%|°?[^\W\d_]+[23]?(?:/\w+)?|)"
)
_DIGITS = {
    mark: re.compile(
        rf"[+-]?(?=[{mark}]?\d)(\d*|[1-9]\d?\d?([{other} '’])\d{{3}}(\2\d{{3}})*)"
        rf"([{mark}]\d*)?([eE][+-]?\d+)?"
    )
    for mark, other in (".,", ",.")
}


def _split(cell: str) -> tuple[str, str]:
    """The signed digits and the unit, less a plural's s. Accountants write -1 as (1) or 1-."""
    cell = unicodedata.normalize("NFKC", cell).replace("−", "-")
    if cell.endswith("-") or "(" in cell:
        cell = re.sub(r"^(\D*)\((.+)\)(\D*)$|^(.+)-$", r"-\1\2\3\4", cell)
    found = _QUANTITY.fullmatch(cell)
    sign, before, digits, after = found.groups() if found else [""] * 4
    return sign + digits, before + (after.removesuffix("s") if len(after) > 2 else after)


def parse(cell: str, mark: str) -> float | None:
    """The number in `cell` if `mark` is the decimal mark; NaN if missing; None for other text."""
    digits, unit = _split(cell)
    if not _DIGITS[mark].fullmatch(digits):
        return np.nan if cell.casefold() in MISSING else None
    return float(re.sub(rf"[^\deE{mark}+-]", "", digits).replace(",", ".")) / 100 ** (unit == "%")


def is_number(cell: str, usual_unit: str = "") -> bool:
    """Only a common or the usual unit counts, so that 1st and 12B are not numbers."""
    digits, unit = _split(cell)
    known = unit == usual_unit or re.fullmatch(f"{_MONEY}|{_UNIT}|ms|[%gtmshk]|", unit)
    return bool(known) and any(form.fullmatch(digits) for form in _DIGITS.values())


def holds_numbers(cells: list[str]) -> bool:
    """Whether a sample is of numbers, perhaps with slips, and not of words or codes."""
    units = Counter(_split(cell)[1] for cell in cells)
    usual = next((unit for unit, count in units.items() if count >= 0.9 * len(cells)), "")
    others = Counter(cell for cell in cells if not is_number(cell, usual))
    codes = sum(bool(re.search(r"^[^a-z]*[A-Z][^a-z]*\d|^\d+[A-Za-z]$", cell)) for cell in others)
    if codes > 2 and all(cell.isdecimal() or cell in others for cell in cells):  # 175, PC 175, 17b
        return False
    graded = len(set(cells)) <= 20 and others.total() > max(len(others), len(cells) / 20)  # 2, 3+
    return 2 * others.total() <= len(cells) and not graded


def sentinels(known: np.ndarray) -> list[float]:
    """The values such as -999 that lie too far from the others to be measurements."""
    others = known[~np.isin(known, SENTINELS)]
    low, high = (others.min(), others.max()) if len(others) else (0, 0)
    far = [s for s in SENTINELS if max(s - high, low - s) > 5 * (high - low) or s < -99 < 0 <= low]
    return far if low < high else []


def _holds_any(column: Any, characters: bytes) -> bool:
    data = b"" if isinstance(column, np.ndarray) else column.buffers()[2] or b""
    return any(c in part for part in map(bytes, (data[:1000], data)) for c in characters)


def _shown_mark(column: Any) -> str | None:
    """The decimal mark of the first cell that can be read under one mark only."""
    for part in (column[:20], column) if _holds_any(column, b".,") else ():
        for cell in part.filter(pc.match_substring_regex(part, "[.,]")).unique()[:1000].to_pylist():
            if len(marks := [mark for mark in _DIGITS if parse(cell, mark) is not None]) == 1:
                return marks[0]
    return None


def _mark(table: Table, name: str, trained: str | None) -> str | None:
    """A cell such as 1,234 follows its column, else the rest of the table, else the training."""
    column = table.columns[name]
    if (mark := table.decimal or _shown_mark(column)) or not _holds_any(column, b".,"):
        return mark
    marks = set(map(_shown_mark, table.columns.values())) - {None}
    if not (mark := marks.pop() if len(marks) == 1 else trained):
        for sign, word in [(",", "comma"), (".", "point")][: 1 + (table.separator == ";")]:
            problem = f"the {word} in {{}} may mark decimals or thousands: pass --decimal , or ."
            table.refuse(name, pc.match_substring_regex(column, rf"\d[{sign}]\d{{3}}"), problem)
    return mark


def read_numbers(table: Table, name: str, mark: Any = None, unit: Any = None) -> tuple[Any, ...]:
    """The values in float64, NaN where missing, with their decimal mark and their one unit.

    `mark` and `unit` are those of training. A bare number takes the column's unit, unless that is
    %: then 0.5 could be a half or a two-hundredth.
    """
    if (name, mark, unit) in table.parsed:  # encoding asks for what choosing the feature has read
        return table.parsed.pop((name, mark, unit)), mark, unit
    plain, mark, units = table.columns[name], _mark(table, name, mark), np.array([""])
    hint = ". Correct it, or name the column in --categorical or --ignore" * (unit is None)
    try:
        if not isinstance(plain, np.ndarray):
            worded = _holds_any(plain, b"?#Nn")  # as all of NO_VALUE does but the blank
            blank = pc.is_in(plain, pa.array(NO_VALUE)) if worded else pc.equal(plain, "")
            plain = pc.if_else(blank, None, plain)
            for old, new in ("._", ",.") if mark == "," else ():
                plain = pc.replace_substring(plain, old, new)
            plain = plain.cast(pa.float64())
        values = np.array(plain, np.float64)
    except pa.ArrowInvalid:  # not all are plain numbers, so each different cell is read alone
        cells, places = table.distinct(name)
        parsed = [parse(cell, mark or ".") for cell in cells]
        problem = f"{{}} is not a number when the decimal mark is {mark or '.'!r}{hint}"
        table.refuse(name, np.array([value is None for value in parsed])[places], problem)
        values = np.array(parsed)[places]
        units = np.array([_split(cell)[1].lower() for cell in cells])[places]
    table.refuse(name, np.abs(values) > 1e150, "{} is infinite or too large")  # squares are finite
    if unit is None:
        found = Counter(units[np.abs(values[: len(units)]) > 0].tolist())
        unit = max(found, key=lambda u: (bool(re.match(_MONEY, u)), found[u]), default="")
    other = (units != unit) & ((units != "") | (unit == "%")) & (unit != ANY_UNIT)
    usual = f"are in {unit!r}" if unit else "have no unit"
    table.refuse(name, other & (np.abs(values) > 0), f"{{}} mixes units: the numbers {usual}{hint}")
    table.parsed[name, mark, unit] = values
    return values, mark, unit
