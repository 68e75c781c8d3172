"""Cells as dates and times, in days since 1970."""

import re
from typing import Any

import numpy as np
import pandas as pd

from .numbers import MISSING
from .table import Table

ORDERS = {"day-first": r"\3-\2-\1", "month-first": r"\3-\1-\2", "year-first": r"\1-\2-\3"}
"""For each way to read 01-02-03, how to rearrange its parts into year, month and day."""
_PARTS = r"^(\d\d?)[-/.] ?(\d\d?)[-/.] ?(\d{4}|\d\d)\b"
_DAY, _MONTH = r"\d\d?(st|nd|rd|th)?", r"(jan|feb|ma[ry]|apr|ju[nl]|aug|sep|oct|nov|dec)[a-z]*\.?"
_TIME = r"([01]?\d|2[0-3]):\d\d(:\d\d(\.\d+)?)? ?([ap]m)? ?(z|utc|gmt|[+-]\d\d(:?\d\d)?)?"
DATE = re.compile(
    rf"(?i)(\d{{4}}[-/.]\d\d?[-/.]\d\d?|\d{{4}}-(0\d|1[012])|(?!\d\.\d+\.\d\d$){_PARTS}"  # 1.2.10
    rf"|([a-z]{{3,9}},? )?({_DAY}[-/. ]*{_MONTH}[-/, ]*(\d\d)?|{_MONTH}[- ]({_DAY},? )?\d\d)\d\d)"
    rf"([t, ]+{_TIME})?|{_TIME}"
)
COMPACT = re.compile(r"(19|20)\d\d(0[1-9]|1[012])(0[1-9]|[12]\d|3[01])")
SERIAL = re.compile(r"[2-5]\d{4}(\.\d+)?")  # a spreadsheet's count of days, from 1954 to 2064


def _year_first(cell: str, order: Any) -> str | None:
    """The date in a form that pandas cannot misread, if it is one."""
    if SERIAL.fullmatch(cell):
        return str(np.datetime64("1899-12-30T00:00:00") + round(float(cell) * 86400))
    if not (DATE.fullmatch(cell) or COMPACT.fullmatch(cell)):
        return None
    if re.match(_PARTS, cell):
        cell = re.sub(_PARTS, ORDERS[order], cell)
        century = ("19" if cell >= "69" else "20") * (cell[2] == "-")
        return century + cell if int(cell.split("-")[1]) <= 12 else None
    return f"1970-01-01 {cell}" if ":" in cell[:3] else cell


def read_dates(table: Table, name: str, trained: str | None = None) -> tuple[np.ndarray, Any]:
    """The days, NaN where missing, and their order: the option's, their own or the training's."""
    cells, places = table.distinct(name)
    order, found = table.dates, [match for cell in cells if (match := re.match(_PARTS, cell))]
    if found and not order:
        first, second, third = np.array([match.groups() for match in found], int).max(0)
        fits = ["day-first"] * int(second <= 12 or first > 12) + ["month-first"] * int(first <= 12)
        fits += ["year-first"] * int(second <= 12 and third <= 31 and "-" in found[0][0])
        order = trained if trained in fits else fits[0]
        problem = "day and month cannot be told apart in {}: pass --dates " + " or ".join(fits)
        unclear = len(fits) > 1 and order != trained
        table.refuse(name, unclear & (places == cells.index(found[0].string)), problem)
    spelled, days = pd.Series([_year_first(c, order) for c in cells]), np.full(len(cells), np.nan)
    for form in ("ISO8601", "mixed"):  # the second is general, and much slower
        times = pd.to_datetime(spelled[left := np.isnan(days)], "coerce", utc=True, format=form)
        days[left] = (times.to_numpy("M8[s]") - np.datetime64(0, "s")) / np.timedelta64(1, "D")
    wrong = np.isnan(days) & [cell.casefold() not in MISSING for cell in cells]
    table.refuse(name, wrong[places], f"{{}} is not a {order or 'valid'} date")
    return days[places], order
