"""CSV and TSV as people save them: any separator, a title above the header, empty rows."""

import csv
import io
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow.csv import ConvertOptions, ParseOptions, ReadOptions, read_csv

from ..training.capacity import require_memory
from .numbers import is_number
from .table import Table, note, quoted, similar_text

SEPARATORS = ",;\t|"
HEAD_ROWS = 100  # the header must lie within these
Row = tuple[int, list[str]]


def split_rows(source: str, data: bytes, separator: str, strict_from: int = 1) -> Iterator[Row]:
    """The number and cells of each row that holds anything. Titles may have stray quotes."""
    lines, number = io.TextIOWrapper(io.BytesIO(data), "utf-8", newline=""), 0
    try:
        for strict, count in ((False, strict_from - 1), (True, None)):
            reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)
            for cells in islice(reader, count):
                number += 1
                if any(cells := list(map(str.strip, cells))):
                    yield number, cells
    except csv.Error as error:
        raise ValueError(f"{source}, row {number + 1}: {error}. A stray quotation mark?") from None


def best_row(data: bytes, separators: str, merit: Callable[[list[str]], Any]) -> tuple[str, Row]:
    """The separator, and the first row near the top, of most merit."""
    found: list[tuple[str, Row]] = []
    for separator in separators:
        with suppress(ValueError):  # under the wrong separator, a line may be too long for a cell
            rows = split_rows("", data, separator, HEAD_ROWS)
            found.extend((separator, row) for row in islice(rows, HEAD_ROWS))
    found.sort(key=lambda candidate: candidate[1][0])
    return max(found, key=lambda c: merit(list(filter(None, c[1][1]))), default=(",", (1, [])))


def _trimmed(chunks: Any) -> Any:
    """One array of the cells without spaces around them. Printable ASCII needs no pass."""
    column = chunks.combine_chunks()
    plain = np.frombuffer(column.buffers()[2] or b"", np.int8).min(initial=127) > ord(" ")
    if not plain and pc.any(pc.starts_with(column, ' "')).as_py():
        raise pa.ArrowInvalid("a space hid a quotation mark")
    return column if plain else pc.utf8_trim_whitespace(column)


def _columns(source: str, data: bytes, separator: str, top: int, names: list[str]) -> Any:
    """The numbers of the rows below row `top`, and their cells by column."""
    types = {str(position): pa.string() for position in range(len(names))}
    # Arrow is much faster, but needs one full row on each line, and no space before a quote.
    with suppress(pa.ArrowInvalid):
        cells = read_csv(
            pa.BufferReader(data),
            ReadOptions(column_names=list(types), skip_rows=top, use_threads=False),
            ParseOptions(delimiter=separator, ignore_empty_lines=False, newlines_in_values=True),
            ConvertOptions(column_types=types, check_utf8=False),
        ).columns
        last = top + len(cells[0])
        if b'"' not in data or last == data.count(b"\n") + (not data.endswith(b"\n")):
            return np.arange(top, last) + 1, [_trimmed(cells.pop(0)) for _ in names]
    require_memory(14 * len(data), f"reading {source}")  # each cell becomes a Python string
    rows = {number: row for number, row in split_rows(source, data, separator, top) if number > top}
    width = max(position for position, name in enumerate(names, 1) if name)
    for number, row in rows.items():
        if len(row) < width or any(row[width:]):
            found = f"{len(row)} cells, starting with {quoted(row[0])}"
            raise ValueError(f"{source}, row {number}: {found}, but the header has {width}")
    columns = [pa.array([row[j] for row in rows.values()], pa.string()) for j in range(width)]
    return np.array(list(rows)), columns


def read_delimited(source: str, data: bytes, expected: Collection[str]) -> Table:
    """Splits UTF-8 `data`. The header is the row that holds the most `expected` names."""
    wanted = set(map(similar_text, expected))
    separator, (top, names) = best_row(
        data, SEPARATORS, lambda cells: (len(wanted & set(map(similar_text, cells))), len(cells))
    )
    if not names:
        raise ValueError(f"{source} is empty")
    rows, cells = _columns(source, data, separator, top, names)
    if not (kept := np.any(list(map(pc.binary_length, cells)), 0)).any():
        raise ValueError(f"{source} has no rows below its header")
    heads = {n: column[:HEAD_ROWS].to_pylist() for n, column in zip(names, cells, strict=False)}
    named = any(similar_text(name) in wanted and name not in heads[name] for name in names if name)
    if not named and 2 * sum(n in head or is_number(n) for n, head in heads.items()) > len(heads):
        raise ValueError(f"{source}: the header seems to be missing; {quoted(*names)} are values")
    columns = {}
    for number, (name, column) in enumerate(zip(names, cells, strict=False), 1):
        if name and name in columns:
            raise ValueError(f"{source}, row {top}: two columns are named {quoted(name)}")
        if name or pc.max(column).as_py():
            if not name and number > 1:  # pandas and R leave their index unnamed
                raise ValueError(f"{source}, row {top}: column {number} has values but no name")
            columns[name] = column if kept.all() else column.filter(kept)
    if next(split_rows(source, data, separator, top))[0] < top:
        note(f"{source}: the header is in row {top}; what stands above it is skipped")
    return Table(source, columns, rows[kept], separator)
