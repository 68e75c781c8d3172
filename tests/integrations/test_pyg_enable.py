"""PyG's own functions and layers after `enable()`, against the same on brute-force neighbours."""

import subprocess
import sys
from importlib import import_module
from math import ceil, inf

import pytest
import torch
import torch_geometric
from torch.testing import assert_close
from torch_geometric import nn as pyg_nn
from torch_geometric import transforms
from torch_geometric.data import Data

import gsl_kernels as gk
from gsl_kernels.integrations import pyg, pyg_hooks

USES_PYG_LIB = hasattr(torch_geometric.typing, "WITH_KNN")
BATCH = torch.repeat_interleave(torch.tensor([30, 0, 12, 21]))


@pytest.fixture(autouse=True)
def _enabled():
    pyg.enable()


def brute_radius(x, y, r, batch_x=None, batch_y=None, max_num_neighbors=32, *_, loop=True, **__):
    apart = torch.cdist(y.double(), x.double(), compute_mode="donot_use_mm_for_euclid_dist")
    apart = apart.detach().masked_fill(batch_y[:, None] != batch_x, inf)
    apart, order = (apart if loop else apart.fill_diagonal_(inf)).sort(stable=True)
    row, place = (apart[:, :max_num_neighbors] < r).nonzero().T
    return torch.stack((row, order[row, place]))


def brute_knn(x, y, k, batch_x, batch_y, *_, **__):
    return brute_radius(x, y, inf, batch_x, batch_y, k)


def brute_radius_graph(x, r, batch, loop=False, limit=32, flow="source_to_target", *_, **__):
    edges = brute_radius(x, x, r, batch, batch, limit, loop=loop)
    return edges.flip(0) if flow == "source_to_target" else edges


def brute_knn_graph(x, k, batch, loop=False, flow="source_to_target", *_, **__):
    return brute_radius_graph(x, inf, batch, loop, k, flow)


def brute_fps(x, batch, ratio, *_):
    samples = []
    for graph in batch.unique():
        rows = (batch == graph).nonzero()[:, 0]
        taken = [int(rows[0])]
        while len(taken) < ceil(ratio * len(rows)):
            taken.append(int(rows[torch.cdist(x[rows], x[taken]).amin(1).argmax()]))
        samples += taken
    return torch.tensor(samples)


def use_brute_force(monkeypatch):
    """Puts brute force where `enable` put our searches, and returns the list of its calls."""
    calls = []

    def counted(function):
        return lambda *args, **options: calls.append(function) or function(*args, **options)

    for name in ("knn", "knn_graph", "radius", "radius_graph", "fps"):
        brute = counted(globals()[f"brute_{name}"])
        layers = (f"conv.{layer}_conv" for layer in ("edge", "gravnet", "x"))
        homes = [import_module(f"torch_geometric.nn.{layer}") for layer in layers]
        for home in (pyg_hooks, getattr(pyg_nn.pool, "torch_cluster", None), *homes):
            if getattr(home, name, None) is getattr(gk, name):
                monkeypatch.setattr(home, name, brute)
    return calls


class SetAbstraction(torch.nn.Module):
    """A block of PointNet++."""

    def __init__(self):
        super().__init__()
        self.conv = pyg_nn.PointNetConv(pyg_nn.MLP([4 + 3, 8]), add_self_loops=False)

    def forward(self, x, pos, batch):
        picked = pyg_nn.fps(pos, batch, 0.25, random_start=False)
        edges = pyg_nn.radius(pos, pos[picked], 1.5, batch, batch[picked], max_num_neighbors=6)
        return self.conv((x, x[picked]), (pos, pos[picked]), edges.flip(0))


def interpolate(_, x, pos):
    batch = BATCH[::3].contiguous()  # PyG misreads one with strides
    return pyg_nn.knn_interpolate(x[::3], pos[::3], pos + 0.1, batch, BATCH)


def convolve_on(transform):
    def run(conv, x, pos):
        return conv(x, transform(Data(pos=pos, batch=BATCH)).edge_index)

    return lambda: pyg_nn.GCNConv(4, 5), run


def on_features(conv, x, pos):
    return conv(x, BATCH)


def on_both(conv, x, pos):
    return conv(x, pos, BATCH)


CASES = {
    "GravNetConv": (lambda: pyg_nn.GravNetConv(4, 5, 3, 6, k=5), on_features),
    "DynamicEdgeConv": (lambda: pyg_nn.DynamicEdgeConv(pyg_nn.MLP([8, 5]), k=5), on_features),
    "XConv": (lambda: pyg_nn.XConv(4, 5, 3, 3, hidden_channels=2, dilation=2), on_both),
    "PointNet++": (SetAbstraction, on_both),
    "knn_interpolate": (torch.nn.Identity, interpolate),
    "RadiusGraph": convolve_on(transforms.RadiusGraph(1.5, max_num_neighbors=6)),
    "KNNGraph": convolve_on(transforms.KNNGraph(4)),
    "SchNet": (
        lambda: pyg_nn.SchNet(8, 8, 2, 5, cutoff=1.5, max_num_neighbors=6),
        lambda model, x, pos: model(torch.arange(len(pos)) % 5 + 1, pos, BATCH),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_layers_forward_and_backward(name, monkeypatch):
    make, run = CASES[name]
    layer = make().double()
    x, pos = (torch.randn(len(BATCH), d).double().requires_grad_() for d in (4, 3))

    def results():
        out = run(layer, x, pos)
        leaves = x, pos, *layer.parameters()
        return out, torch.autograd.grad(out.sin().sum(), leaves, materialize_grads=True)

    ours = results()
    calls = use_brute_force(monkeypatch)
    assert_close(ours, results())
    assert calls and any(grad.any() for grad in ours[1][:2])


@pytest.mark.parametrize("batch", [None, BATCH])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_functions_give_our_results(batch, mode):
    x, y = torch.randn(2, len(BATCH), 3)
    calls = {
        "knn": (x, y, 3, batch, batch, True),
        "knn_graph": (x, 3, batch),
        "radius": (x, y, 1.5, batch, batch, 4),
        "radius_graph": (x, 1.5, batch, False, None, "target_to_source"),
        "nearest": (x, y, batch, batch),
        "fps": (x, batch, 0.3, False),
    }
    for name, args in calls.items():
        with mode():
            assert torch.equal(getattr(pyg_nn, name)(*args), getattr(gk, name)(*args)), name


def test_a_layer_compiles_whole():
    conv, x = pyg_nn.GravNetConv(4, 5, 3, 6, k=5), torch.randn(20, 4)
    assert_close(torch.compile(conv, fullgraph=True, backend="aot_eager")(x), conv(x))


@pytest.mark.skipif(not USES_PYG_LIB, reason="needs PyG 2.8")
def test_the_op_ignores_equal_indices_of_two_clouds():
    x, y = torch.randn(2, len(BATCH), 3)
    ptr = torch.tensor([0, 30, 30, 42, 63])
    wanted = brute_radius(x, y, 1.5, BATCH, BATCH, 4, loop=False)
    assert torch.equal(torch.ops.pyg.radius(x, y, ptr, ptr, 1.5, 4, 1, True), wanted)


BESIDE_PYG_LIB = """
import torch

library = torch.library.Library("pyg", "DEF")
for schema in (
    "knn(Tensor x, Tensor y, Tensor? ptr_x=None, Tensor? ptr_y=None, int k=1, bool cosine=False, "
    "int num_workers=1) -> Tensor",
    "fps(Tensor src, Tensor ptr, float ratio=0.5, bool random_start=True) -> Tensor",
    "grid_cluster(Tensor pos) -> Tensor",
):
    library.impl(library.define(schema), lambda *args: torch.tensor(-1), "CPU")

import gsl_kernels as gk
from gsl_kernels.integrations.pyg import enable

x = torch.randn(20, 3)
assert torch.ops.pyg.knn(x, x) == -1
enable()
enable()
from torch_geometric.nn import GravNetConv, fps, knn, radius_graph

for mode in (torch.enable_grad, torch.inference_mode):
    with mode():
        assert torch.equal(knn(x, x, 3), gk.knn(x, x, 3))
        assert torch.equal(fps(x, random_start=False), gk.fps(x, random_start=False))
        assert torch.equal(radius_graph(x, 1.0), gk.radius_graph(x, 1.0))
GravNetConv(3, 4, 2, 2, k=3)(x).sum().backward()
assert torch.ops.pyg.grid_cluster(x) == -1
"""


@pytest.mark.skipif(not USES_PYG_LIB, reason="needs PyG 2.8")
def test_beside_a_stand_in_for_pyg_lib():
    """It has some of the ops, as an older release does."""
    command = [sys.executable, "-c", BESIDE_PYG_LIB]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)
    assert done.returncode == 0, done.stderr
    assert "Overriding" not in done.stderr
