"""`knn`, `knn_graph`, `DynamicEdgeConv` and `KNNGraph`, in PyG."""

import copy
import inspect
import runpy
import subprocess
import sys
from math import inf, nan
from pathlib import Path

import pytest
import torch
import torch_geometric
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial import cKDTree
from torch.export import Dim
from torch.testing import assert_close
from torch_geometric.data import Batch, Data
from torch_geometric.nn import MLP, EdgeConv
from torch_geometric.transforms import Center, Compose

import gsl_kernels as gk
from gsl_kernels import reference
from gsl_kernels.integrations.pyg import DynamicEdgeConv, KNNGraph
from integrations.forms import counting_compiler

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


SEARCHES = gk.knn, gk.knn_graph, gk.radius, gk.radius_graph, gk.nearest, gk.fps


@pytest.mark.parametrize("ours", [*SEARCHES, DynamicEdgeConv, KNNGraph])
def test_signatures_are_pygs(ours):
    host = torch_geometric.transforms if ours is KNNGraph else torch_geometric.nn

    def arguments(function):
        parameters = inspect.signature(function).parameters.values()
        return [(p.name, p.default) for p in parameters if p.name not in ("backend", "recall")]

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


class Call(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x, batch=None):
        return self.function(x, batch)


GRAPH_MODULES = {
    "knn_graph": lambda: Call(lambda x, batch: gk.knn_graph(x, 4, batch)),
    "knn": lambda: Call(lambda x, batch: gk.knn(x, x + 0.5, 4, batch, batch, cosine=True)),
    "DynamicEdgeConv": lambda: DynamicEdgeConv(MLP([6, 5, 4]), 4).eval(),
}


def cloud(n, batched):
    x = torch.randn(n, 3, requires_grad=True)
    return (x, ids([n - 2, 2])) if batched else (x,)


@pytest.mark.parametrize("batched", [False, True])
@pytest.mark.parametrize("name", GRAPH_MODULES)
def test_export_with_a_named_dim_runs_at_other_sizes(name, batched):
    module, shapes = GRAPH_MODULES[name](), [{0: Dim("n")}] * (1 + batched)
    exported = torch.export.export(module, cloud(20, batched), dynamic_shapes=shapes).module()
    for n in (3, 4, 5, 50):
        inputs = cloud(n, batched)
        outs = exported(*inputs), module(*inputs)
        assert_close(*outs)
        if outs[1].requires_grad:
            assert_close(*(torch.autograd.grad(out.sin().sum(), inputs[0]) for out in outs))
    inputs[0].data[7] = nan
    assert_close(exported(*inputs), module(*inputs), equal_nan=True)


@pytest.mark.parametrize("name", GRAPH_MODULES)
@torch.no_grad()
def test_compile_gives_one_graph_for_all_sizes(name):
    module = GRAPH_MODULES[name]()
    compiled, graphs = counting_compiler(module)
    for n in (20, 2, 4, 5, 50):
        inputs = cloud(n, False)
        assert_close(compiled(*inputs), module(*inputs))
    assert len(graphs) == 1


@settings(max_examples=100, deadline=None, derandomize=True)
@given(
    sizes=st.lists(st.integers(0, 12), min_size=1, max_size=3),
    share=st.sampled_from([0.2, 0.7, 1]),
    fault=st.sampled_from([nan, inf, -inf]),
    k=st.integers(1, 6),
    cosine=st.booleans(),
    loop=st.booleans(),
)
def test_points_that_are_not_finite_get_no_edges(sizes, share, fault, k, cosine, loop):
    x, y = torch.randn(2, sum(sizes), 3, dtype=torch.float64)
    batch, score = ids(sizes) if len(sizes) > 1 else None, "cosine" if cosine else "l2"
    good_x, good_y = torch.rand(2, sum(sizes)) >= share
    bad_x, bad_y = x.clone(), y.clone()
    bad_x[~good_x, 1] = bad_y[~good_y, 0] = fault
    wanted = dense_edges(y, x, k, score, batch=batch, attn_mask=good_y[:, None] & good_x)
    assert torch.equal(gk.knn(bad_x, bad_y, k, batch, batch, cosine), wanted)
    options = {"batch": batch, "attn_mask": good_x[:, None] & good_x, "exclude_self": not loop}
    wanted = dense_edges(x, x, k, score, **options).flip(0)
    assert torch.equal(gk.knn_graph(bad_x, k, batch, loop, cosine=cosine), wanted)


@pytest.mark.parametrize("fault", [nan, inf])
def test_a_few_bad_points_leave_the_others_as_they_were(fault):
    x, good = torch.randn(1000, 3), torch.arange(1000) % 250 != 7
    x[~good] = fault
    wanted = good.nonzero()[:, 0][gk.knn_graph(x[good], 4)]
    assert torch.equal(KNNGraph(4)(Data(pos=x)).edge_index, wanted)
    conv = DynamicEdgeConv(MLP([6, 5, 4]), 4).double()
    x = x.double()
    assert conv(x)[~good].isnan().all()
    outs = conv(x)[good], conv((x, x[good])), conv(x[good])
    grads = [torch.autograd.grad(out.sum(), [*conv.parameters()]) for out in outs]
    assert_close(outs[:2], (outs[2],) * 2)
    assert_close(grads[:2], [grads[2]] * 2)


def test_meta_tensors_and_a_graph_with_no_edges_in_a_trace():
    assert gk.knn_graph(torch.empty(9, 3, device="meta"), 4).shape == (2, 36)
    compiled = torch.compile(gk.knn_graph, fullgraph=True, backend="aot_eager")
    assert compiled(torch.randn(3, 2), 4, torch.arange(3)).shape == (2, 0)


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
