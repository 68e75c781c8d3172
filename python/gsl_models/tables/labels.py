"""The label column: classes by name, or numbers to regress."""

from dataclasses import dataclass, replace

import numpy as np

from .categories import count_levels, level_numbers, merge_lookalikes
from .numbers import MISSING, Numbers, is_number
from .table import Table, as_text, listed, note, quoted

FEW_VALUES = 20
"""Up to this many different labels are classes, even if they are numbers."""


@dataclass
class Target:
    """Its fields are part of the saved format."""

    name: str
    classes: list[str] | None = None
    """As they were typed; None under regression."""
    shift: float = 0.0
    scale: float = 1.0
    temperature: float = 1.0
    """Divides the logits, so that a confidence is about as often right as it says."""


def _unlabelled(table: Table, name: str, levels: list[str]) -> list[str]:
    """The values that plainly mean "no label". Among words, "None" or "NA" may be a class."""
    marks = [level for level in levels if level.casefold() in MISSING]
    others = [level for level in levels if level not in marks]
    if not others or not all(map(is_number, others)):
        for mark in marks:
            note(
                f"{quoted(mark)} is a class; if it means no label, pass --unlabelled {quoted(mark)}"
            )
        return []
    negative = [level for level in others if not level.isdecimal()]
    if negative == ["-1"] and len(others) > 2:
        if table.source.lower().endswith(".npz"):
            marks.append("-1")
        else:
            note("'-1' is a class; if it means no label, pass --unlabelled=-1")
    if marks:
        note(f"{listed([quoted(mark) for mark in marks])} in column {quoted(name)} means no label")
    return marks


def _is_regression(table: Table, name: str, levels: list[str], labelled: int) -> bool:
    if len(levels) <= 2 or 2 * sum(map(is_number, levels)) < len(levels):
        return False
    scattered = len(levels) > labelled / 2
    if len(levels) <= FEW_VALUES and not scattered:
        return False
    if bool((np.nan_to_num(Numbers(table).read(name)) % 1).any()):
        return True
    if scattered and len(levels) > FEW_VALUES:
        raise ValueError(
            f"{table.source}: column {quoted(name)} has {len(levels):,} different whole numbers "
            f"in {labelled:,} labels. Pass --set task=regression or --set task=classification"
        )
    return False


def read_labels(
    table: Table, name: str, task: str, unlabelled: str | None, categorical: bool = False
) -> tuple[Target, np.ndarray]:
    """The target, and each row's class number (-1 if none) or scaled value (NaN if none)."""
    cells = as_text(table.columns[name])
    marks = [unlabelled] if unlabelled is not None else None
    blank = set(marks or _unlabelled(table, name, list(count_levels(cells))))
    cells = ["" if cell in blank else cell for cell in cells]
    table, counts = replace(table, columns=table.columns | {name: cells}), count_levels(cells)
    if categorical:
        task = "classification"
    elif task != "regression":
        counts = merge_lookalikes(table, name, counts)
    where, levels = f"{table.source}: column {quoted(name)}", sorted(counts)
    if len(levels) < 2:
        found = f"only the class {quoted(levels[0])}" if levels else "no labels"
        raise ValueError(f"{where} holds {found}; at least two different labels are needed")
    if task == "regression" or (
        task == "auto" and _is_regression(table, name, levels, counts.total())
    ):
        values = Numbers(table).read(name)
        target = Target(name, None, float(np.nanmean(values)), float(np.nanstd(values)) or 1.0)
        return target, ((values - target.shift) / target.scale).astype(np.float32)
    single = [level for level in levels if counts[level] == 1]
    if task == "auto" and len(single) > max(FEW_VALUES, counts.total() / 2):
        raise ValueError(
            f"{where} has {len(single):,} labels that occur once, so it looks like ids or free "
            "text. If these are classes, pass --set task=classification"
        )
    if single:
        rows = dict(zip(cells, table.rows, strict=True))
        named = listed([f"{quoted(level)} (row {rows[level]})" for level in single])
        note(f"column {quoted(name)} has one example of class {named}: trained on, not validated")
    return Target(name, levels), level_numbers(cells, levels)
