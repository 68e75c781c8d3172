"""Columns and labels as format version 1 read them, to resume a checkpoint of that format."""

import re
from collections import Counter
from typing import Any

import numpy as np

from .columns import category_feature, scaled_feature
from .numbers import ANY_UNIT, is_number, read_numbers
from .table import Table

_MISSING = {"", "na", "n/a", "#n/a", "<na>", "nan", "null", "none", *"?-.–"}


def _numbers_in(cells: Any) -> int:
    return sum(is_number(cell) and not re.search(r"[^\W\deE]", cell) for cell in cells)


def read_column(table: Table, name: str, categorical: bool) -> tuple[Any, str]:
    cells = [cell for cell in table.texts(name) if cell.casefold() not in _MISSING]
    sample = cells[:: len(cells) // 200 + 1]
    if not categorical and 2 * _numbers_in(sample) >= len(sample):
        values = read_numbers(table, name, None, ANY_UNIT)[0]
        if not cells or (len(values) >= 10 and (np.diff(values) == 1).all()):
            return None, "not used"
        if np.ptp(known := values[~np.isnan(values)]):
            return scaled_feature(name, known), "number"
    feature, how = category_feature(table, name, forced=categorical, blank=[""])
    return (None, "not used") if feature and feature.kind == "text" else (feature, how)


def unlabelled(table: Table, name: str, cells: list[str], categorical: bool) -> set[str]:
    others = {cell for cell in cells if cell.casefold() not in _MISSING}
    if table.source.lower().endswith(".npz") and len(others) > 2:
        others -= {"-1"} if all(cell.isdecimal() for cell in others - {"-1"}) else set()
    return set(cells) - others if 0 < len(others) == _numbers_in(others) else set()


def is_regression(table: Table, name: str, counts: Counter[str]) -> bool:
    many = len(counts) > max(2, min(20, counts.total() / 2))
    numeric = many and 2 * _numbers_in(counts) >= len(counts)
    return numeric and bool(np.nansum(read_numbers(table, name, None, ANY_UNIT)[0] % 1))
