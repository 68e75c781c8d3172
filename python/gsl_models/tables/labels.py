"""The label column: classes by name, or numbers to regress."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from . import version1
from .categories import count_levels, level_numbers, merge_lookalikes
from .columns import CODE_NAME, is_called
from .numbers import MISSING, NO_VALUE, holds_numbers, is_number, read_numbers, sentinels
from .table import Table, note, quoted

FEW_VALUES = 20  # up to this many different whole numbers are classes, unless they look measured
_UNCLEAR = "{} may be a class or no label: pass --categorical COLUMN or --unlabelled"


@dataclass
class Target:
    """Its fields are part of the saved format."""

    name: str
    classes: list[str] | None = None  # as they were typed; None under regression
    shift: float = 0.0
    scale: float = 1.0
    temperature: float = 1.0  # divides the logits, to calibrate the probabilities
    unlabelled: Sequence[str] = ()

    def __str__(self) -> str:
        task = f"classification as {quoted(*self.classes)}" if self.classes else "regression"
        marks = [mark for mark in self.unlabelled if mark]
        return f"the label, for {task}" + f"; {quoted(*marks)} means no label" * bool(marks)

    def given(self, cells: Sequence[str]) -> list[str]:
        return ["" if cell in self.unlabelled else cell for cell in cells]

    def spelled(self, y: Sequence[Any]) -> list[str]:
        """The given labels of a model of format version 1, which kept only `y`."""
        if self.classes:
            return [self.classes[number] if number >= 0 else "" for number in y]
        return [f"{value * self.scale + self.shift:.6g}" if value == value else "" for value in y]

    def decode(self, outputs: Any) -> Any:
        if self.classes:
            return (outputs.log() / self.temperature).softmax(1)
        return outputs.double() * self.scale + self.shift


def _unlabelled(table: Table, name: str, cells: list[str], categorical: bool) -> set[str]:
    """The cells that plainly mean "no label". Among words, "None" may be a class."""
    others = [cell for cell in cells if cell.casefold() not in MISSING]
    if not others or not holds_numbers(others[:500]):
        if not categorical and "NA" in cells and all(re.fullmatch("[A-Z]{2}", c) for c in others):
            table.refuse(name, np.equal(table.texts(name), "NA"), _UNCLEAR + " NA")
        return set() if categorical else set(cells) & NO_VALUE
    plain = {cell: float(cell) for cell in others if re.fullmatch(r"-?\d+(\.\d*)?", cell)}
    marks = [] if categorical else sentinels(np.array(list(plain.values())))
    if len(others) > 2 and [cell for cell in others if not cell.isdecimal()] == ["-1"]:
        if table.source.lower().endswith(".npz"):
            marks.append(-1)
        elif not categorical and (negative := np.equal(table.texts(name), "-1")).mean() > 0.5:
            table.refuse(name, negative, _UNCLEAR + "=-1")
    return set(cells).difference(others) | {cell for cell in plain if plain[cell] in marks}


def _is_regression(table: Table, name: str, counts: Counter[str]) -> bool:
    few, scattered = len(counts) <= FEW_VALUES, len(counts) > counts.total() / 2
    numeric = all(map(is_number, counts)) if few else holds_numbers(list(counts)[:500])
    coded = is_called(name, f"{CODE_NAME}|class") or any(re.match(r"0\d", cell) for cell in counts)
    if len(counts) <= 2 or coded or not numeric:
        return False
    values, _, unit = read_numbers(table, name)
    values = np.unique(values[~np.isnan(values)])
    if unit or (values % 1).any() or not (values % 50).any():  # measured, or rounded like prices
        return scattered or len(values) >= 5
    if few:
        return scattered and np.ptp(values) > 3 * len(values)
    numbered = values[0] in (-1, 0, 1) and np.ptp(values) < 1.1 * len(values)
    if numbered and (scattered or 10 * min(counts.values()) < max(counts.values())):
        problem = "may be amounts or classes: pass --set task=regression or task=classification"
        raise ValueError(f"{table.source}: the whole numbers in column {quoted(name)} {problem}")
    return not numbered


def read_labels(
    table: Table, name: str, task: str, unlabelled: str | None, categorical: bool = False
) -> tuple[Target, np.ndarray]:
    """The target, and each row's class number (-1 if none) or scaled value (NaN if none)."""
    cells, places = table.distinct(name)
    marks, old = {"", unlabelled or ""}, table.version == 1
    if not (old and unlabelled):
        find = version1.unlabelled if old else _unlabelled
        marks |= find(table, name, [cell for cell in cells if cell not in marks], categorical)
    cells = ["" if cell in marks else cell for cell in cells]
    table = replace(table, columns=table.columns | {name: pa.array(cells).take(places)})
    counts, task = count_levels(cells, places, [""]), "classification" if categorical else task
    is_regression = version1.is_regression if old else _is_regression
    regress = is_regression(table, name, counts) if task == "auto" else task == "regression"
    if len(counts) > 1 and regress:
        values = read_numbers(table, name)[0]
        shift, scale = float(np.nanmean(values)), float(np.nanstd(values)) or 1.0
        y = ((values - shift) / scale).astype(np.float32)
        return Target(name, None, shift, scale, 1.0, sorted(marks)), y
    counts = counts if categorical else merge_lookalikes(name, counts)
    where, levels = f"{table.source}: column {quoted(name)}", sorted(counts)
    if len(levels) < 2:
        found = f"only the class {quoted(*levels)}" if levels else "no labels"
        raise ValueError(f"{where} holds {found}; at least two different labels are needed")
    single = [level for level in levels if counts[level] == 1]
    if task == "auto" and len(single) > max(FEW_VALUES, counts.total() / 2):
        problem = f"has {len(single):,} labels that occur once, like ids or free text"
        raise ValueError(f"{where} {problem}. If they are classes, pass --set task=classification")
    if single:
        note(f"{where} has one example of class {quoted(*single)}: trained on, not validated")
    return Target(name, levels, unlabelled=sorted(marks)), level_numbers(cells, levels)[places]
