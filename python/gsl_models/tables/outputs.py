"""The folder that `gslk fit` writes."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from xml.sax.saxutils import quoteattr

from .. import plots
from ..training.result import MODEL_FILE
from .result import Predictions, TableResult
from .spreadsheet import as_literal, write_csv
from .table import listed, note

PICTURES = {"graph.png": plots.graphs, "training.png": plots.training}
OUTPUTS = ("predictions.csv", "graph.csv", "graph.graphml", "graph.npz", *PICTURES, MODEL_FILE)
_NOT_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")


def check_folder(folder: Path, overwrite: bool, inputs: Sequence[Any] = ()) -> None:
    """Refuses a folder in which the outputs would replace something, or cannot be written."""
    existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        raise NotADirectoryError(f"{existing} is not a folder that can be written to")
    taken = [folder / name for name in OUTPUTS if (folder / name).exists()]
    for path in taken:
        if any(given is not None and path.samefile(given) for given in inputs):
            raise FileExistsError(
                f"{path} is an input, and would be replaced: choose another --out"
            )
    if taken and not overwrite:
        raise FileExistsError(
            f"{folder} already holds {listed([path.name for path in taken], 2)}: choose another "
            "--out, or pass --overwrite"
        )


def _edges(matrix: Any, names: Sequence[str]) -> Iterator[tuple[str, str, str]]:
    for row, name in enumerate(names):
        span = slice(*matrix.indptr[row : row + 2])
        for col, weight in zip(matrix.indices[span].tolist(), matrix.data[span], strict=True):
            yield name, names[col], str(weight)


def _xml(text: str) -> str:
    """In quotes, and safe as an attribute or, less them, as content."""
    legal = _NOT_XML.sub(lambda found: ascii(found[0])[1:-1], text)  # XML cannot hold these at all
    return quoteattr(legal, {'"': "&quot;"})


def _graphml(matrix: Any, predictions: Predictions) -> Iterator[str]:
    """Line by line: a tree of a million elements would take more memory than training does."""
    yield '<?xml version="1.0" encoding="UTF-8"?>\n'
    yield '<graphml xmlns="http://graphml.graphdrawing.org/xmlns">\n'
    kind = "string" if predictions.classes else "double"
    for key, owner, form in (("prediction", "node", kind), ("weight", "edge", "double")):
        yield f'<key id="{key}" for="{owner}" attr.name="{key}" attr.type="{form}"/>\n'
    yield '<graph edgedefault="directed">\n'
    names = [_xml(name) for name in predictions.ids]
    for name, label in zip(names, predictions.labels, strict=True):
        yield f'<node id={name}><data key="prediction">{_xml(label)[1:-1]}</data></node>\n'
    for source, target, weight in _edges(matrix, names):
        yield f'<edge source={source} target={target}><data key="weight">{weight}</data></edge>\n'
    yield "</graph>\n</graphml>\n"


def _write(result: TableResult, folder: Path, pictures: bool) -> None:
    from scipy.sparse import save_npz

    result.save(folder / MODEL_FILE)
    predictions, matrix = result.predictions(), plots.learned_matrix(result)
    with open(folder / "predictions.csv", "wb") as file:
        predictions.write(file)
    with open(folder / "graph.csv", "wb") as file:
        names = [as_literal(name) for name in result.ids]
        write_csv(file, ("source", "target", "weight"), _edges(matrix, names))
    with open(folder / "graph.graphml", "w", encoding="utf-8", newline="") as text:
        text.writelines(_graphml(matrix, predictions))
    save_npz(folder / "graph.npz", matrix)
    try:
        for name, draw in PICTURES.items() if pictures else ():
            plots.save(draw(result), folder / name)
    except plots.NoMatplotlibError as error:
        note(f"no picture: {error}, then run gslk plot")


def write_outputs(
    result: TableResult,
    folder: str | os.PathLike[str],
    overwrite: bool = False,
    pictures: bool = True,
) -> list[str]:
    """Writes the files of `gslk fit`, and returns their names. None appears, and no earlier one
    is touched, until all are complete."""
    folder = Path(folder)
    check_folder(folder, overwrite)
    folder.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=folder, prefix=".draft-") as draft:
        _write(result, Path(draft), pictures)
        check_folder(folder, overwrite)  # another run may have finished meanwhile
        written = [name for name in OUTPUTS if Path(draft, name).exists()]
        for name in OUTPUTS:
            if name in written:
                Path(draft, name).replace(folder / name)
            else:
                (folder / name).unlink(missing_ok=True)  # it would show the earlier model
    return written
