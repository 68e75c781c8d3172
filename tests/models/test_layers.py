"""Each layer against its equations."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch_geometric.nn import TopKPooling, global_max_pool, global_mean_pool

import gsl_kernels as gk
from gsl_models import GraphLearner, GSLConv, GSLPool, Regularizer
from gsl_models.nn import State, readout
from gsl_models.nn.learner import SCORES, SPARSIFIERS
from gsl_models.nn.pool import best_nodes

from . import dense
from .samples import random_batch, random_graph

HEAVY = Regularizer(0.3, 0.5, 0.7)


def inputs_of(batch):
    return batch.x, batch.edge_index, batch.edge_weight, batch.batch


def pieces(batch):
    """Each graph's features and adjacency, differentiable in those of the batch."""
    batch.x.requires_grad_(), batch.edge_weight.requires_grad_()
    a, spans = dense.adjacency_of(batch), list(map(slice, batch.ptr[:-1], batch.ptr[1:]))
    return [(batch.x[span], a[span, span], a[span, span]) for span in spans]


def check_learner(sizes=(7, 1, 23, 3), one_hot=False, **options):
    module = dense.shaken(GraphLearner(5, **{"k": 3, "regularizer": HEAVY, **options}))
    batch = random_batch(sizes)
    if one_hot:
        batch.x = torch.eye(5).double()[batch.x.argmax(1)]
    fused, penalties = zip(*(dense.learner(module, *p) for p in pieces(batch)), strict=True)
    edges, weights, penalty = module(*inputs_of(batch))
    dense.assert_same(
        (dense.adjacency(edges, weights, batch.num_nodes), penalty),
        (torch.block_diag(*fused), sum(penalties) / len(sizes)),
        [batch.x, batch.edge_weight, *module.parameters()],
    )


@pytest.mark.parametrize("sparsifier", SPARSIFIERS)
@pytest.mark.parametrize("score", SCORES)
def test_learner_scores_and_sparsifiers(score, sparsifier):
    check_learner(score=score, sparsifier=sparsifier, projection=4)


@pytest.mark.parametrize("fusion", ["scalar", "feature", "average", "learned"])
@pytest.mark.parametrize("sample", [None, 2, 0.4])
def test_learner_fusions_and_samples(fusion, sample):
    check_learner(fusion=fusion, sample=sample)


@pytest.mark.parametrize("score", ["additive", "cosine"])
@pytest.mark.parametrize("sample", [None, 0.4])
def test_all_ties_are_kept_on_request(score, sample):
    check_learner((7, 1, 60), one_hot=True, score=score, sample=sample, ties="all")


def test_node_gates():
    check_learner((9,), fusion="node", num_nodes=9)


def test_sparsemax_is_exact_when_its_support_is_wide():
    check_learner((90, 20), sparsifier="sparsemax", scale=0.003)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(
    sizes=st.lists(st.integers(1, 12), min_size=1, max_size=4),
    k=st.integers(1, 14),
    sample=st.sampled_from([None, 1, 0.5, 1.0]),
    sparsifier=st.sampled_from(SPARSIFIERS),
    divergence=st.sampled_from(["squared", "kl"]),
    reduction=st.sampled_from(["mean", "sum"]),
)
def test_learner_on_any_batch(divergence, reduction, **options):
    torch.manual_seed(len(options["sizes"]) + options["k"])
    check_learner(regularizer=Regularizer(0.3, 0.5, 0.7, divergence, reduction), **options)


@pytest.mark.parametrize("width", [3, 8])
@pytest.mark.parametrize("options", [{}, {"share_weight": True}, {"learn": False}], ids=str)
def test_conv(width, options):
    options = options if "learn" in options else {"regularizer": HEAVY, **options}
    module, batch = dense.shaken(GSLConv(5, width, **options)), random_batch()
    xs, fused, penalties = zip(*(dense.conv(module, *p) for p in pieces(batch)), strict=True)
    x, edges, weights, penalty = module(*inputs_of(batch), return_graph=True)
    torch.testing.assert_close(module(*inputs_of(batch)), x)
    dense.assert_same(
        (x, dense.adjacency(edges, weights, len(x)), penalty),
        (torch.cat(xs), torch.block_diag(*fused), sum(penalties) / 4),
        [batch.x, batch.edge_weight, *module.parameters()],
    )


@pytest.mark.parametrize("options", [{}, {"sample": 0.4}, {"learn": False}], ids=str)
def test_pool(options):
    options = options if "learn" in options else {"regularizer": HEAVY, **options}
    module, batch = dense.shaken(GSLPool(5, 0.6, **options)), random_batch()
    xs, fused, _, penalties = zip(*(dense.pool(module, *p) for p in pieces(batch)), strict=True)
    x, edges, weights, *_, penalty = module(*inputs_of(batch), return_regularizer=True)
    dense.assert_same(
        (x, dense.adjacency(edges, weights, len(x)), penalty),
        (torch.cat(xs), torch.block_diag(*fused), sum(penalties) / 4),
        [batch.x, batch.edge_weight, *module.parameters()],
    )


def test_a_fast_layer_after_any_pooling_sees_the_degrees_of_the_kept_nodes():
    batch, pool = random_batch(), GSLPool(5, 0.6, learn=False).double()
    _, edges, _, ids, _, _ = pool(*inputs_of(batch))
    layout = pool.step(State.of(*inputs_of(batch))).layout
    assert torch.equal(layout.lowest_degree(0.4), gk.lowest_degree_nodes(edges, len(ids), 0.4, ids))


@pytest.mark.parametrize("ratio", [0.5, 0.1, 2])
def test_pool_follows_topk_pooling(ratio):
    ours, theirs = GSLPool(5, ratio, learn=False), TopKPooling(5, ratio, nonlinearity="sigmoid")
    ours.weight.data = theirs.select.weight.data[0] / theirs.select.weight.data.norm()
    inputs = inputs_of(random_batch(dtype=torch.float32))
    got, wanted = ours(*inputs), theirs(*inputs)
    for at in (0, 3, 4, 5):
        torch.testing.assert_close(got[at], wanted[at])
    torch.testing.assert_close(*(dense.adjacency(*out[1:3], len(got[0])) for out in (got, wanted)))


def test_pool_keeps_real_nodes_when_all_scores_are_very_negative():
    module, batch = GSLPool(1, 0.3).double(), torch.tensor([0, 2, 2, 2, 2])
    module.weight.data.fill_(1)
    x = -1e6 * torch.tensor([[1.0], [5], [3], [2], [4]]).double()
    out, _, weights, pooled, perm, _ = module(x, batch=batch)
    assert perm.tolist() == [0, 3, 2] and pooled.tolist() == [0, 2, 2]
    assert out.isfinite().all() and weights.isfinite().all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_pooling_ranks_extreme_scores_within_their_graph_and_ties_by_index(dtype):
    score = torch.tensor([-0.0, 0.0, -torch.inf, 1e-40, -2, -1, torch.inf, -1, 3e38], dtype=dtype)
    layout = State.of(score[:, None], batch=torch.tensor([0] * 4 + [1] * 5)).layout
    assert best_nodes(score, 1.0, layout)[0].tolist() == [3, 0, 1, 2, 6, 8, 5, 7, 4]


def test_readout_matches_pyg_with_an_empty_graph():
    x, batch = torch.randn(9, 4).double().requires_grad_(), torch.tensor([0] * 5 + [2] + [3] * 3)
    wanted = torch.cat((global_mean_pool(x, batch, 5), global_max_pool(x, batch, 5)), 1)
    dense.assert_same([readout(x, State.of(x, batch=batch, num_graphs=5).layout)], [wanted], [x])


@pytest.mark.parametrize("edges", [[[], []], [[0, 0, 1, 1], [0, 0, 2, 2]]], ids=["none", "odd"])
@pytest.mark.parametrize("sample", [None, 0.4, 0])
@pytest.mark.parametrize("sparsifier", SPARSIFIERS)
def test_isolated_nodes_loops_and_duplicates_stay_finite(edges, sample, sparsifier):
    module = GSLConv(3, 2, sample=sample, sparsifier=sparsifier)
    x = torch.eye(3)[[0, 0, 1, 1, 2, 2]].requires_grad_()
    out, _, _, penalty = module(x, torch.tensor(edges).long(), return_graph=True)
    loss = out.square().sum() + penalty
    gradients = torch.autograd.grad(loss, [x, *module.parameters()], materialize_grads=True)
    assert all(value.isfinite().all() for value in (loss, *gradients))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"projection": 4},
        {"share_weight": True},
        {"score": "cosine", "fusion": "feature"},
        {"score": "weighted-cosine", "sparsifier": "sparsemax", "sample": 0.5},
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore:Sparse CSR")
def test_sparse_features_give_the_dense_result(options):
    module, graph = dense.shaken(GSLConv(30, 3, **options)), random_graph(12, 30)
    x = graph.x * (torch.rand(12, 30) < 0.3)
    outputs = (module(f, graph.edge_index, return_graph=True) for f in (x.to_sparse_csr(), x))
    dense.assert_same(*((out[0], out[3]) for out in outputs), list(module.parameters()))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: GraphLearner(4, score="cosin"), "Did you mean 'cosine'"),
        (lambda: GraphLearner(4, k=0), "k must be at least 1"),
        (lambda: GraphLearner(4, fusion="node"), "num_nodes"),
        (lambda: GraphLearner(4, fusion="node", num_nodes=3)(torch.ones(5, 4)), "for 3 nodes"),
        (lambda: GraphLearner(4)(torch.ones(5, 3)), r"\[nodes, 4\]"),
        (lambda: GSLPool(4)(torch.ones(3, 4), batch=torch.tensor([0, 1, 0])), "sorted"),
        (lambda: GSLPool(4, 1.5), "ratio"),
        (lambda: GSLConv(4, 4, "gat", share_weight=True), "share_weight"),
        (lambda: Regularizer(divergence="l1"), "divergence"),
    ],
)
def test_bad_arguments(make, message):
    with pytest.raises(ValueError, match=message):
        make()
