"""A table of cells, and its Markdown."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean, pstdev

from .cell import Cell, Fetch, Record

Maker = Callable[[str], Cell | None]
"""From a column's label to a row's cell there, or None if it has none."""
Measure = Callable[[list[Record]], str]


def accuracy(runs: list[Record]) -> str:
    scores = [run["test"] for run in runs]
    return f"{fmean(scores):.1f}" + (f" ± {pstdev(scores):.1f}" if len(scores) > 1 else "")


def cost(runs: list[Record]) -> str:
    size = 4 * runs[0]["parameters"] / 1024
    return f"{size:.0f} KB, {fmean(run['epoch_seconds'] for run in runs):.2f} s"


@dataclass(frozen=True)
class Row:
    label: str
    make: Maker
    published: Sequence[float | str | None] = ()
    """The paper's figure in each column."""


@dataclass(frozen=True)
class Table:
    title: str
    columns: Sequence[str]
    rows: Sequence[Row]
    measure: Measure = accuracy

    def markdown(self, fetch: Fetch, only_run: bool = False) -> str:
        """`only_run` leaves out the cells that have no runs, and the rows and columns of those."""
        grid = {}
        for row in self.rows:
            published = dict(zip(self.columns, row.published, strict=bool(row.published)))
            for column in self.columns:
                cell = row.make(column)
                runs = list(fetch(cell).values()) if cell else []
                if runs or not only_run:
                    grid[row.label, column] = self._text(cell, runs, published.get(column))
        labels = dict.fromkeys(label for label, _ in grid)
        columns = [x for x in self.columns if any((label, x) in grid for label in labels)]
        lines = [[label, *(grid.get((label, x), "") for x in columns)] for label in labels]
        return markdown(["", *columns], lines)

    def _text(self, cell: Cell | None, runs: list[Record], published: float | str | None) -> str:
        text = self.measure(runs) if runs else "not run" if cell else ""
        if cell and 0 < len(runs) < len(cell.runs):
            text += f", {len(runs)} of {len(cell.runs)} runs"
        if published is not None:
            text += f" [{published if isinstance(published, str) else format(published, '.1f')}]"
        return text.strip()


def markdown(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(" ".join(f"| {' | '.join(line)} |".split()) for line in lines)


def words(settings: Mapping[str, object]) -> str:
    """Settings as `--set` takes them."""
    texts = (f"{k}={str(v).lower() if isinstance(v, bool) else v}" for k, v in settings.items())
    return ", ".join(f"`{text}`" for text in texts)
