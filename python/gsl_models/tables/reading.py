"""`read_table`: any source of rows as a `Table`."""

import os
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from pandas.io.common import get_handle

from ..training.capacity import require_memory
from .dates import ORDERS
from .delimited import read_delimited
from .numbers import parse
from .table import Table, note, quoted, similar_text

_WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_FRAMES = {".parquet": pd.read_parquet, ".feather": pd.read_feather, ".arrow": pd.read_feather}


def _load(path: Any, suffix: str) -> Any:
    if suffix in _WORKBOOKS:
        return pd.read_excel(path, None, header=None, dtype=str, na_filter=False, engine="calamine")
    if suffix in _FRAMES:
        frame = _FRAMES[suffix](path)
        return frame.reset_index() if any(frame.index.names) else frame
    if suffix == ".npz":
        with np.lib.npyio.NpzFile(path, allow_pickle=False) as arrays:
            require_memory(2 * sum(item.file_size for item in arrays.zip.infolist()), "it")  # type: ignore
            return dict(arrays)
    with get_handle(path, "rb", compression="infer", is_text=False) as file:
        return file.handle.read()


def read_file(path: Any, expected: Collection[str], encoding: Any, sheet: Any = None) -> Any:
    """Text or a sheet as CSV in bytes of UTF-8; other formats as a DataFrame or dict of arrays."""
    if (suffix := Path(path).suffix.lower()) in (".json", ".jsonl", ".npy"):
        raise ValueError(f"{path}: {suffix} files are not read; save the table as CSV")
    require_memory(6 * os.path.getsize(path), f"reading {path}")
    try:
        content = _load(Path(path), suffix)
    except Exception as error:  # each library has its own kinds of error
        advice = ". Run: pip install python-calamine" * ("calamine" in str(error))
        raise ValueError(f"{path} cannot be read as a {suffix} file: {error}{advice}") from error
    if suffix in _WORKBOOKS:  # the sheet that is named, or else the one with most expected names
        wanted = set(map(similar_text, expected))
        tops = {n: map(str, s.head(100).values.flat) for n, s in content.items() if s.size}
        merit = {n: len(wanted.intersection(map(similar_text, top))) for n, top in tops.items()}
        found = [n for n in merit if (n == sheet if sheet else merit[n] == max(merit.values()))]
        if len(found) != 1:
            raise ValueError(f"{path} has the sheets {quoted(*content)}: name one with --sheet")
        cells = content[found[0]].replace(r"^(\d{4}-\d\d-\d\d) 00:00:00$", r"\1", regex=True)
        return cells.to_csv(header=False, index=False).encode()
    if not isinstance(content, bytes) or (not encoding and content.isascii()):  # UTF-8 as it is
        return content
    try:
        text = content.decode(encoding or "utf-8")
        return (text.encode() if encoding else content).removeprefix("\ufeff".encode())
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        problem = f"this is not {encoding or 'UTF-8'}. Name the encoding, as in --encoding cp1252"
        raise ValueError(f"{path}, row {line}: {problem}") from None
    except LookupError as error:
        raise ValueError(str(error)) from None


def _column(values: np.ndarray) -> Any:
    if values.dtype.kind in "iuf":
        return values.astype(np.float32) if values.dtype == np.float16 else values  # for Arrow
    texts = (value.decode() if isinstance(value, bytes) else str(value) for value in values)
    return pa.array(list(map(str.strip, texts)), mask=pd.isna(values)).fill_null("")


def from_arrays(source: str, named: Any, expected: Collection[str]) -> Table:
    """A vector is a column, and a matrix `x` the columns `x[0]`, `x[1]`, ... Beside a matrix,
    only `expected` vectors and `id` count: the others tend to be masks or the true labels."""
    if not hasattr(named, "items"):
        raise TypeError(f"{source} must be a path, a DataFrame or a dict, got {type(named)}")
    arrays = {str(name).strip(): np.asarray(values) for name, values in named.items()}
    if len(arrays) != len(list(named.keys())):
        raise ValueError(f"{source}: two columns have the same name")
    edges = {name: arrays.pop(name) for name in arrays.keys() & {"edge_index", "edge_weight"}}
    wanted = {"id", *map(similar_text, expected)}
    extra = [n for n, a in arrays.items() if a.ndim != 2 and similar_text(n) not in wanted]
    if extra and any(values.ndim == 2 for values in arrays.values()):
        note(f"{source}: not using {quoted(*extra)}")
        arrays = {name: values for name, values in arrays.items() if name not in extra}
    columns, size = {}, next((len(values) for values in arrays.values() if values.ndim), 0)
    if not size:
        raise ValueError(f"{source} has no rows")
    for name, values in arrays.items():
        if values.ndim not in (1, 2) or len(values) != size:
            problem = f"must be a vector or a matrix of {size:,} rows, got {list(values.shape)}"
            raise ValueError(f"{source}: {quoted(name)} {problem}")
        if values.ndim == 1 and isinstance(values[0], np.ndarray):  # a vector in each cell
            values = np.stack(list(values))
        for j, column in enumerate(values.reshape(size, -1).T):
            columns[name if values.size == size else f"{name}[{j}]"] = _column(column)
    return Table(source, columns, range(size), edges=edges)


def _without_totals(table: Table) -> Table:
    """A last row goes if it is called a total, and holds the sum of some column."""
    last = (similar_text(str(column[-1])).rstrip(":") for column in table.columns.values())
    if len(table) > 2 and {"total", "totals", "grand total", "sum"}.intersection(last):
        for cells, mark in ((table.texts(name), mark) for name in table.columns for mark in ".,"):
            *values, total = np.array([parse(cell, mark) for cell in cells], float)
            if total and np.isclose(np.nansum(values), total, 1e-3):
                note(f"{table.source}: row {table.rows[-1]} holds totals, and is skipped")
                shorter = {name: column[:-1] for name, column in table.columns.items()}
                return replace(table, columns=shorter, rows=table.rows[:-1])
    return table


def read_table(source: Any, expected: Collection[str], sheet: Any = None, **options: Any) -> Table:
    """Reads a path, a DataFrame or a dict of arrays. `expected` names help to find the header."""
    for option, choices in (("decimal", ".,"), ("dates", ORDERS)):
        if options.get(option) not in (None, *choices):
            raise ValueError(f"{option} must be one of {quoted(*choices)}, got {options[option]!r}")
    name = "the table"
    if isinstance(source, (str, os.PathLike)):
        name, source = str(source), read_file(source, expected, options.get("encoding"), sheet)
    table = (read_delimited if isinstance(source, bytes) else from_arrays)(name, source, expected)
    return replace(_without_totals(table), **options)
