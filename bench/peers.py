"""What a user would write without this package. Each function prepares a call to be timed."""

from collections.abc import Callable
from math import inf

import entmax
import faiss
import torch
from scipy.spatial import cKDTree
from sklearn.neighbors import NearestNeighbors
from torch import Tensor
from torch.nn.functional import normalize, scaled_dot_product_attention
from torch_geometric.utils import to_dense_batch

import gsl_kernels as gk

OURS = "gsl-kernels"
CHUNK = 1 << 22
"""Scores held at a time: within 3% of the best power of two at d = 64 and at d = 512."""


def faiss_topk(query: Tensor, key: Tensor, k: int, score: str) -> object:
    if score == "cosine":
        query, key = normalize(query.float()), normalize(key.float())
    metric = faiss.METRIC_L2 if score == "l2" else faiss.METRIC_INNER_PRODUCT
    return faiss.knn(query.float().numpy(), key.float().numpy(), k, metric=metric)


def sklearn_topk(query: Tensor, key: Tensor, k: int, score: str) -> object:
    if score == "cosine":  # its Euclidean search is fused, and its cosine search is not
        query, key = normalize(query), normalize(key)
    index = NearestNeighbors(n_neighbors=k, algorithm="brute").fit(key.numpy())
    return index.kneighbors(query.numpy())


def tree_topk(query: Tensor, key: Tensor, k: int, score: str) -> object:
    return cKDTree(key.numpy()).query(query.numpy(), k, workers=torch.get_num_threads())


def _scorer(
    query: Tensor, key: Tensor, score: str | gk.scores.Score
) -> tuple[Tensor, Callable[[Tensor], Tensor], int]:
    """The queries, a function from some of them to their scores, and its temporaries per score."""
    if isinstance(score, gk.scores.Additive):
        v = key @ score.key_weight
        return query, lambda q: (q @ score.query_weight)[:, None] + v, 1
    if isinstance(score, gk.scores.WeightedCosine):
        query, key = (normalize(x[:, None] * score.weight, dim=-1).flatten(1) for x in (query, key))
    elif isinstance(score, gk.scores.WeightedL1):
        return query, lambda q: (q[:, None] - key).abs_() @ score.weight, key.shape[-1]
    elif isinstance(score, gk.scores.GATv2):
        relu = torch.nn.functional.leaky_relu_
        return query, lambda q: relu(q[:, None] + key, 0.2) @ score.weight, key.shape[-1]
    elif score == "cosine":
        query, key = normalize(query, dim=-1), normalize(key, dim=-1)
    elif score == "l2":
        bias = key.square().sum(-1).unsqueeze(-2) / -2
        return query, lambda q: (q @ key.mT).add_(bias), 1
    return query, lambda q: q @ key.mT, 1


@torch.no_grad()
def chunked_topk(
    query: Tensor, key: Tensor, k: int, score: str | gk.scores.Score, causal: bool = False
) -> Tensor:
    """The indices, from a matrix product and `topk` on a few rows at a time."""
    if query.dtype.itemsize == 2:  # scores rounded to 16 bits would rank wrongly
        query, key = query.float(), key.float()
    query, scores_of, width = _scorer(query, key, score)
    step, found = max(1, CHUNK // (key.shape[:-1].numel() * width), 32 // width), []
    for start in range(0, query.shape[-2], step):
        scores = scores_of(query[..., start : start + step, :])
        if causal:
            scores += torch.full(scores.shape[-2:], -inf).triu_(start + 1)
        found.append(scores.topk(k).indices)
    return found[0] if len(found) == 1 else torch.cat(found, -2)


@torch.no_grad()
def padded_topk(x: Tensor, batch: Tensor, k: int) -> Tensor:
    x, real = to_dense_batch(x, batch)
    return (x @ x.mT).masked_fill_(~real[:, None], -inf).topk(k).indices[real]


def looped_topk(find: Callable[..., object], x: Tensor, batch: Tensor, k: int) -> object:
    return [find(g, g, min(k, len(g)), "dot") for g in x.split(batch.bincount().tolist())]


def _logits(query: Tensor, key: Tensor) -> Tensor:
    return query * query.shape[-1] ** -0.5 @ key.mT


def _masked_softmax(logits: Tensor, k: int) -> Tensor:
    return logits.masked_fill(logits < logits.detach().topk(k).values[..., -1:], -inf).softmax(-1)


def _gathered(query: Tensor, key: Tensor, value: Tensor, k: int) -> Tensor:
    index = chunked_topk(query, key, k, "dot")
    keys, values = (x.index_select(0, index.flatten()).view(*index.shape, -1) for x in (key, value))
    weights = ((query[:, None] * keys).sum(-1) * query.shape[-1] ** -0.5).softmax(-1)
    return (weights[..., None] * values).sum(1)


def _sdpa(query: Tensor, key: Tensor, value: Tensor, k: int) -> Tensor:
    # Its fused kernel needs four dimensions.
    return scaled_dot_product_attention(*(x[None, None] for x in (query, key, value)))[0, 0]


ATTENTION: dict[str, Callable[[Tensor, Tensor, Tensor, int], Tensor]] = {
    "dense masked top-k": lambda q, key, v, k: _masked_softmax(_logits(q, key), k) @ v,
    "dense softmax": lambda q, key, v, k: _logits(q, key).softmax(-1) @ v,
    "sparsemax": lambda q, key, v, k: entmax.sparsemax(_logits(q, key)) @ v,
    "SDPA": _sdpa,
    "chunked top-k": _gathered,
}


def padded_attention(query: Tensor, key: Tensor, value: Tensor, k: int, batch: Tensor) -> Tensor:
    (query, real), (key, _), (value, _) = (to_dense_batch(x, batch) for x in (query, key, value))
    return (_masked_softmax(_logits(query, key).masked_fill(~real[:, None], -inf), k) @ value)[real]
