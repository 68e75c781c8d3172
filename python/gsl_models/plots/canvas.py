"""Figures without pyplot, so that no window opens and no global state changes."""

import os
import warnings
from pathlib import Path
from typing import Any

from ..data.files import atomic_write


class NoMatplotlibError(ImportError):
    """Raised by every picture if matplotlib, which is optional, is not installed."""


def panels(count: int, width: float, height: float) -> tuple[Any, Any]:
    """A figure, and its `count` axes in a row."""
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise NoMatplotlibError("plots need matplotlib: pip install matplotlib") from error
    figure = Figure((width, height), dpi=130, layout="constrained")
    return figure, figure.subplots(1, count, squeeze=False)[0]


def literal(text: str, most: int = 24) -> str:
    """A user's text, short and on one line, with no dollar sign starting a formula."""
    text = "".join(character if character.isprintable() else " " for character in text)
    return (text if len(text) <= most else text[: most - 1] + "…").replace("$", r"\$")


def save(figure: Any, path: str | os.PathLike[str]) -> None:
    """Writes `figure` in the format that the suffix names, replacing `path` once complete.

    Args:
        figure: A matplotlib `Figure`.
        path: A name that ends in .png, .pdf or .svg.

    Examples:
        >>> import os, tempfile, gsl_models as gm
        >>> from matplotlib.figure import Figure
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     gm.plots.save(Figure(), f"{folder}/empty.svg")
        ...     os.listdir(folder)
        ['empty.svg']
    """
    with warnings.catch_warnings(), atomic_write(path) as file:
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure.savefig(file, format=Path(path).suffix[1:].lower() or "png")
