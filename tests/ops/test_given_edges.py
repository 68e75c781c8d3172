"""`keep=`, `score_graph`, and the methods of `Graph` that combine given and learned edges."""

from math import inf, nan

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import gsl_kernels as gk
from gsl_kernels import reference
from gsl_kernels.backends.weights import activate
from ops.oracle import SCORES, make_score


def random_edges(n, m, count):
    """With repeats, and in no order."""
    return torch.stack((torch.randint(m, (count,)), torch.randint(n, (count,))))


def pattern(edges, n, m):
    return torch.zeros(n, m, dtype=torch.bool).index_put((edges[1], edges[0]), torch.tensor(True))


def masked_softmax(z, kept):
    empty = ~kept.any(-1, keepdim=True)
    return z.masked_fill(~kept, -inf).masked_fill(empty, 0).softmax(-1) * kept


def dense_weights(query, key, k, keep, score, rows=None, **options):
    z, eligible = reference.logits(query, key, score, **options)
    indices = reference.topk(query, key, k, score, **options)[1]
    best = (indices[..., None] == torch.arange(z.shape[-1])).any(-2)
    kept = (best | pattern(keep, *z.shape[-2:])) & eligible
    if rows is not None:
        kept = kept & torch.isin(torch.arange(z.shape[-2]), rows)[:, None]
    return masked_softmax(activate(z, getattr(score, "slope", 1)), kept)


def assert_same_gradients(got, want, inputs, retain=True):
    assert_close(got, want)
    probe = torch.randn_like(want)
    grads = (
        torch.autograd.grad(y, inputs, probe, retain, materialize_grads=True) for y in (got, want)
    )
    assert_close(*grads)


def leaves(*shapes):
    return [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]


@pytest.mark.parametrize("name", SCORES)
def test_keep_on_every_back_end(ops, name):
    score, keep = make_score(name, 4, torch.float64), random_edges(9, 11, 30)
    query, key, value = inputs = leaves((2, 9, 4), (2, 11, 4), (2, 11, 3))
    want = dense_weights(query, key, 3, keep, score, scale=0.7) @ value
    got = ops.attention(query, key, value, 3, scale=0.7, score=score, keep=keep)
    learned = list(score.parameters()) if ops.device == "cpu" and name[0].isupper() else []
    assert_same_gradients(got, want, inputs + learned)


@settings(max_examples=60, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(data=st.data())
def test_keep_with_the_other_arguments(data):
    def pick(*choices):
        return data.draw(st.sampled_from(choices))

    torch.manual_seed(data.draw(st.integers(0, 999)))
    n, (lead, key_lead) = pick(1, 7, 20), pick(((), ()), ((2, 3), (2, 1)), ((2,), ()))
    query, key, value, bias, scale = inputs = leaves(
        (*lead, n, 3),
        (*key_lead, n, 3),
        (*key_lead, n, 2),
        pick((n, n), (n,), (*lead, n, 1)),
        (n, 1),
    )
    hidden = torch.rand(bias.shape) < 0.3
    options = {
        "score": make_score(pick("dot", "l2", "cosine", "GATv2"), 3, torch.float64),
        "scale": pick(1.0, scale.exp()),
        "attn_mask": pick(None, ~hidden, bias.masked_fill(hidden, -inf)),
        "is_causal": pick(False, True),
        "batch": pick(None, torch.arange(n) // 4),
        "rows": pick(None, torch.randperm(n)[: n // 2]),
        "exclude_self": pick(False, True),
    }
    k, keep = pick(1, 3, 30), random_edges(n, n, pick(0, 5, 80))
    weights = dense_weights(query, key, k, keep, **options)
    got = gk.topk_attention(query, key, value, k, keep=keep.int(), **options)
    assert_same_gradients(got, weights @ value, inputs)
    graph = gk.topk_graph(query, key, k, keep=keep, **options)
    assert_same_gradients(graph.to_dense(), torch.block_diag(*weights.view(-1, n, n)), inputs)
    assert graph.to_edge_index()[0].shape[1] == weights.count_nonzero()


def test_keep_with_grouped_heads_sparse_features_and_dropout():
    query, key, value = leaves((4, 8, 3), (2, 8, 3), (2, 8, 3))
    keep, shared = random_edges(8, 8, 20), [x.repeat_interleave(2, 0) for x in (key, value)]
    got = gk.SparseTopKAttention(2)(query, key, value, enable_gqa=True, keep=keep)
    assert_close(got, gk.topk_attention(query, *shared, 2, keep=keep))
    x = torch.rand(8, 6) * (torch.rand(8, 6) < 0.7)
    sparse, dense = (gk.topk_attention(y, y, x, 2, keep=keep) for y in (x.to_sparse(), x))
    assert_close(sparse, dense)
    assert not gk.topk_attention(x, x, x, 2, dropout_p=1.0, keep=keep).any()


def test_nan_reaches_only_the_rows_that_keep_it():
    x, value = torch.randn(6, 3), torch.randn(6, 2).index_fill(0, torch.tensor(5), nan)
    key = x.index_fill(0, torch.tensor(5), nan)
    keep = torch.tensor([[5, 5, 0], [1, 5, 2]])
    out = gk.topk_attention(x, key, value, 2, is_causal=True, keep=keep)
    assert out.isnan().any(1).tolist() == [False] * 5 + [True]


def test_keep_compiles_to_one_graph_and_takes_half_precision():
    def attend(x, keep):
        return gk.topk_attention(x, x, x, 3, keep=keep)

    compiled = torch.compile(attend, fullgraph=True, dynamic=True, backend="aot_eager")
    for n in (12, 20):
        (x,), keep = leaves((n, 4)), random_edges(n, n, 2 * n + 1)
        assert_same_gradients(compiled(x, keep), attend(x, keep), [x], retain=False)
    assert_close(torch.vmap(attend, (0, None))(x.expand(2, -1, -1), keep)[1], attend(x, keep))
    assert attend(x.bfloat16(), keep).dtype == torch.bfloat16


@pytest.mark.parametrize("name", SCORES)
@pytest.mark.parametrize("lead", [(), (2,)])
def test_score_graph(ops, name, lead):
    score, edges = make_score(name, 4, torch.float64), random_edges(9, 11, 40)
    query, key = inputs = leaves((*lead, 9, 4), (11, 4))
    z = activate(2 * reference.score_matrix(query, key, score), getattr(score, "slope", 1))
    graph = gk.score_graph(*map(ops.to, (query, key, edges, score)), 2.0, backend=ops.backend)
    kept = pattern(edges, 9, 11)
    for got, want in ((graph, z * kept), (graph.softmax(), masked_softmax(z, kept))):
        assert_same_gradients(got.to_dense().cpu(), torch.block_diag(*want.view(-1, 9, 11)), inputs)


def test_no_rows_and_no_edges():
    x, none = torch.randn(4, 3), torch.zeros(2, 0, dtype=torch.int64)
    assert not gk.score_graph(x, x, none).softmax().to_dense().any()
    assert gk.topk_attention(x[:0], x, x, 2, keep=none).shape == (0, 3)
    assert not gk.topk_attention(x, x[:0], x[:0], 2, keep=none).any()


@pytest.mark.parametrize(
    ("edges", "error"),
    [
        ([[0], [1]], TypeError),
        (torch.zeros(2, 3), TypeError),
        (torch.zeros(3, 2).long(), ValueError),
        (torch.tensor([[6], [0]]), IndexError),
        (torch.tensor([[0], [4]]), IndexError),
        (torch.tensor([[-1], [0]]), IndexError),
    ],
)
def test_bad_edges_are_named(edges, error):
    query, key = torch.randn(4, 3), torch.randn(6, 3)
    with pytest.raises(error, match="keep"):
        gk.topk_attention(query, key, key, 2, keep=edges)
    with pytest.raises(error, match="edge_index"):
        gk.score_graph(query, key, edges)


@pytest.mark.parametrize("rule", [{"normalize": "sparsemax"}, {"ties": "all"}])
def test_keep_is_for_one_softmax(rule):
    x = torch.randn(4, 3)
    with pytest.raises(ValueError, match="keep"):
        gk.topk_graph(x, x, 2, keep=random_edges(4, 4, 3), **rule)


def implicit(z, *arguments, **options):
    return gk.threshold_graph(z, z, *arguments, store=False, **options)


KINDS = {
    "stored": lambda z: gk.topk(z, z, 3).graph() + gk.topk(z, z, 2).graph().T,
    "implicit": lambda z: implicit(z, 0.1, batch=torch.arange(len(z)) // 13),
    "dropped": lambda z: implicit(5 * z, -5.0, "dot").dropout(0.5, 1),
    "two formulas": lambda z: implicit(z, 0.5) + implicit(z, -0.5, "l2", exclude_self=True),
    "mixed": lambda z: implicit(z, 0.5) + gk.topk(z, z, 2, "l2", exclude_self=True).graph(),
    "low rank": lambda z: gk.threshold_graph(z, z, -inf),
    "sparse": lambda z: implicit(z.relu().to_sparse(), 0.3),
}


@pytest.mark.parametrize("kind", KINDS)
def test_softmax_of_each_kind(kind):
    z, x = leaves((30, 3), (30, 2))
    graph = KINDS[kind](z)
    want = masked_softmax(graph.to_dense(), pattern(graph.to_edge_index()[0], 30, 30))
    rows = torch.tensor([4, 1])
    assert_same_gradients(graph.softmax() @ x, want @ x, [z, x])
    assert_close(graph.softmax().take_rows(rows).to_dense(), want[rows])


@pytest.mark.parametrize("kind", KINDS)
def test_to_and_multiples_of_each_kind(kind):
    z, gate = leaves((30, 3), ())
    graph = KINDS[kind](z)
    dense = graph.to_dense()
    assert_same_gradients((gate * graph + graph * 2).to_dense(), (gate + 2) * dense, [z, gate])
    single = graph.to("cpu", torch.float32)
    assert single.dtype == graph.to(torch.float16).dtype == torch.float32
    assert type(single) is type(graph) and graph.to(z) is graph
    assert_close(single.degree(), dense.sum(1).float(), rtol=1e-4, atol=1e-4)
    grads = (torch.autograd.grad(y.sum(), z, retain_graph=True) for y in (single.degree(), dense))
    assert_close(*grads, rtol=1e-3, atol=1e-3)
    assert graph.to("meta").device.type == "meta"


def test_bad_factors_and_dtypes():
    graph = gk.Graph.from_edge_index(random_edges(3, 3, 4), num_nodes=3)
    for factor, error in ((torch.ones(3), ValueError), ("2", TypeError), (graph, TypeError)):
        with pytest.raises(error, match="factor"):
            graph * factor
    with pytest.raises(TypeError, match="dtype"):
        graph.to(torch.int64)
