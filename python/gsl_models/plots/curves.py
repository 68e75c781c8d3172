"""Figures over epochs, and over IDGL's iterations."""

from math import isfinite
from typing import Any

from ..training import Result
from ..training.convergence import convergence as measure
from .canvas import panels


def _columns(records: list[dict[str, float]], *names: str) -> list[list[float]]:
    return [[record[name] for record in records] for name in names]


def _finish(axes: Any, title: str, xlabel: str) -> None:
    axes.set(title=title, xlabel=xlabel)
    axes.xaxis.get_major_locator().set_params(integer=True)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    axes.legend(frameon=False, loc="upper center", bbox_to_anchor=(0.5, -0.14), ncols=2)


def _finish_score(axes: Any, result: Result, xlabel: str) -> None:
    low, high = axes.get_ylim()
    axes.set_ylim(low, min(high, 1 + 0.03 * (1 - low)))  # no score exceeds 1
    _finish(axes, "R²" if result.model.shape.regression else "Accuracy", xlabel)


def training(result: Result) -> Any:
    """The losses and the validation score of each epoch.

    Args:
        result: Any model, from `fit`, `fit_table` or `load`.

    Returns:
        A matplotlib `Figure` of two panels.

    Examples:
        >>> import gsl_models as gm
        >>> table = {"size": [1, 2, 8, 9], "kind": ["a", "", "b", ""]}
        >>> result = gm.fit_table(table, "kind", epochs=2)
        >>> [axes.get_title() for axes in gm.plots.training(result).axes]
        ['Loss', 'Accuracy']
    """
    figure, (losses, scores) = panels(2, 11, 4.2)
    epochs, train, val, score = _columns(
        result.history, "epoch", "train_loss", "val_loss", "val_score"
    )
    held_out = "validation" if isfinite(result.val_score) else "training rows, without dropout"
    marker = "o" if len(epochs) < 10 else ""
    losses.plot(epochs, train, marker=marker, label="training, with regularisers")
    losses.plot(epochs, val, marker=marker, label=held_out)
    scores.plot(epochs, score, "C1", marker=marker, label=held_out)
    baseline = getattr(result, "baseline_score", None)
    if baseline is not None and isfinite(baseline):
        scores.axhline(baseline, color="0.4", linestyle="--", label="linear baseline")
    _finish(losses, "Loss", "epoch")
    _finish_score(scores, result, "epoch")
    return figure


def convergence(result: Result, iterations: int = 10) -> Any:
    """How much IDGL's graph changes in each iteration, and the scores if any are held out.

    Args:
        result: An IDGL model.
        iterations: How many to run, whatever its stopping rule says.

    Returns:
        A matplotlib `Figure` of one or two panels.

    Examples:
        >>> import gsl_models as gm
        >>> table = {"size": [1, 2, 8, 9], "kind": ["a", "", "b", ""]}
        >>> result = gm.fit_table(table, "kind", epochs=2, model="idgl")
        >>> gm.plots.convergence(result, 3).axes[0].get_title()
        'Change of the learned graph'
    """
    records = measure(result, iterations)
    parts = [part for part in ("val", "test") if isfinite(records[0][f"{part}_score"])]
    figure, axes = panels(1 + bool(parts), 11 if parts else 6.5, 4.2)
    steps, change = _columns(records, "iteration", "change")
    tolerance = getattr(result.settings, "tolerance", 0.0)
    axes[0].plot(steps, [value or float("nan") for value in change], "o-", label="relative change")
    axes[0].axhline(tolerance or 1e-12, color="0.4", linestyle="--", label="stopping threshold")
    axes[0].set_yscale("log")
    _finish(axes[0], "Change of the learned graph", "iteration")
    for part in parts:
        label = {"val": "validation", "test": "test"}[part]
        axes[1].plot(steps, *_columns(records, f"{part}_score"), "o-", label=label)
    if parts:
        _finish_score(axes[1], result, "iteration")
    return figure
