"""Shapes and features for the benchmarks."""

import random
from functools import cache

import pytest
import torch
from sklearn.datasets import load_digits
from torch import Tensor
from torch_geometric.datasets import Planetoid, TUDataset
from torch_geometric.nn import GCNConv


def draw(config: pytest.Config, *sizes: int) -> list[int]:
    """`sizes`, each moved by up to 15% unless `--shapes` is 0: shapes that nothing was tuned to."""
    seed = config.getoption("--shapes")
    generator = random.Random(f"{seed} {sizes}")
    torch.manual_seed(seed)
    return [round(size * generator.uniform(0.85, 1.15)) if seed else size for size in sizes]


def synthetic(kind: str, n: int, d: int) -> Tensor:
    x = torch.randn(n, d)
    if kind == "uniform":
        return torch.rand(n, d)
    if kind == "clustered":
        return 10 * torch.randn(20, d)[torch.randint(20, (n,))] + x
    if kind == "duplicates":  # each point about a hundred times
        return x[torch.randint(max(n // 100, 1), (n,))]
    if kind in ("sorted", "shuffled"):  # under the inner product, each key beats most before it
        x = (1 + x / 10) * torch.linspace(1, 10, n)[:, None]
        return x if kind == "sorted" else x[torch.randperm(n)]
    return x


@cache
def real(name: str, root: str | None) -> Tensor:
    if name == "Digits":
        return torch.from_numpy(load_digits().data).float()
    if root is None:
        pytest.skip("needs --root")
    if name == "PROTEINS":
        data = TUDataset(f"{root}/TUDataset", name, use_node_attr=True)._data
        return _hidden(data.x[:12_000], 32)
    data = Planetoid(f"{root}/Planetoid", "Cora")[0]
    return data.x if name == "Cora words" else _hidden(data.x, 64, data.edge_index)


@torch.no_grad()
def _hidden(x: Tensor, width: int, edge_index: Tensor | None = None) -> Tensor:
    """An untrained GCN layer's output."""
    torch.manual_seed(0)
    edges = torch.empty(2, 0, dtype=torch.int64) if edge_index is None else edge_index
    return GCNConv(x.shape[1], width)(x, edges).relu()
