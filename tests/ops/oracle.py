"""Comparisons with the dense reference that allow exactly what the exactness promise does."""

import copy
from math import inf

import torch
from torch.testing import assert_close

import gsl_kernels as gk
from gsl_kernels import reference
from gsl_kernels.backends.weights import activate

SCORES = ["dot", "cosine", "l2", "Additive", "WeightedCosine", "WeightedL1", "GATv2"]
DTYPES = [torch.float32, torch.float64, torch.float16, torch.bfloat16]


def make_score(name, dim, dtype=torch.float32):
    if name.islower():
        return name
    score = gk.scores.WeightedCosine(dim, 2) if name == "WeightedCosine" else None
    score = score or getattr(gk.scores, name)(dim)
    return score.double() if dtype == torch.float64 else score


def on_cpu(score):
    return score if isinstance(score, str) else copy.deepcopy(score).cpu()


def _terms(query, key, score):
    """Σ|terms of the score| for each pair, or a bound on it."""
    if score == "l2":
        return -reference.score_matrix(query, key, score)
    if not isinstance(score, str):
        score = copy.deepcopy(score)
        for parameter in score.parameters():
            parameter.detach().abs_()
    if isinstance(score, gk.scores.WeightedL1):
        return reference.score_matrix(query, key, score)
    return reference.score_matrix(query.abs(), key.abs(), score)


@torch.no_grad()
def check_topk(top, query, key, k, score="dot", **options):
    """Right counts, eligible and distinct keys, right values, and no better key left out."""
    score = on_cpu(score)
    z, eligible = reference.logits(query, key, score, **options)
    values, indices, kept = top.values, top.indices, top.mask
    assert indices.shape == values.shape == (*z.shape[:-1], min(k, key.shape[-2]))
    assert indices.dtype == torch.int64
    assert values.dtype == (torch.float64 if query.dtype == torch.float64 else torch.float32)
    assert torch.equal(kept, torch.arange(kept.shape[-1]) < eligible.sum(-1, keepdim=True))
    assert (indices[~kept] == -1).all() and (values[~kept] == -inf).all()
    if not indices.numel():
        return
    at = indices.clamp_min(0)
    times = torch.zeros_like(z).scatter_add_(-1, at, kept.double())
    assert (times <= eligible).all()

    terms = _terms(query, key, score) * options.get("scale", 1)
    mask = options.get("attn_mask")
    if mask is not None and mask.dtype != torch.bool:
        terms = terms + mask.double().abs().nan_to_num(posinf=0)
    if options.get("rows") is not None:
        terms = terms[..., options["rows"], :]
    # Promise 1. A cosine first scales its rows to length 1, which rounds too.
    cosine = score == "cosine" or isinstance(score, gk.scores.WeightedCosine)
    steps = query.shape[-1] * getattr(score, "heads", 1) + (6 if cosine else 2)
    error = terms * steps * torch.finfo(values.dtype).eps
    want = activate(z.gather(-1, at), getattr(score, "slope", 1))
    assert ((values - want).abs() <= error.gather(-1, at))[kept].all()
    assert (values[..., 1:] <= values[..., :-1]).all()
    worst_kept = (z + error / 2).masked_fill(times == 0, inf).amin(-1)
    best_left = (z - error / 2).masked_fill(~eligible | (times > 0), -inf).amax(-1)
    assert (best_left <= worst_kept).all()


def check_same_as_reference(ops, query, key, k, **options):
    """For inputs whose scores are exact, so that even ties must agree."""
    top = ops.topk(query, key, k, **options)
    values, indices = reference.topk(query, key, k, **options)
    assert torch.equal(top.indices, indices)
    assert_close(top.values.double(), values, rtol=1e-6, atol=0, equal_nan=True)
    return top


def check_attention(ops, query, key, value, k, tolerance=1e-10, **options):
    """Outputs, and the gradients of every tensor that wants one, the score's included."""
    score = options.pop("score", "dot")
    tensors = [x for x in (query, key, value, *options.values()) if torch.is_tensor(x)]
    tensors = [x for x in tensors if x.requires_grad]
    results, grad = [], None
    for attend, own in ((ops.attention, score), (reference.topk_attention, on_cpu(score))):
        out = attend(query, key, value, k, score=own, **options)
        grad = torch.randn_like(out) if grad is None else grad.double()
        inputs = tensors + ([] if isinstance(own, str) else list(own.parameters()))
        grads = torch.autograd.grad(out, inputs, grad, materialize_grads=True) if inputs else ()
        results.append([x.double().cpu() for x in (out, *grads)])
    assert_close(*results, rtol=tolerance, atol=tolerance)
    return results[0]
