"""Edge lists that refer to a table's ids."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from .arrays import from_arrays
from .delimited import SEPARATORS, best_row, read_lines, split_rows
from .numbers import Numbers, is_number
from .spreadsheet import as_literal
from .table import Column, Table, as_text, note, quoted, same_text, similar_text

Edges = tuple[np.ndarray, np.ndarray]
"""`[2, edges]` positions of rows, and `[edges]` weights."""
_ROLES = {
    **dict.fromkeys(("source", "src", "from"), "source"),
    **dict.fromkeys(("target", "dst", "to"), "target"),
    **dict.fromkeys(("weight", "weights", "edge_weight", "w"), "weight"),
}


def _read_file(path: str | os.PathLike[str], ids: Mapping[str, int], encoding: str | None) -> Table:
    """The header is optional: it is the row just above the first that names a known id."""
    source, lines = str(path), read_lines(path, encoding)

    def known(cells: list[str]) -> int:
        return sum(same_text(cell) in ids for cell in cells)

    def merit(cells: list[str]) -> tuple[int, ...]:
        return min(len(cells), 2), min(known(cells), 2)

    separator, _ = best_row(lines, SEPARATORS + " ", merit)
    rows = list(split_rows(source, lines, separator))
    rows = [row for row in rows if known(row[1][:1]) or not row[1][0].startswith(("#", "%"))]
    start = next((i for i, (_, cells) in enumerate(rows) if known(cells)), min(1, len(rows)))
    # Rows of unknown ids above that one are edges too, and must be refused as such.
    titled = [i for i in range(start) if _ROLES.keys() & set(map(similar_text, rows[i][1]))]
    wide = [i for i in range(start) if sum(map(bool, rows[i][1])) > 1]
    top = next(iter(titled or wide), start)
    names: list[str] = []
    if top < start and not any(map(is_number, rows[top][1])):
        names, top = rows[top][1], top + 1
        if not titled:
            note(f"{source}: taking row {rows[top - 1][0]} for the header, as it names no known id")
    rows = rows[top:]
    if not rows:
        raise ValueError(f"{source} holds no edges")
    width = max(2, *(len(cells) for _, cells in rows))
    names = names or ["source", "target", "weight"]
    columns: dict[str, Column] = {}
    for j in range(width):
        column = [cells[j] if j < len(cells) else "" for _, cells in rows]
        name = names[j] if j < len(names) else None
        if name is None and any(column):
            line = next(line for (line, _), cell in zip(rows, column, strict=True) if cell)
            raise ValueError(f"{source}, row {line}: more than {len(names)} cells")
        if name is not None and (name or j) and (j < 2 or any(column)):
            columns[f"{name} {j + 1}" if name in columns else name] = column
    return Table(source, columns, [line for line, _ in rows])


def _weights(table: Table, name: str | None) -> np.ndarray:
    if name is None:
        return np.ones(len(table))
    weights = Numbers(table).read(name)
    for position in np.flatnonzero(~((weights >= 0) & (weights < 1e30)))[:1]:
        cell = quoted(as_text(table.columns[name])[position])
        raise table.error(position, name, f"a weight must be from 0 to 1e30, got {cell}")
    return weights


def read_edges(
    source: Any, ids: Sequence[str], decimal: str | None = None, encoding: str | None = None
) -> Edges:
    """From a path, a DataFrame or a dict. Of two equal `ids`, the later one is meant."""
    position = {same_text(form(i)): n for form in (as_literal, str) for n, i in enumerate(ids)}
    if isinstance(source, Table):
        table = source
    elif isinstance(source, (str, os.PathLike)):
        table = _read_file(source, position, encoding)
    elif hasattr(source, "items"):
        table = from_arrays("the edges", source, ())
    else:
        kind = type(source).__name__
        raise TypeError(f"edges must be a path, a DataFrame or a dict of arrays, got {kind}")
    table.decimal = decimal
    role = {_ROLES.get(similar_text(name)): name for name in reversed(table.columns)}
    ends = [name for name in table.columns if name != role.get("weight")][:2]
    if "source" in role and "target" in role:
        ends = [role["source"], role["target"]]
    if len(ends) < 2:
        raise ValueError(f"{table.source} needs two columns of ids, as in source,target")
    for name in table.columns.keys() - {*ends, role.get("weight")}:
        note(f"{table.source}: not using column {quoted(name)}; weights go in a column 'weight'")
    index = np.empty((2, len(table)), np.int64)
    for side, name in enumerate(ends):
        index[side] = [position.get(same_text(cell), -1) for cell in as_text(table.columns[name])]
    for row, side in np.argwhere(index.T < 0)[:1]:
        cell = as_text(table.columns[ends[side]])[row]
        problem = f"unknown id {quoted(cell)}; the table's ids look like {quoted(ids[0])}"
        raise table.error(row, ends[side], problem if cell else "the id is blank")
    return index, _weights(table, role.get("weight"))


def own_edges(table: Table) -> Edges | None:
    """The edges that came with a table of arrays."""
    if table.edges is None:
        return None
    index, weight = table.edges
    if index.ndim != 2 or 2 not in index.shape or index.dtype.kind not in "iu":
        raise ValueError(f"{table.source}: edge_index must hold integers, in shape [2, edges]")
    index = index if len(index) == 2 else index.T
    named = {"source": index[0], "target": index[1]} | (
        {} if weight is None else {"weight": weight}
    )
    if not index.size:
        return None
    return read_edges(from_arrays(f"edge_index of {table.source}", named, ()), table.ids(None))


def both_ways(edges: Edges, size: int) -> Edges:
    """Each pair once in each direction, with the largest weight given for it."""
    index, weights = np.hstack((edges[0], edges[0][::-1])), np.tile(edges[1], 2)
    pairs, slot = np.unique(index[0] * size + index[1], return_inverse=True)
    largest = np.zeros(len(pairs), np.float32)
    np.maximum.at(largest, slot, weights.astype(np.float32))
    return np.stack(np.divmod(pairs, size)), largest
