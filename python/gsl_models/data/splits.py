"""Training, validation and test examples."""

from collections.abc import Sequence
from itertools import combinations
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch_geometric.data import Data


class Split(NamedTuple):
    """The indices of the training, validation and test examples: nodes, or graphs.

    Examples:
        >>> import torch
        >>> from gsl_models.data import Split
        >>> Split(*torch.arange(10).split([6, 2, 2])).val
        tensor([6, 7])
    """

    train: Tensor
    val: Tensor
    test: Tensor

    def checked(self, y: Tensor) -> "Split":
        """The labelled examples of each part, which must not overlap."""
        parts = {name: _indices(name, given, y) for name, given in self._asdict().items()}
        if not len(parts["train"]):
            raise ValueError("there is no labelled example to train on")
        for first, second in combinations(parts, 2):
            if shared := int(torch.isin(parts[first], parts[second]).sum()):
                raise ValueError(f"{first} and {second} overlap: {shared:,} examples are in both")
        return Split(**parts)


def _indices(name: str, given: Any, y: Tensor, is_mask: bool = False) -> Tensor:
    """The labelled examples among those that a mask or a list of indices names."""
    ids = torch.as_tensor(given).cpu()
    zeros_and_ones = len(ids) == len(y) > 2 and bool(((ids == 0) | (ids == 1)).all())
    if is_mask or zeros_and_ones or ids.dtype == torch.bool:
        if ids.shape != (len(y),):
            raise ValueError(f"{name}_mask must have shape [{len(y)}], got {list(ids.shape)}")
        ids = ids.nonzero().squeeze(1)
    ids = ids.long()
    if len(ids) and not 0 <= ids.min() <= ids.max() < len(y):
        raise IndexError(f"the {name} split must hold indices from 0 to {len(y) - 1}")
    known = is_labelled(y)[ids]
    if name == "train" and not y.is_floating_point() and not known.all():
        raise ValueError(
            f"the training examples include class {int(y[ids].min())}, which means unlabelled: "
            "leave them out, or number the classes from 0"
        )
    return ids[known]


def is_labelled(y: Tensor) -> Tensor:
    """A negative class or a NaN target marks an example with no label."""
    return ~y.reshape(len(y), -1).isnan().any(1) if y.is_floating_point() else y >= 0


def _by_class(y: Tensor, ids: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """`ids` grouped by class, with each one's place within its class and that class's size."""
    labels, order = y[ids].sort(stable=True)
    rank = torch.arange(len(ids)) - torch.searchsorted(labels, labels)
    return ids[order], rank, torch.bincount(labels)[labels]


def _stratified_order(y: Tensor, ids: Tensor, seed: int) -> Tensor:
    """`ids` shuffled so that every stretch holds the classes in proportion, and one example of
    each class comes first."""
    generator = torch.Generator().manual_seed(seed)
    ids = ids[torch.randperm(len(ids), generator=generator)]
    if y.is_floating_point():
        return ids
    ids, rank, class_size = _by_class(y, ids)
    position = (rank + torch.rand(len(ids), generator=generator)) / class_size
    return ids[position.masked_fill(rank == 0, 0).argsort(stable=True)]


def random_split(
    y: Tensor, val: int | float, test: int | float, seed: int, ids: Tensor | None = None
) -> Split:
    """A stratified split of `ids`, by default all labelled examples. Ints are counts, floats
    fractions; the rest is for training, and holds every class if it is large enough."""
    ids = _stratified_order(y, is_labelled(y).nonzero().squeeze(1) if ids is None else ids, seed)
    sizes = [size if isinstance(size, int) else round(size * len(ids)) for size in (val, test)]
    return Split(*ids.split([len(ids) - sum(sizes), *sizes]))


def per_class_split(y: Tensor, train: int, val: int, seed: int) -> Split:
    """`train` and `val` examples of each class, at most a third of it each; the rest for tests."""
    order = torch.randperm(len(y), generator=torch.Generator().manual_seed(seed))
    ids, rank, class_size = _by_class(y, order)
    third = (class_size + 2) // 3
    first, second = third.clamp_max(train), third.clamp_max(train) + third.clamp_max(val)
    return Split(ids[rank < first], ids[(rank >= first) & (rank < second)], ids[rank >= second])


def stratified_folds(y: Tensor, count: int = 10, seed: int = 0) -> Sequence[Split]:
    """Each example is tested once; a tenth of the others validates."""
    ids = _stratified_order(y, torch.arange(len(y)), seed)
    ids = ids if y.is_floating_point() else ids[y[ids].argsort(stable=True)]
    fold = torch.arange(len(ids)) % count
    return [
        random_split(y, 0.1, 0, seed + i, ids[fold != i])._replace(test=ids[fold == i])
        for i in range(count)
    ]


def node_split(data: Data, y: Tensor, seed: int) -> Split:
    """The split that the masks of `data` give. What they leave open is drawn from the seed."""
    parts, known = {}, is_labelled(y)
    for name in Split._fields:
        mask = getattr(data, f"{name}_mask", None)
        if mask is not None:
            mask = torch.as_tensor(mask)
            mask = mask[:, seed % mask.shape[1]] if mask.dim() == 2 else mask  # several splits
            parts[name] = _indices(name, mask, y, is_mask=True)
    taken = torch.cat([torch.empty(0, dtype=torch.int64), *parts.values()])
    rest = known.index_fill(0, taken, False).nonzero().squeeze(1)
    if "train" not in parts:
        val, test = (0 if name in parts else 0.2 for name in ("val", "test"))
        return random_split(y, val, test, seed, rest)._replace(**parts)
    if "val" not in parts:
        parts["train"], parts["val"], _ = random_split(y, 0.2, 0, seed, parts["train"])
    return Split(parts["train"], parts["val"], parts.get("test", rest))
