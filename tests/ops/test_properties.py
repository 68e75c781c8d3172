"""Random combinations of every option, against the dense reference."""

from math import inf

import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from ops.oracle import (
    DTYPES,
    SCORES,
    check_attention,
    check_same_as_reference,
    check_topk,
    make_score,
)


def for_examples(ops, count):
    """Runs the decorated function at once, on a fixed sequence of draws."""

    def run(check):
        rules = settings(
            max_examples=count // 8 if ops.slow else count,
            derandomize=True,
            deadline=None,
            database=None,
            suppress_health_check=list(HealthCheck),
        )
        rules(given(st.data())(lambda data: check(data.draw)))()

    return run


def draw_problem(draw, ops, dtype, heads=True):
    """Query, key, k and options."""
    torch.manual_seed(draw(st.integers(0, 2**16)))
    sizes = [37, 1, 2, 16, 17, 50, 0] + ([] if ops.slow else [97, 130, 260])
    n, m = draw(st.sampled_from(sizes)), draw(st.sampled_from(sizes))
    d = draw(st.sampled_from([5, 1, 2, 3, 8, 16, 17, 33]))
    lead, key_lead = draw(
        st.sampled_from([((), ()), ((2,), (2,)), ((3,), ()), ((2, 2), (2, 1)), ((2, 1), (1, 2))])
    )
    lead, key_lead = (lead, key_lead) if heads else ((), ())
    query = torch.randn(*lead, n, d).to(dtype)
    key = query if draw(st.booleans()) else torch.randn(*key_lead, m, d).to(dtype)
    m = key.shape[-2]
    options = {"is_causal": draw(st.booleans()), "exclude_self": draw(st.booleans()) and n == m}
    if draw(st.booleans()):
        graphs = draw(st.sampled_from([3, 1, 20]))
        options["batch"] = torch.randint(graphs, (n,)).sort().values
        if key is not query:
            options["key_batch"] = torch.randint(graphs, (m,)).sort().values
    if draw(st.booleans()):
        options["rows"] = torch.randperm(n)[: draw(st.integers(0, n))]
    shape = draw(st.sampled_from([None, None, (n, m), (m,), (n, 1), (*lead, n, m)]))
    if shape is not None:
        mask = torch.rand(shape) < 0.7
        if draw(st.booleans()):
            mask = torch.randint(-2, 3, shape).to(dtype).masked_fill(~mask, -inf)
        options["attn_mask"] = mask
    if draw(st.booleans()):
        options["scale"] = draw(st.sampled_from([0.5, torch.tensor(2.0, dtype=torch.float64)]))
    return query, key, draw(st.sampled_from([3, 1, 8, 9, 16, 20, 70])), options


def test_topk_is_exact(ops):
    @for_examples(ops, 120)
    def _(draw):
        dtype = draw(st.sampled_from([torch.float32, *DTYPES]))
        query, key, k, options = draw_problem(draw, ops, dtype)
        score = make_score(draw(st.sampled_from(SCORES)), query.shape[-1], dtype)
        top = ops.topk(query, key, k, score, **options)
        check_topk(top, query, key, k, score, **options)


def test_ties_go_to_the_lower_index(ops):
    @for_examples(ops, 60)
    def _(draw):
        query, key, k, options = draw_problem(draw, ops, draw(st.sampled_from(DTYPES)))
        score = draw(st.sampled_from(["dot", "l2"]))
        check_same_as_reference(ops, query.round(), key.round(), k, score=score, **options)


def test_attention_and_its_gradients(ops):
    @for_examples(ops, 60)
    def _(draw):
        query, key, k, options = draw_problem(draw, ops, torch.float64)
        name = draw(st.sampled_from(SCORES))
        if query.shape[-1] < 3 or 0 in (query.numel(), key.numel()):
            name = "dot"  # with one feature, cosines and some weighted sums tie in theory only
        value = torch.randn(*key.shape[:-1], draw(st.sampled_from([4, 1, 19])), dtype=key.dtype)
        for x in (query, key, value, *options.values()):
            if torch.is_tensor(x) and x.is_floating_point():
                x.requires_grad_()
        normalize = draw(st.sampled_from(["softmax", "sparsemax"]))
        score = make_score(name, query.shape[-1], torch.float64)
        if name == "WeightedL1":  # ReLU's flat part ties many kept scores
            normalize = "softmax"
        check_attention(ops, query, key, value, k, score=score, normalize=normalize, **options)
