"""The label column: classes by name, or numbers to regress."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from .categories import count_levels, level_numbers, merge_lookalikes
from .columns import CODE_NAME, is_called
from .numbers import MISSING, NO_VALUE, holds_numbers, read_numbers, sentinels
from .table import Table, note, quoted

FEW_VALUES = 20  # up to this many different whole numbers are classes, unless they look measured
_EITHER = "--set task=regression or --set task=classification"


@dataclass
class Target:
    """Its fields are part of the saved format."""

    name: str
    classes: list[str] | None = None  # as they were typed; None under regression
    shift: float = 0.0
    scale: float = 1.0
    temperature: float = (
        1.0  # divides the logits, so that a confidence is as often right as it says
    )
    unlabelled: Sequence[str] = ()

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


def _unlabelled(table: Table, name: str, cells: list[str]) -> set[str]:
    """The cells that plainly mean "no label". Among words, "None" may be a class."""
    others = [cell for cell in cells if cell.casefold() not in MISSING]
    if not holds_numbers(others[:500]):
        if "NA" in cells and all(re.fullmatch("[A-Z]{2}", cell) for cell in others):
            problem = "{} may be a class or no label: pass --categorical COLUMN or --unlabelled NA"
            table.refuse(name, np.equal(table.texts(name), "NA"), problem)
        return set(cells) & NO_VALUE
    plain = {cell: float(cell) for cell in others if re.fullmatch(r"-?\d+(\.\d*)?", cell)}
    marks = sentinels(np.array(list(plain.values())))
    if [cell for cell in others if not cell.isdecimal()] == ["-1"] and len(others) > 2:
        if table.source.lower().endswith(".npz"):
            marks.append(-1)
        else:
            note("'-1' is a label; if it means none, pass --unlabelled=-1")
    return set(cells).difference(others) | {cell for cell in plain if plain[cell] in marks}


def _is_regression(table: Table, name: str, counts: Counter[str]) -> bool:
    if len(counts) <= 2 or not holds_numbers(list(counts)[:500]):
        return False
    if is_called(name, f"{CODE_NAME}|class") or any(re.match(r"0\d", cell) for cell in counts):
        return False
    values, _, unit = read_numbers(table, name)
    values, scattered = np.unique(values[~np.isnan(values)]), len(counts) > counts.total() / 2
    if unit or (values % 1).any():
        return scattered or len(values) >= 5
    numbered = values[0] in (0, 1) and np.ptp(values) < 1.1 * len(values)
    if len(values) <= FEW_VALUES:
        rounded = len(values) >= 5 and not (values % 50).any()
        return rounded or (scattered and np.ptp(values) > 3 * len(values))
    if numbered and (scattered or 10 * min(counts.values()) < max(counts.values())):
        problem = f"its {len(values):,} whole numbers may be amounts or classes: pass {_EITHER}"
        raise ValueError(f"{table.source}, column {quoted(name)}: {problem}")
    return not numbered


def read_labels(
    table: Table, name: str, task: str, unlabelled: str | None, categorical: bool = False
) -> tuple[Target, np.ndarray]:
    """The target, and each row's class number (-1 if none) or scaled value (NaN if none)."""
    cells, places = table.distinct(name)
    marks = {"", unlabelled or ""}
    if not categorical or holds_numbers(cells[:500]):
        marks |= _unlabelled(table, name, [cell for cell in cells if cell not in marks])
    cells = ["" if cell in marks else cell for cell in cells]
    table = replace(table, columns=table.columns | {name: pa.array(cells).take(places)})
    counts, task = count_levels(cells, places, [""]), "classification" if categorical else task
    regress = _is_regression(table, name, counts) if task == "auto" else task == "regression"
    if len(counts) > 1 and regress:
        values = read_numbers(table, name)[0]
        shift, scale = float(np.nanmean(values)), float(np.nanstd(values)) or 1.0
        y = ((values - shift) / scale).astype(np.float32)
        return Target(name, None, shift, scale, unlabelled=sorted(marks)), y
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
