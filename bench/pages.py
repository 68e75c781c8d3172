"""Writes measured tables and plots into the pages of the manual."""

import re
from collections.abc import Callable
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs" / "benchmarks"
PART = re.compile(r"<!-- begin (.+?) -->.*?<!-- end -->", re.DOTALL)


def filled(page: Path, part: Callable[[str], str]) -> str:
    """The page, with `part(NAME)` between each `<!-- begin NAME -->` and its `<!-- end -->`."""
    text = page.read_text("utf-8")
    return PART.sub(lambda old: f"<!-- begin {old[1]} -->\n{part(old[1])}\n<!-- end -->", text)


def fill(page: Path, part: Callable[[str], str]) -> None:
    page.write_text(filled(page, part), "utf-8")


def write_svg(figure: Figure, path: Path) -> None:
    """The same figure gives the same bytes."""
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "gsl-kernels"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})
