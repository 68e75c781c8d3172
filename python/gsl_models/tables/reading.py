"""`read_table`: any source of rows as a `Table`."""

import os
from collections.abc import Collection
from dataclasses import replace
from math import isclose
from pathlib import Path
from typing import Any

from .arrays import from_arrays, read_npz
from .delimited import read_delimited
from .numbers import parse
from .table import Column, Table, as_text, note, similar_text

_TOTALS = ("total", "totals", "grand total", "sum")
_OTHER_FORMATS = (".xlsx", ".xls", ".ods", ".parquet", ".npy", ".gz", ".zip", ".json")


def _ends_in_its_sum(column: Column, mark: str) -> bool:
    *values, last = (parse(cell, mark) for cell in as_text(column))
    total = sum(value for value in values if value is not None and value == value)
    return bool(last) and isclose(total, last or 0, rel_tol=1e-3)


def _without_totals(table: Table) -> Table:
    columns = table.columns.values()
    if not any(similar_text(str(column[-1])).rstrip(":") in _TOTALS for column in columns):
        return table
    if len(table) < 3 or not any(_ends_in_its_sum(c, mark) for c in columns for mark in ".,"):
        return table
    note(f"{table.source}: row {table.rows[-1]} holds totals, and is skipped")
    shorter = {name: column[:-1] for name, column in table.columns.items()}
    return replace(table, columns=shorter, rows=table.rows[:-1])


def read_table(
    source: Any, expected: Collection[str], decimal: str | None = None, encoding: str | None = None
) -> Table:
    """Reads a path, a DataFrame or a dict of arrays. `expected` names help to find the header."""
    if decimal not in (None, ".", ","):
        raise ValueError(f"decimal must be '.' or ',', got {decimal!r}")
    if not isinstance(source, (str, os.PathLike)):
        if not hasattr(source, "items"):
            kind = type(source).__name__
            raise TypeError(f"a table must be a path, a DataFrame or a dict of arrays, got {kind}")
        table = from_arrays("the table", source, expected)
    elif (suffix := Path(source).suffix.lower()) == ".npz":
        table = from_arrays(str(source), read_npz(source), expected)
    elif suffix in _OTHER_FORMATS:
        raise ValueError(f"{source}: {suffix} files are not read; save the table as CSV or .npz")
    else:
        table = _without_totals(read_delimited(source, expected, encoding))
    return replace(table, decimal=decimal)
