"""`ties="all"` in attention and in `topk_graph`, against the dense reference."""

from math import nan

import pytest
import torch
from hypothesis import strategies as st
from torch.testing import assert_close

import gsl_kernels as gk
from gsl_kernels import reference
from gsl_kernels.graph import StoredGraph
from ops.oracle import SCORES, check_attention, make_score
from ops.test_properties import draw_problem, for_examples
from ops.test_threshold import check, features


def test_attention_and_its_gradients(tile_ops):
    ops = tile_ops

    @for_examples(ops, 24)
    def _(draw):
        query, key, k, options = draw_problem(draw, ops, torch.float64)
        same, query = key is query, query[..., :3].round()  # exact scores, many ties
        key = query if same else key[..., :3].round()
        value = features(*key.shape[:-1], 2)
        options.setdefault("scale", 0.25)
        for x in (query, key, *options.values()):
            if torch.is_tensor(x) and x.is_floating_point():
                x.requires_grad_(draw(st.booleans()))
        options["score"] = draw(st.sampled_from(["dot", "l2"]))
        if draw(st.booleans()):  # no key lies on the edge of the support, where gradients differ
            options |= {"normalize": "sparsemax", "scale": 2**-10}
            options.pop("attn_mask", None)
        check_attention(ops, query, key, value, k, ties="all", **options)


@pytest.mark.parametrize("name", SCORES)
def test_identical_keys_are_kept_together(tile_ops, name):
    ops = tile_ops
    key = torch.randn(2, 4, 5).double()[:, torch.arange(18) % 4].requires_grad_()
    score, options = make_score(name, 5, torch.float64), {"ties": "all", "enable_gqa": True}
    check_attention(ops, features(4, 3, 5), key, features(2, 18, 2), 6, score=score, **options)


@pytest.mark.parametrize("normalize", ["softmax", "sparsemax"])
@pytest.mark.parametrize("ties", ["first", "all"])
@pytest.mark.parametrize("batch", [None, torch.arange(30) // 20])
def test_topk_graph_has_the_weights_of_attention(normalize, ties, batch):
    x, y = features(2, 30, 4), features(60, 3)
    key = x[:, torch.arange(30).clamp_min(6)]  # some rows tie, and some do not
    options = {"normalize": normalize, "ties": ties, "batch": batch, "scale": 0.2}
    options |= {"rows": torch.randperm(30)[:20], "exclude_self": True}
    graph = gk.topk_graph(x, key, 5, **options)
    eye = torch.eye(30).expand(2, -1, -1)
    dense = torch.block_diag(*reference.topk_attention(x, key, eye, 5, **options))
    check([graph @ y, graph.T @ y, graph.to_dense()], [dense @ y, dense.T @ y, dense], [x, y])


def test_one_hot_features_keep_whole_blocks_without_listing_them():
    label = torch.arange(600) % 3
    x = torch.eye(3)[label]
    for features_ in (x, x.to_sparse()):
        graph = gk.topk_graph(features_, features_, 4, ties="all")
        assert not isinstance(graph, StoredGraph)
        assert_close(graph.to_dense(), (label[:, None] == label) / 200)


@pytest.mark.parametrize("normalize", ["softmax", "sparsemax"])
def test_few_ties_are_listed(normalize):
    x = features(1500, 8)
    twice, value = x.repeat(2, 1), features(3000, 2)
    graph = gk.topk_graph(x, twice, 3, scale=0.01, normalize=normalize, ties="all")
    assert isinstance(graph, StoredGraph)
    want = gk.topk_attention(x, twice, value, 4, scale=0.01, normalize=normalize)
    check([graph @ value], [want], [x, value])


def test_nan_dropout_and_the_module():
    x, value, batch = torch.ones(400, 2), torch.ones(400, 1), torch.arange(400) // 200
    x[0, 0] = nan
    out = gk.SparseTopKAttention(2, ties="all")(x, x, value, dropout_p=0.5, batch=batch)
    assert out[:200].isnan().all()
    assert abs(out[200:].mean() - 1) < 0.02 and 0.04 < out[200:].std() < 0.1  # 200 keys, not 2
