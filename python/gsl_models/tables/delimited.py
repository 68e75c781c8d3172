"""CSV and TSV files as people save them: any separator, a title above the header, empty rows."""

import csv
import io
import os
from collections.abc import Callable, Collection, Iterator
from itertools import islice
from pathlib import Path

from .capacity import require_memory
from .numbers import is_number
from .table import Column, Table, note, quoted, similar_text

SEPARATORS = ",;\t|"
HEAD_LINES = 100
"""The header must lie within this many lines."""
Row = tuple[int, list[str]]
"""The number of a row's first line, and its cells."""


def read_lines(path: str | os.PathLike[str], encoding: str | None) -> list[str]:
    # Each cell becomes a Python string, of some 60 bytes for a few characters.
    require_memory(14 * os.path.getsize(path), f"reading {path}")
    try:
        text = Path(path).read_bytes().decode(encoding or "utf-8")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(
            f"{path}, row {line}: this is not {encoding or 'UTF-8'} text. Save the table as "
            "'CSV UTF-8', or name its encoding, as in --encoding cp1252 or --encoding utf-16"
        ) from None
    except LookupError as error:
        raise ValueError(str(error)) from None
    return io.StringIO(text.removeprefix("\ufeff"), newline="").readlines()


def split_rows(source: str, lines: list[str], separator: str, first: int = 1) -> Iterator[Row]:
    """The rows that hold anything, from line `first` on."""
    rest = islice(lines, first - 1, None)
    reader = csv.reader(rest, delimiter=separator, skipinitialspace=True, strict=True)
    line = first
    try:
        for cells in reader:
            cells = list(map(str.strip, cells))
            if any(cells):
                yield line, cells
            line = first + reader.line_num
    except csv.Error as error:
        raise ValueError(f"{source}, row {line}: {error}. Is a quotation mark unpaired?") from None


def best_row(
    lines: list[str], separators: str, merit: Callable[[list[str]], tuple[int, ...]]
) -> tuple[str, int]:
    """The separator and the line of the first row of most merit near the top."""
    candidates = []
    for separator in separators:
        reader = csv.reader(lines[:HEAD_LINES], delimiter=separator, skipinitialspace=True)
        line = 1
        try:
            for cells in reader:
                filled = [cell for cell in map(str.strip, cells) if cell]
                candidates.append((merit(filled), -line, separator))
                line = reader.line_num + 1
        except csv.Error:
            continue  # under the wrong separator, a whole line may pass the limit on a cell's size
    _, line, separator = max(candidates, key=lambda c: c[:2], default=((), -1, separators[0]))
    return separator, -line


def _named_columns(source: str, header: Row, rows: list[Row]) -> dict[str, Column]:
    line, names = header
    while not names[-1]:
        names = names[:-1]
    for number, cells in rows:
        if len(cells) < len(names) or any(cells[len(names) :]):
            raise ValueError(
                f"{source}, row {number}: {len(cells)} cells, starting with {quoted(cells[0])}, "
                f"but the header in row {line} names {len(names)} columns"
            )
    columns: dict[str, Column] = {}
    by_column = zip(*(cells for _, cells in rows), strict=False)
    for number, (name, column) in enumerate(zip(names, by_column, strict=False), 1):
        if name in columns and name:
            raise ValueError(f"{source}, row {line}: two columns are named {quoted(name)}")
        if name or (number == 1 and any(column)):  # pandas and R leave their index unnamed
            columns[name] = column
        elif any(column):
            raise ValueError(f"{source}, row {line}: column {number} has values but no name")
    return columns


def read_delimited(
    path: str | os.PathLike[str], expected: Collection[str], encoding: str | None
) -> Table:
    """The header is the row that holds the most `expected` names."""
    source, lines = str(path), read_lines(path, encoding)
    wanted = set(map(similar_text, expected))

    def merit(cells: list[str]) -> tuple[int, ...]:
        found = len(wanted.intersection(map(similar_text, cells)))
        return found, len(cells) if found else sum(not is_number(cell) for cell in cells)

    separator, first = best_row(lines, SEPARATORS, merit)
    rows = list(split_rows(source, lines, separator, first))
    if len(rows) < 2:
        raise ValueError(f"{source} {'has no rows below its header' if rows else 'is empty'}")
    if any(line.strip().strip(separator) for line in lines[: first - 1]):
        note(f"{source}: the header is in row {first}; what stands above it is skipped")
    return Table(source, _named_columns(source, rows[0], rows[1:]), [line for line, _ in rows[1:]])
