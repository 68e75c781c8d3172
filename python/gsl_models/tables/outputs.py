"""The folder that `gslk fit` writes."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from xml.sax.saxutils import escape

import numpy as np
import pandas as pd
from scipy.sparse import save_npz

from .. import plots
from ..data.files import check_outputs, draft_folder
from ..training.result import MODEL_FILE
from .result import Predictions, TableResult
from .table import as_literal, note

PICTURES = {"graph.png": plots.graphs, "training.png": plots.training}
OUTPUTS = ("predictions.csv", "graph.csv", "graph.graphml", "graph.npz", *PICTURES, MODEL_FILE)


def _xml(text: str) -> str:
    """Safe as an attribute or as content. Most control characters XML cannot hold at all."""
    text = escape(text, {'"': "&quot;", "\n": "&#10;", "\r": "&#13;", "\t": "&#9;"})
    return re.sub("[\x00-\x1f\ufffe\uffff]", lambda found: ascii(found[0])[1:-1], text)


def _graphml(edges: Any, predictions: Predictions) -> Iterator[str]:
    """Line by line: a tree of a million elements would take more memory than training does."""
    ids, kind = list(map(_xml, predictions.ids)), "string" if predictions.classes else "double"
    yield '<?xml version="1.0" encoding="UTF-8"?>\n'
    yield '<graphml xmlns="http://graphml.graphdrawing.org/xmlns">\n'
    yield f'<key id="prediction" for="node" attr.name="prediction" attr.type="{kind}"/>\n'
    yield '<key id="weight" for="edge" attr.name="weight" attr.type="double"/>\n'
    yield '<graph edgedefault="directed">\n'
    for name, label in zip(ids, predictions.labels, strict=True):
        yield f'<node id="{name}"><data key="prediction">{_xml(label)}</data></node>\n'
    for i, j, w in zip(edges.row, edges.col, edges.data, strict=True):
        yield f'<edge source="{ids[i]}" target="{ids[j]}"><data key="weight">{w!s}</data></edge>\n'
    yield "</graph>\n</graphml>\n"


def _write(result: TableResult, folder: Path, pictures: bool) -> None:
    result.save(folder / MODEL_FILE)
    predictions, matrix = result.predictions(), plots.learned_matrix(result)
    predictions.write(folder / "predictions.csv")
    edges, ids = matrix.tocoo(), np.array(list(map(as_literal, result.ids)), object)
    listed = {"source": ids[edges.row], "target": ids[edges.col], "weight": edges.data}
    pd.DataFrame(listed).to_csv(folder / "graph.csv", index=False, lineterminator="\r\n")
    with open(folder / "graph.graphml", "w", encoding="utf-8", newline="") as text:
        text.writelines(_graphml(edges, predictions))
    save_npz(folder / "graph.npz", matrix)
    try:
        for name, draw in PICTURES.items() if pictures else ():
            plots.save(draw(result), folder / name)
    except plots.NoMatplotlibError as error:
        note(f"no picture: {error}, then run gslk plot")


def write_outputs(
    result: TableResult, folder: str | os.PathLike, overwrite: bool = False, pictures: bool = True
) -> list[str]:
    """Writes the files of `gslk fit` in `folder`, `pictures` too, and returns their names.
    An earlier result is replaced only with `overwrite`, once all new files are complete.

    Examples:
        >>> import tempfile, gsl_models as gm
        >>> result = gm.fit_table({"size": [1, 2, 8, 9], "kind": ["a", "", "b", ""]}, "kind")
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     gm.tables.write_outputs(result, folder, pictures=False)
        ['predictions.csv', 'graph.csv', 'graph.graphml', 'graph.npz', 'model.pt']
    """
    paths = [Path(folder, name) for name in OUTPUTS]
    check_outputs(paths, overwrite, result.inputs)
    with draft_folder(Path(folder)) as draft:
        _write(result, draft, pictures)
        check_outputs(paths, overwrite)  # another run may have finished meanwhile
        for path in paths:
            if (draft / path.name).exists():
                (draft / path.name).replace(path)
            else:
                path.unlink(missing_ok=True)  # it would show the earlier model
    return [path.name for path in paths if path.exists()]
