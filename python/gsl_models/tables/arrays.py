"""Tables from arrays: a .npz file, a dict or a pandas DataFrame."""

import os
import zipfile
import zlib
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from .capacity import require_memory
from .table import Column, Table, listed, note, quoted, similar_text


def _column(values: np.ndarray) -> Column:
    if values.dtype.kind in "iuf":
        return values
    texts = (value.decode() if isinstance(value, bytes) else str(value) for value in values)
    return [
        ""
        if not isinstance(value, str) and text in ("None", "nan", "<NA>", "NaT")
        else text.strip()
        for value, text in zip(values, texts, strict=True)
    ]


def from_arrays(source: str, named: Any, expected: Collection[str]) -> Table:
    """A vector is a column, and a matrix `x` the columns `x[0]`, `x[1]`, ... Beside a matrix,
    only `expected` vectors and `id` count: the others tend to be masks or the true labels."""
    arrays = {str(name).strip(): np.asarray(values) for name, values in named.items()}
    if len(arrays) != len(list(named.keys())):
        raise ValueError(f"{source}: two columns have the same name")
    index, weight = arrays.pop("edge_index", None), arrays.pop("edge_weight", None)
    wanted = {"id", *map(similar_text, expected)}
    if any(values.ndim == 2 for values in arrays.values()):
        extra = [n for n, a in arrays.items() if a.ndim != 2 and similar_text(n) not in wanted]
        if extra:
            note(f"{source}: not using {listed([quoted(name) for name in extra])}")
        arrays = {name: values for name, values in arrays.items() if name not in extra}
    columns: dict[str, Column] = {}
    size = next((len(values) for values in arrays.values() if values.ndim), 0)
    if not size:
        raise ValueError(f"{source} has no rows")
    for name, values in arrays.items():
        if values.ndim not in (1, 2) or len(values) != size:
            raise ValueError(
                f"{source}: {quoted(name)} must be a vector or a matrix of {size:,} rows, like "
                f"{quoted(next(iter(arrays)))}, but its shape is {list(values.shape)}"
            )
        if values.size == size:
            columns[name] = _column(values.ravel())
        else:
            columns |= {f"{name}[{j}]": _column(column) for j, column in enumerate(values.T)}
    return Table(source, columns, range(size), edges=None if index is None else (index, weight))


def read_npz(path: str | os.PathLike[str]) -> Mapping[str, np.ndarray]:
    with open(path, "rb") as file:
        try:
            size = sum(member.file_size for member in zipfile.ZipFile(file).infolist())
            require_memory(2 * size, f"reading {path}")
            file.seek(0)
            return dict(np.load(file, allow_pickle=False))
        except (zipfile.BadZipFile, zlib.error, EOFError) as error:
            raise ValueError(f"{path} is not a .npz file, or is damaged") from error
        except ValueError as error:
            raise ValueError(
                f"{path} must hold arrays of numbers or of str, not of Python objects ({error})"
            ) from error
