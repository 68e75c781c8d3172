"""Cells as numbers, under either decimal mark."""

import re
import unicodedata
from functools import cached_property
from math import nan

import numpy as np

from .table import Column, Table, quoted

MISSING = frozenset(("", "na", "n/a", "#n/a", "<na>", "nan", "null", "none", "?", "-", ".", "–"))
_CURRENCY = re.compile(r"^([+-]?)[$€£¥] ?| ?[$€£¥]$")
_OTHER = {".": ",", ",": "."}
_FORMS = {
    mark: re.compile(
        rf"[+-]?(?=[{mark}]?\d)(\d*|[1-9]\d?\d?([{other} '’])\d{{3}}(\2\d{{3}})*)"
        rf"([{mark}]\d*)?([eE][+-]?\d+)?"
    )
    for mark, other in _OTHER.items()
}
_UNGROUP = {m: str.maketrans({m: "."} | dict.fromkeys(f"{o} '’")) for m, o in _OTHER.items()}


def parse(cell: str, mark: str) -> float | None:
    """The number in `cell` if `mark` is the decimal mark; NaN if missing; None for other text."""
    if not _FORMS[mark].fullmatch(cell):
        if cell.casefold() in MISSING:
            return nan
        cell = _CURRENCY.sub(r"\1", unicodedata.normalize("NFKC", cell).replace("−", "-"))
        if cell.endswith("%"):
            number = cell[:-1].rstrip()
            value = parse(number, mark) if _FORMS[mark].fullmatch(number) else None
            return None if value is None else value / 100
        if not _FORMS[mark].fullmatch(cell):
            return None
    return float(cell.translate(_UNGROUP[mark]))


def is_number(cell: str) -> bool:
    return cell.casefold() not in MISSING and any(parse(cell, mark) is not None for mark in _FORMS)


def _shown_mark(column: Column) -> str | None:
    """The decimal mark of the first cell that can be read under one mark only."""
    if not isinstance(column, np.ndarray):
        for cell in column:
            if "," in cell or "." in cell:
                marks = [mark for mark in _FORMS if parse(cell, mark) is not None]
                if len(marks) == 1:
                    return marks[0]
    return None


class Numbers:
    """Reads the columns of one table. A cell such as 1,234 follows its column, or else the rest
    of the table."""

    def __init__(self, table: Table) -> None:
        self.table = table

    @cached_property
    def _table_marks(self) -> set[str | None]:
        return set(map(_shown_mark, self.table.columns.values())) - {None}

    def _mark(self, name: str) -> str:
        column = self.table.columns[name]
        if mark := self.table.decimal or _shown_mark(column):
            return mark
        unclear = next((i for i, c in enumerate(column) if "," in c and is_number(c)), None)
        if unclear is None and not any("." in cell for cell in column):
            return "."
        if len(self._table_marks) == 1:
            return str(*self._table_marks)
        if unclear is not None:
            problem = f"the comma in {quoted(column[unclear])} may mark decimals or thousands"
            raise self.table.error(unclear, name, f"{problem}: pass --decimal , or --decimal .")
        return "."

    def read(self, name: str, hint: str = "") -> np.ndarray:
        """The column in float64, NaN where a value is missing. `hint` ends an error's message."""
        column = self.table.columns[name]
        if isinstance(column, np.ndarray):
            values = column.astype(np.float64)
        else:
            values = self._parse(name, hint)
        for position in np.flatnonzero(np.abs(values) > 1e150)[:1]:  # its square must be finite
            problem = f"{quoted(str(column[position]))} is infinite or too large"
            raise self.table.error(position, name, problem)
        return values

    def _parse(self, name: str, hint: str) -> np.ndarray:
        column, mark = self.table.columns[name], self._mark(name)
        if mark == "." and "_" not in "".join(column):  # Python would read 1_2 as 12
            try:
                return np.array(column, dtype=np.float64)
            except ValueError:
                pass
        values = [parse(cell, mark) for cell in column]
        if None in values:
            position = values.index(None)
            cell = column[position]
            problem = f"{quoted(cell)} is not a number"
            if is_number(cell):
                problem += f" when the decimal mark is {mark!r}"
            raise self.table.error(position, name, problem + hint)
        return np.array(values)
