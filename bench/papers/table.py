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

    def markdown(self, fetch: Fetch) -> str:
        lines = []
        for row in self.rows:
            published = dict(zip(self.columns, row.published, strict=bool(row.published)))
            texts = (self._text(row.make(x), published.get(x), fetch) for x in self.columns)
            lines.append([row.label, *texts])
        return markdown(["", *self.columns], lines)

    def _text(self, cell: Cell | None, published: float | str | None, fetch: Fetch) -> str:
        runs = list(fetch(cell).values()) if cell else []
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
