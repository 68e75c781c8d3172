from contextlib import contextmanager

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from gsl_kernels.integrations import lazy_tensor, masked_attention


class _Largest(TorchDispatchMode):
    """The most elements in any storage that an operator makes."""

    elements = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        out = func(*args, **(kwargs or {}))
        if not func.is_view:
            for x in tree_leaves(out):
                if isinstance(x, torch.Tensor) and x.layout == torch.strided:
                    self.elements = max(self.elements, x.numel())
        return out


@pytest.fixture(autouse=True)
def _seeded_with_masks_in_parts(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(masked_attention, "BUDGET", 1)
    monkeypatch.setattr(masked_attention, "MIN_ROWS", 4)


@pytest.fixture
def no_matrix(monkeypatch):
    """`with no_matrix(n):` fails if a tensor of n²/4 elements is made inside."""
    monkeypatch.setattr(masked_attention, "MIN_ROWS", 64)
    monkeypatch.setattr(lazy_tensor.LazyTensor, "read", lambda _: pytest.fail("a matrix was read"))
    inside_the_op = masked_attention.select_under_masks.__wrapped__
    monkeypatch.setattr(masked_attention, "select_under_masks", inside_the_op)

    @contextmanager
    def check(n):
        with _Largest() as largest:
            yield
        assert 0 < largest.elements < n * n // 4

    return check
