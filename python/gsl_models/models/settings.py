"""The settings that every model shares, and the checks on any settings dataclass."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from functools import cache
from math import inf, isfinite
from numbers import Integral, Real
from typing import Any, Literal, TypeVar, get_args, get_origin, get_type_hints

from ..nn.choices import one_of

S = TypeVar("S", bound="Settings")
_KINDS = {int: "an integer", float: "a number", bool: "true or false", str: "text"}
_hints = cache(get_type_hints)


def bounded(default: Any, low: float = 0, high: float = inf) -> Any:
    """A numeric field whose value must lie in `[low, high]`."""
    return field(default=default, metadata={"range": (low, high)})


def added(default: Any, low: float = -inf, high: float = inf) -> Any:
    """A field that older checkpoints lack, so `identity` omits it at its default.

    That default must give the behaviour that the model had without the field.
    """
    return field(default=default, metadata={"range": (low, high), "added": True})


def recall_field() -> Any:
    """The field `recall`. It trades exactness for time, so a run may resume under another value."""
    return field(default=1.0, metadata={"range": (0.01, 1), "resumable": True})


Unused = dict[str, str | None]


def needs(met: object, what: str, *names: str) -> Unused:
    """Entries for `Settings.unused`: the settings `names` have an effect only if `met`."""
    return dict.fromkeys(names, None if met else what)


@dataclass(frozen=True)
class Shape:
    """What a model must know of its data to be built. It is saved, so it holds plain values.

    Examples:
        >>> from gsl_models.models import Shape
        >>> Shape(features=1433, outputs=7).level
        'node'
    """

    features: int
    """The columns of `x`."""
    outputs: int
    """Classes, or regression targets."""
    level: Literal["node", "graph"] = "node"
    """Whether each node gets a prediction, or each graph."""
    regression: bool = False
    has_edges: bool = True
    num_nodes: int | None = None
    """The size of the one graph of a node task."""
    extras: dict[str, Any] = field(default_factory=dict)
    """The data's `extras` attribute: plain values and tensors, such as word vectors."""
    float64_targets: bool = False
    """Whether the regression targets came in float64, and so are predicted in it."""


def _plain(name: str, value: Any, hint: Any) -> Any:
    """`value` as the built-in type that `hint` allows, so that it can be saved safely."""
    options = get_args(hint) or (hint,)
    if get_origin(hint) is Literal:
        if value not in options:
            raise ValueError(f"{name} must be one of {', '.join(map(str, options))}, got {value!r}")
        return options[options.index(value)]
    if value is None or isinstance(value, (bool, str)):
        if type(value) in options:
            return value
    elif isinstance(value, Integral) and int in options:
        return int(value)
    elif isinstance(value, Real) and float in options and isfinite(value):
        return float(value)
    wanted = " or ".join(_KINDS.get(option, "None") for option in options)
    raise TypeError(f"{name} must be {wanted}, got {value!r}")


@dataclass(frozen=True)
class Settings:
    """The settings that every model has. `fit` takes them as keywords.

    A model subclasses it with fields of type int, float, bool, str, `Literal`, or a union of the
    plain ones with None. Values are checked when an instance is made.

    Examples:
        >>> import gsl_models as gm
        >>> gm.Settings(dropout=2)
        Traceback (most recent call last):
        ValueError: dropout must be between 0 and 1, got 2.0
    """

    preset: str = ""
    """Names of presets, separated by commas; later ones win."""
    hidden: int = bounded(16, 1)
    """The width of the hidden layers."""
    dropout: float = bounded(0.5, 0, 1)
    """The dropout rate."""
    epochs: int = bounded(200, 1)
    """The most epochs to train."""
    patience: int = bounded(100, 1)
    """Epochs without a better `monitor` before training stops."""
    monitor: Literal["score", "loss", "objective"] = "score"
    """The validation figure that picks the epoch: the score, the task loss, or the whole loss."""
    lr: float = bounded(0.01)
    """Adam's learning rate."""
    weight_decay: float = bounded(5e-4)
    """Adam's L2 penalty on the parameters."""
    batch_size: int = bounded(128, 1)
    """The graphs in a batch of a graph task."""
    task: Literal["auto", "classification", "regression"] = "auto"
    """By default, integer labels are classes and floats are regressed."""
    scaling: Literal["auto", "none", "rows", "standard"] = "auto"
    """How features are scaled. "auto" z-scores quantities, and keeps the zeros of one-hot columns
    and word counts; "rows" divides each row by its L1 norm; "standard" z-scores every column."""
    delete_edges: float = bounded(0.0, 0, 1)
    """The fraction of the given edges to delete at random before training."""
    add_edges: float = bounded(0.0)
    """Random edges to add before training, as a fraction of the given ones."""
    anneal: bool = added(False)
    """Lower `lr` along half a cosine, to 0 after `epochs`."""

    def __post_init__(self) -> None:
        hints = _hints(type(self))  # type: ignore[arg-type]
        for item in fields(self):
            value = _plain(item.name, getattr(self, item.name), hints[item.name])
            low, high = item.metadata.get("range", (-inf, inf))
            if isinstance(value, (int, float)) and not low <= value <= high:
                limit = f"at least {low}" if high == inf else f"between {low} and {high}"
                raise ValueError(f"{item.name} must be {limit}, got {value}")
            object.__setattr__(self, item.name, value)

    def unused(self, shape: Shape) -> Unused:
        """Maps a setting that would have no effect to what it needs, and any other to None.

        `fit` refuses a value for such a setting. A subclass adds its own entries with `|`.
        """
        return (
            needs(shape.level == "graph", "a data set of graphs", "batch_size")
            | needs(shape.has_edges, "data with edges", "delete_edges", "add_edges")
            | needs("vectors" not in shape.extras, "numeric features, not text", "scaling")
        )

    def identity(self) -> str:
        """The `repr`, less any `added` field at its default: the same text in every release."""
        shown = (
            f"{item.name}={getattr(self, item.name)!r}"
            for item in fields(self)
            if not item.metadata.get("resumable")
            and (not item.metadata.get("added") or getattr(self, item.name) != item.default)
        )
        return f"{type(self).__qualname__}({', '.join(shown)})"

    @classmethod
    def from_dict(cls: type[S], values: Mapping[str, Any]) -> S:
        """Like `cls(**values)`, with a helpful `ValueError` for an unknown key."""
        names = [item.name for item in fields(cls)]
        return cls(**{one_of("setting", key, names): value for key, value in values.items()})
