"""Runs the tables and figures of the DGSLN and IDGL papers: see docs/benchmarks/reproduction.md.

Finished runs are kept as data, and an interrupted one resumes. To use several cores, start the
command several times with --threads 1: each process takes runs that no other has.
"""

import argparse
import re
from pathlib import Path

import torch

from gsl_models.cli.options import positive
from gsl_models.memory import keep_freed_memory
from gsl_models.plots import save
from pages import DOCS, fill, write_svg
from papers import dgsln, idgl, robustness, search
from papers.cell import Cell, Fetch, Record, Run
from papers.pictures import PICTURES
from papers.running import Runner
from papers.store import Store

TABLES = dgsln.TABLES | idgl.TABLES | {"robustness": robustness.TABLE}
NAMES = [*TABLES, "search", *PICTURES]
RESULTS, PAGE = Path(__file__).parent / "results", DOCS / "reproduction.md"


def markdown(name: str, fetch: Fetch, only_run: bool = False) -> str:
    return search.report(fetch) if name == "search" else TABLES[name].markdown(fetch, only_run)


def cells_in_use(store: Store) -> list[Cell]:
    cells: list[Cell] = []

    def fetch(cell: Cell) -> dict[Run, Record]:
        cells.append(cell)
        return store.runs(cell)

    for name in (*TABLES, "search"):
        markdown(name, fetch)
    return cells


def _parser() -> argparse.ArgumentParser:
    titles = "\n".join(f"  {name:<16} {table.title}" for name, table in TABLES.items())
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog=f"tables:\n{titles}\n  {'search':<16} The searches behind the presets\n"
        f"pictures: {', '.join(PICTURES)}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("names", nargs="*", metavar="NAME", help="a table or a picture")
    add("--root", type=Path, default=Path("data"), help="the folder of data sets")
    add("--only", type=re.compile, default="", help='train cells that match, as "^gcn Cora"')
    add("--show", action="store_true", help="print what is known, and train nothing")
    add("--page", action="store_true", help="rewrite the docs; drop results that no table uses")
    add("--results", type=Path, default=RESULTS, help="another folder repeats finished runs")
    add("--out", type=Path, default=Path("build/reproduce"), help="for pictures and checkpoints")
    add("--threads", type=positive)
    add("--device")
    return parser


def main(argv: list[str] | None = None) -> None:
    parser = _parser()
    args = parser.parse_args(argv)
    if set(args.names) - set(NAMES) or not (args.names or args.page):
        parser.error(f"give --page, or names from: {', '.join(NAMES)}")
    if args.threads:
        torch.set_num_threads(args.threads)
    store = Store(args.results, args.out)
    runner = Runner(store, args.root, args.device)

    def fetch(cell: Cell) -> dict[Run, Record]:
        if not args.show and args.only.search(str(cell)):
            runner.complete(cell)
        return store.runs(cell)

    for name in args.names:
        if name not in PICTURES:
            print(f"{name}\n\n{markdown(name, fetch)}\n", flush=True)
        elif not args.show:
            figure = PICTURES[name](lambda *names: runner.train(Cell(*names), (0, None)))
            save(figure, args.out / f"{name}.png")
            print(args.out / f"{name}.png")
    if "robustness" in args.names:
        write_svg(robustness.plot(store.runs), args.out / "robustness.svg")
        print(args.out / "robustness.svg")
    if args.page:
        fill(PAGE, lambda name: markdown(name, store.runs, only_run=True))
        write_svg(robustness.plot(store.runs), PAGE.with_name("robustness.svg"))
        store.keep(cells_in_use(store))


if __name__ == "__main__":
    keep_freed_memory()
    main()
