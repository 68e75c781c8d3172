"""Bad arguments raise the right error, and the message names the argument."""

from math import inf, nan

import pytest
import torch

import gsl_kernels as gk

X, EDGES = torch.ones(4, 3), torch.tensor([[0, 1], [1, 3]])
ids = torch.tensor

BAD = [
    (TypeError, "query", {"query": [[1.0]]}),
    (TypeError, "query", {"query": X.long()}),
    (ValueError, "query", {"query": X[0]}),
    (TypeError, "key", {"key": X.double()}),
    (ValueError, "key", {"key": X[:, :2]}),
    (ValueError, "key", {"key": X.to("meta")}),
    (ValueError, "key", {"key": X[:1].expand(2**31, 3)}),
    (ValueError, "broadcast", {"query": X.expand(2, 4, 3), "key": X.expand(3, 4, 3)}),
    (ValueError, "value", {"value": X[:3]}),
    (
        ValueError,
        "heads",
        {"query": X.expand(3, 4, 3), "key": X.expand(2, 4, 3), "enable_gqa": True},
    ),
    (ValueError, "k must", {"k": 0}),
    (TypeError, "k must", {"k": 2.0}),
    (TypeError, "k must", {"k": True}),
    (ValueError, "score", {"score": "euclid"}),
    (TypeError, "score", {"score": torch.nn.Linear(3, 3)}),
    (ValueError, "score", {"score": gk.scores.GATv2(5)}),
    (ValueError, "score", {"score": gk.scores.GATv2(3).to("meta")}),
    *[(ValueError, "scale", {"scale": x}) for x in (0, -1.0, inf, nan, ids(-1.0), X[0])],
    (TypeError, "scale", {"scale": "1"}),
    (TypeError, "attn_mask", {"attn_mask": torch.ones(4, 4, dtype=torch.int64)}),
    (ValueError, "attn_mask", {"attn_mask": torch.ones(4, 5)}),
    (ValueError, "batch must be sorted", {"batch": ids([0, 1, 0, 1])}),
    (ValueError, "batch", {"batch": ids([-1, 0, 0, 1])}),
    (ValueError, "batch", {"batch": ids([0, 1])}),
    (TypeError, "batch", {"batch": X[:, 0]}),
    (ValueError, "key_batch", {"batch": ids([0, 0, 1, 1]), "key_batch": ids([1, 1, 0, 0])}),
    (ValueError, "key_batch", {"key_batch": ids([0, 0, 1, 1])}),
    (ValueError, "key_batch", {"query": X[:2], "batch": ids([0, 1])}),
    (ValueError, "not both", {"batch": ids([0, 0, 1, 1]), "ptr": ids([0, 2, 4])}),
    *[(ValueError, "ptr", {"ptr": ids(x)}) for x in ([1, 4], [0, 9], [0, 3, 2, 4])],
    (ValueError, "key_ptr", {"ptr": ids([0, 2, 4]), "key_ptr": ids([0, 4])}),
    (IndexError, "rows", {"rows": ids([4])}),
    (IndexError, "rows", {"rows": ids([-1])}),
    (ValueError, "rows", {"rows": ids([1, 1])}),
    (TypeError, "rows", {"rows": ids([True, False, True, True])}),
    (ValueError, "dropout_p", {"dropout_p": 1.5}),
    (TypeError, "is_causal", {"is_causal": 1}),
    (ValueError, "normalize", {"normalize": "entmax"}),
    (ValueError, "ties", {"ties": "last"}),
    (ValueError, "backend", {"backend": "opencl"}),
]


@pytest.mark.parametrize(("error", "text", "changes"), BAD)
def test_attention(error, text, changes):
    with pytest.raises(error, match=text):
        gk.topk_attention(**{"query": X, "key": X, "value": X, "k": 2, **changes})


def graph():
    return gk.Graph.from_edge_index(EDGES)


@pytest.mark.parametrize(
    ("error", "text", "call"),
    [
        (IndexError, "indices", lambda: gk.edge_scores(X, X, torch.full((4, 1), 4))),
        (IndexError, "indices", lambda: gk.edge_scores(X, X, torch.full((4, 1), -2))),
        (ValueError, "indices", lambda: gk.edge_scores(X, X, EDGES)),
        (ValueError, "k must", lambda: gk.SparseTopKAttention(0)),
        (ValueError, "negative_slope", lambda: gk.scores.Additive(3, -0.1)),
        (IndexError, "edge_index", lambda: gk.Graph.from_edge_index(EDGES, None, 3)),
        (IndexError, "edge_index", lambda: gk.Graph.from_edge_index(-EDGES)),
        (ValueError, "edge_index", lambda: gk.Graph.from_edge_index(EDGES[0])),
        (ValueError, "edge_weight", lambda: gk.Graph.from_edge_index(EDGES, X[0])),
        (ValueError, "x must", lambda: graph() @ X.T),
        (TypeError, "other", lambda: graph() + X),
        (ValueError, "other", lambda: graph() + gk.Graph.from_edge_index(EDGES, None, 5)),
        (ValueError, "rows", lambda: graph().scale(X[0])),
        (ValueError, "p must", lambda: graph().dropout(-0.1, 0)),
        (IndexError, "nodes", lambda: graph().subgraph(ids([4]))),
        (ValueError, "sample", lambda: gk.lowest_degree_nodes(EDGES, 4, 1.5)),
        (IndexError, "edge_index", lambda: gk.lowest_degree_nodes(EDGES, 3, 1)),
        (ValueError, "sorted", lambda: gk.lowest_degree_nodes(EDGES, 4, 1, ids([0, 1, 0, 1]))),
    ],
)
def test_other_ops(error, text, call):
    with pytest.raises(error, match=text):
        call()
