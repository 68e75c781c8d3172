"""The scaling of features and of regression targets."""

import torch
from torch import Tensor, nn

from ..data import features

MODE_SAMPLE = 1000
"""The rows in which to look for each column's commonest value."""


def _around_mode(x: Tensor) -> Tensor:
    """`[4, columns]` for a dense `x`: each column's commonest value; the mean and the standard
    deviation of the differences from it; and the share of rows that differ from it."""
    rows = torch.randperm(len(x), generator=torch.Generator().manual_seed(0))[:MODE_SAMPLE]
    mode = x[rows].mode(0).values
    differences = x - mode
    std, mean = torch.std_mean(differences, 0, correction=0)
    return torch.stack((mode, mean, std, differences.ne_(0).mean(0))).double()


def _around_mode_csr(x: Tensor) -> Tensor:
    """`_around_mode`, which needs a dense copy only of the columns that are not mostly zero."""
    values = x.values().double()
    mean, mean_square, share = (
        values.new_zeros(x.shape[1]).index_add_(0, x.col_indices(), term) / x.shape[0]
        for term in (values, values.square(), values.ne(0).double())
    )
    std = (mean_square - mean.square()).clamp_min(0).sqrt()
    summary = torch.stack((torch.zeros_like(mean), mean, std, share))
    if len(full := (share > 0.5).nonzero().squeeze(1)):
        summary[:, full] = _around_mode(x.to_sparse().index_select(1, full).to_dense())
    return summary


def _automatic(x: Tensor) -> tuple[Tensor, Tensor]:
    """The shift and the divisor of each column under `scaling="auto"`.

    A quantity is z-scored. A flag (a one-hot column, a word count: any column in which half the
    rows or more have one value) is not, since that would magnify the rarest flags most and fill in
    every zero. Its commonest value becomes 0, and the flags are scaled so that together they give
    the average row a squared norm of at most 1. A column in which between a quarter and a half of
    the rows agree gets a blend of the two, so that nothing changes abruptly with the density.
    """
    x = features.to_faster_layout(x)
    mode, mean, std, share = _around_mode_csr(x) if features.is_sparse(x) else _around_mode(x)
    if not share.any():  # a model that must learn from the edges alone needs inputs other than 0
        return torch.zeros_like(mode), mode.abs()
    flag = (3 - 4 * share).clamp(0, 1)
    flags_per_row = (flag * share).sum().clamp_min(1)
    flag_divisor = std.hypot(mean) * (flags_per_row / share.clamp_min(1e-30)).sqrt()
    return mode + (1 - flag) * mean, std ** (1 - flag) * flag_divisor**flag


class Scaler(nn.Module):
    """Scales the rows or the columns of a matrix. It is the identity until `fit` is called.

    Its statistics are saved with a model. They stay in float64 on the CPU whatever the model's
    type and device, so that a large offset is removed before any rounding to float32.

    Examples:
        >>> import torch
        >>> from gsl_models.nn import Scaler
        >>> x, scaler = torch.tensor([[10.0], [30.0]]), Scaler()
        >>> scaler.fit(x, "standard")
        >>> scaler(x).tolist()
        [[-1.0], [1.0]]
    """

    KINDS = ("none", "rows", "columns")

    def __init__(self) -> None:
        super().__init__()
        self.kind = "none"
        self.shift = self.factor = torch.empty(0, dtype=torch.float64)

    def get_extra_state(self) -> Tensor:
        kind = self.shift.new_tensor([self.KINDS.index(self.kind)])
        return torch.cat((kind, self.shift, self.factor))

    def set_extra_state(self, state: Tensor) -> None:
        self.kind = self.KINDS[int(state[0])]
        self.shift, self.factor = state[1:].cpu().double().tensor_split(2)

    def fit(self, x: Tensor, scaling: str, constant: float = 0.0) -> None:
        """Chooses the scaling from `x`.

        Args:
            x: `[rows, columns]`, dense or sparse.
            scaling: "auto", "standard", "rows" or "none", as in `Settings.scaling`.
            constant: The factor for a column that never varies. With 0, other values in later
                data are ignored, as a model has learned nothing about them.
        """
        if scaling in ("none", "rows"):
            self.kind = scaling
            return
        if scaling == "standard":
            divisor, shift = torch.std_mean(features.to_dense(x), 0, correction=0)
        else:
            shift, divisor = _automatic(x)
        self.kind, self.shift = "columns", shift.cpu().double()
        self.factor = torch.where(divisor > 0, 1 / divisor, constant).cpu().double()

    def forward(self, x: Tensor) -> Tensor:
        """The scaled `x`, of the same shape and type. A CSR matrix stays one if it can."""
        if self.kind != "columns":
            return x if self.kind == "none" else features.unit_norm(x, 1)
        shift, factor = (part.to(x.device, x.dtype) for part in (self.shift, self.factor))
        most_shifted = features.CSR_MAX_DENSITY * len(shift)
        if not features.is_sparse(x) or shift.count_nonzero() > most_shifted:
            return (features.to_dense(x) - shift).mul_(factor)
        if shift.any():
            first_row = torch.zeros(x.shape[0], dtype=torch.int64, device=x.device)
            x = features.to_csr(x.to_sparse() - shift[None].to_sparse().index_select(0, first_row))
        return features.with_values(x, x.values() * factor[x.col_indices()])

    def inverse(self, x: Tensor) -> Tensor:
        """Undoes the scaling of a dense matrix's columns."""
        return x / self.factor.to(x) + self.shift.to(x) if self.kind == "columns" else x

    def extra_repr(self) -> str:
        return self.kind
