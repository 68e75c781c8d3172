"""Edge lists that refer to a table's ids."""

import os
from collections.abc import Mapping, Sequence
from itertools import takewhile, zip_longest
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch_geometric.utils import to_undirected

from .delimited import SEPARATORS, best_row, split_rows
from .numbers import is_number, read_numbers
from .reading import from_arrays, read_file
from .table import Table, as_literal, note, quoted, same_text, similar_text

Edges = tuple[np.ndarray, np.ndarray]  # [2, edges] positions of rows, and [edges] weights
_SPELLINGS = {"source": "src from", "target": "dst to", "weight": "weights edge_weight w"}
_ROLE = {name: role for role, others in _SPELLINGS.items() for name in (role, *others.split())}


def _from_text(source: str, data: bytes, ids: Mapping[str, int]) -> Table:
    """The header is optional, and stands above the first row that names a known id."""

    def known(cells: list[str]) -> int:
        return sum(same_text(cell) in ids for cell in cells)

    separator, _ = best_row(data, SEPARATORS + " ", lambda c: (min(len(c), 2), min(known(c), 2)))
    rows = list(split_rows(source, data, separator))
    rows = [row for row in rows if known(row[1][:1]) or not row[1][0].startswith(("#", "%"))]
    above, names = list(takewhile(lambda row: not known(row[1]), rows)), list(_SPELLINGS)
    titled = [row for row in above if _ROLE.keys() & map(similar_text, row[1])]
    top = titled or [row for row in above if sum(map(bool, row[1])) > 1]
    rows = rows[rows.index(top[0]) if top else len(above) :]
    if top and not any(map(is_number, top[0][1])):  # else unknown ids, to be refused as such
        number, names = rows.pop(0)
        note(f"{source}: taking row {number}, {quoted(*names)}, for the header")
    if not rows:
        raise ValueError(f"{source} holds no edges")
    for number, cells in rows:
        if any(cells[len(names) :]):
            raise ValueError(f"{source}, row {number}: more than {len(names)} cells")
    columns: dict[str, Any] = {}
    for name, column in zip(names, zip_longest(*(r[1] for r in rows), fillvalue=""), strict=False):
        if name and any(column):
            columns[name + " 2" * (name in columns)] = pa.array(column)
    return Table(source, columns, [number for number, _ in rows], separator)


def read_edges(source: Any, ids: Sequence[str], decimal: Any = None, encoding: Any = None) -> Edges:
    """From a path, a DataFrame or a dict. Of two equal `ids`, the later one is meant."""
    position = {same_text(form(i)): n for form in (as_literal, str) for n, i in enumerate(ids)}
    name = "the edges"
    if isinstance(source, (str, os.PathLike)):
        name, source = str(source), read_file(source, _ROLE, encoding)
    table = (_from_text if isinstance(source, bytes) else from_arrays)(name, source, position)
    table.decimal = decimal
    role = {_ROLE.get(similar_text(name)): name for name in reversed(table.columns)}
    ends = [name for name in table.columns if name != role.get("weight")][:2]
    ends = [role["source"], role["target"]] if {"source", "target"} <= role.keys() else ends
    if len(ends) < 2:
        raise ValueError(f"{table.source} needs two columns of ids, as in source,target")
    if unused := sorted(table.columns.keys() - {*ends, role.get("weight")}):
        note(f"{table.source}: not using {quoted(*unused)}; weights go in a column 'weight'")
    index = np.array([[position.get(same_text(c), -1) for c in table.texts(end)] for end in ends])
    for end, found in zip(ends, index, strict=True):
        table.refuse(end, found < 0, f"unknown id {{}}; the table's look like {quoted(ids[-1])}")
    if "weight" not in role:
        return index, np.ones(len(table))
    weights = read_numbers(table, name := role["weight"])[0]
    table.refuse(name, ~((weights >= 0) & (weights < 1e30)), "a weight must be from 0 to 1e30")
    return index, weights


def given_edges(table: Table, edges: Any, ids: list[str] | None, offset: int = 0) -> Edges | None:
    """`edges` between `ids`, or else those that came with arrays, numbered from `offset`."""
    if edges is not None:
        if table.edges:
            raise ValueError(f"{table.source} has its own edge_index, so it takes no other edges")
        if ids is None and (table.separator or offset):  # a file's rows could count from 0, 1 or 2
            raise ValueError(f"edges refer to ids, and {table.source} has no id column (see --id)")
        return read_edges(edges, ids or table.ids(None), table.decimal, table.encoding)
    index = table.edges.get("edge_index", np.empty((2, 0), int))
    if index.ndim != 2 or 2 not in index.shape or index.dtype.kind not in "iu":
        raise ValueError(f"{table.source}: edge_index must hold integers, in shape [2, edges]")
    named = dict(zip(("source", "target"), index if len(index) == 2 else index.T, strict=True))
    named["weight"] = table.edges.get("edge_weight", np.ones(index.size // 2))
    return read_edges(named, [""] * offset + table.ids(None)) if index.size else None


def both_ways(edges: Edges, size: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Each pair once in each direction, with the largest weight given for it."""
    return to_undirected(torch.tensor(edges[0]), torch.tensor(edges[1]).float(), size, "max")
