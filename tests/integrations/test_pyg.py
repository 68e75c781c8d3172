"""`knn`, `knn_graph`, `DynamicEdgeConv` and `KNNGraph`, in PyG."""

import copy
import inspect
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch_geometric
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial import cKDTree
from torch.testing import assert_close
from torch_geometric.data import Batch, Data
from torch_geometric.nn import MLP, EdgeConv
from torch_geometric.transforms import Center, Compose

import gsl_kernels as gk
from gsl_kernels import reference
from gsl_kernels.integrations.pyg import DynamicEdgeConv, KNNGraph

EXAMPLES = Path(__file__).parents[2] / "examples"


def ids(sizes):
    return torch.repeat_interleave(torch.tensor(sizes))


def dense_edges(y, x, k, score="l2", **options):
    """Row 0 query, row 1 neighbour."""
    rows = reference.topk(y, x, k, score, **options)[1].tolist()
    pairs = [(i, j) for i, row in enumerate(rows) for j in row if j >= 0]
    return torch.tensor(pairs, dtype=torch.int64).view(-1, 2).T


def test_importing_the_package_imports_no_host_library():
    code = "import sys, gsl_kernels; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True, timeout=120).split()
    assert "gsl_kernels.ops.knn" in loaded
    assert not {"torch_geometric", "transformers", "triton"} & set(loaded)


@pytest.mark.parametrize("ours", [gk.knn, gk.knn_graph, DynamicEdgeConv, KNNGraph])
def test_signatures_are_pygs(ours):
    host = torch_geometric.transforms if ours is KNNGraph else torch_geometric.nn

    def arguments(function):
        parameters = inspect.signature(function).parameters.values()
        return [(p.name, p.default) for p in parameters if p.name != "backend"]

    assert arguments(ours) == arguments(getattr(host, ours.__name__))


def test_directions():
    x = torch.tensor([0.0, 1, 3, 7])
    assert gk.knn(x, torch.tensor([6.0, 0]), 2).tolist() == [[0, 0, 1, 1], [3, 2, 0, 1]]
    assert gk.knn_graph(x, 1).tolist() == [[1, 0, 1, 2], [0, 1, 2, 3]]
    assert gk.knn_graph(x.long(), 1, flow="target_to_source").tolist() == [
        [0, 1, 2, 3],
        [1, 0, 1, 2],
    ]
    assert gk.knn_graph(x, 1, loop=True).tolist() == [[0, 1, 2, 3]] * 2


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    sizes=st.lists(st.tuples(st.integers(0, 12), st.integers(0, 12)), min_size=1, max_size=4),
    k=st.integers(1, 14),
    cosine=st.booleans(),
    loop=st.booleans(),
)
def test_against_the_dense_reference(sizes, k, cosine, loop):
    bx, by = (ids(side) for side in zip(*sizes, strict=True))
    x, y = (torch.randn(len(batch), 3, dtype=torch.float64) for batch in (bx, by))
    score = "cosine" if cosine else "l2"
    if len(sizes) == 1:
        bx = by = None
    wanted = dense_edges(y, x, k, score, batch=by, key_batch=bx)
    assert torch.equal(gk.knn(x, y, k, bx, by, cosine), wanted)
    wanted = dense_edges(x, x, k, score, batch=bx, exclude_self=not loop).flip(0)
    assert torch.equal(gk.knn_graph(x, k, bx, loop, cosine=cosine), wanted)


def test_against_a_kd_tree_and_on_duplicates():
    x = torch.rand(500, 3, dtype=torch.float64)
    assert gk.knn(x, x, 150)[1].view(500, 150).tolist() == cKDTree(x).query(x, 150)[1].tolist()
    neighbours = gk.knn_graph(torch.ones(12, 3), 3)[0].view(12, 3).tolist()
    assert neighbours == [[j for j in range(4) if j != i][:3] for i in range(12)]


@pytest.mark.parametrize("aggr", ["max", "min", "mean", "add", "std", ["max", "mean"]])
@pytest.mark.parametrize("sizes", [[9, 6], [9, 2]])
def test_dynamic_edge_conv_is_edge_conv_on_the_nearest(aggr, sizes):
    conv = DynamicEdgeConv(MLP([6, 7, 5]), 4, aggr).double()
    static = EdgeConv(copy.deepcopy(conv.nn), aggr)
    static.load_state_dict(conv.state_dict())
    x, batch = torch.randn(sum(sizes), 3, dtype=torch.float64, requires_grad=True), ids(sizes)
    for targets, owner in ((x, batch), (x[::2], batch[::2])):
        edges = dense_edges(targets, x, 4, batch=owner, key_batch=batch).flip(0)
        outs = conv((x, targets), (batch, owner)), static((x, targets), edges)
        assert_close(*outs)
        grads = (torch.autograd.grad(out.sin().sum(), x, retain_graph=True) for out in outs)
        assert_close(*grads)
    assert torch.equal(conv(x, batch), conv((x, x), (batch, batch)))


def hooked():
    linear = torch.nn.Linear(6, 4)
    linear.register_forward_hook(lambda module, inputs, out: out + inputs[0][:, 2:])
    return torch.nn.Sequential(linear)


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.nn.Linear(6, 4, bias=False),
        lambda: torch.nn.Sequential(MLP([6, 4]), torch.nn.ReLU(inplace=True)),
        lambda: torch.nn.Sequential(torch.nn.Tanh(), torch.nn.Linear(6, 4)),
        lambda: MLP([6, 5, 4]),
        lambda: MLP([6, 4], plain_last=False),
        lambda: MLP([-1, 4]),
        hooked,
    ],
)
def test_splitting_the_first_layer_changes_no_network(make):
    conv, x = DynamicEdgeConv(make(), 4).double(), torch.randn(20, 3).double().requires_grad_()
    conv(x)  # a lazy layer takes its shape
    static = EdgeConv(torch.nn.Identity())
    static.nn = copy.deepcopy(conv.nn)
    outs = conv(x), static(x, gk.knn_graph(x, 4, loop=True))
    assert_close(*outs)
    assert_close(conv.state_dict(), static.state_dict())
    grads = (
        torch.autograd.grad(out.sin().sum(), [x, *layer.parameters()])
        for out, layer in zip(outs, (conv, static), strict=True)
    )
    assert_close(*grads)


@pytest.mark.parametrize(("dtype", "origin"), [(torch.float32, 300_000), (torch.float16, 200)])
def test_offsets_survive_far_from_the_origin(dtype, origin):
    conv = DynamicEdgeConv(torch.nn.Linear(6, 4), 4).to(dtype)
    conv.nn.weight.data[:, :3] = 0
    x = (torch.randn(50, 3) + origin).to(dtype)
    assert_close(conv(x), conv(x - origin))
    assert_close(*torch.vmap(conv)(torch.stack((x, x - origin))))


def test_dynamic_edge_conv_compiles_whole_with_a_batch():
    conv = DynamicEdgeConv(MLP([6, 4], norm=None), 4)
    compiled = torch.compile(conv, fullgraph=True, dynamic=True, backend="eager")
    for sizes in ([9, 2], [7, 8]):
        x = torch.randn(sum(sizes), 3)
        assert_close(compiled(x, ids(sizes)), conv(x, ids(sizes)))


def test_knn_graph_transform():
    clouds = [
        Data(pos=torch.randn(n, 3), edge_attr=torch.ones(1), edge_weight=torch.ones(1))
        for n in (8, 5)
    ]
    data = Compose([Center(), KNNGraph(3)])(clouds[0])
    assert torch.equal(data.edge_index, gk.knn_graph(data.pos, 3))
    assert data.edge_attr is None and data.edge_weight is None and clouds[0].edge_index is None
    data = KNNGraph(3, force_undirected=True)(Batch.from_data_list(clouds))
    assert data.is_undirected() and torch.equal(*data.batch[data.edge_index])


X = torch.zeros(4, 2)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: gk.knn(X, X[:, :1], 1), ValueError, "y must have the 2 features"),
        (lambda: gk.knn(X[None], X, 1), ValueError, "x must have shape"),
        (lambda: gk.knn(X.numpy(), X, 1), TypeError, "x must be a tensor"),
        (lambda: gk.knn(X, X, 1, ids([2, 2])), ValueError, "both batch_x and batch_y"),
        (lambda: gk.knn(X, X, 1, ids([2, 1]), ids([2, 2])), ValueError, "batch_x"),
        (lambda: gk.knn_graph(X, 0), ValueError, "k must"),
        (lambda: gk.knn_graph(X, 1, torch.tensor([0, 1, 0, 1])), ValueError, "sorted"),
        (lambda: gk.knn_graph(X, 1, flow="up"), ValueError, "flow"),
        (lambda: KNNGraph()(Data(x=X)), ValueError, "pos"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_the_dgcnn_example_learns():
    assert runpy.run_path(str(EXAMPLES / "dgcnn.py"))["main"](epochs=3, points=64) > 0.7
