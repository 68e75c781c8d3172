"""The CPU select's fast routes against its exact scan, which they must equal bit for bit.

A key bias of zero changes no score, but rules out the screens, the triangle and the tree. Each test
asserts the route that was taken, and most demand it, whether or not it would pay at their size.
"""

import platform
from math import inf, nan
from unittest import mock

import pytest
import torch
from torch.testing import assert_close

import gsl_kernels as gk
from gsl_kernels.backends import cpu
from ops.oracle import SCORES, check_same_as_reference, check_topk, make_score

HAS_SCREENS = platform.machine() in ("x86_64", "AMD64")
NOT_FINITE = ("nan", "inf")


class Plain(gk.scores.Score):
    def __init__(self, dim, pair):
        super().__init__(dim)
        self.pair = pair

    def lower(self, query, key):
        return gk.scores.Lowered(self.pair, query, key, key_bias=key.new_zeros(key.shape[:-1]))


@pytest.fixture(autouse=True)
def _two_threads():
    """The choice of route depends on the number of threads."""
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


def traced(function, *args, demand=(), **options):
    """A call's result, and the names of the routes that it took."""
    taken = torch.tensor([-(name in demand) for name in cpu.native.routes])
    select = cpu.native.select

    def recording(fields, threads):
        select(fields | {"routes": taken}, threads)

    with mock.patch.object(cpu.native, "select", recording):
        result = function(*args, **options)
    return result, {name for name, on in zip(cpu.native.routes, taken, strict=True) if on > 0}


def check_route(route, query, key, k, pair, demand=(), **options):
    """Checks that the call takes `route`, and gives the exact scan's bits. Returns its record."""
    got, routes = traced(gk.topk, query, key, k, pair, demand=demand, **options)
    want, plain = traced(gk.topk, query, key, k, Plain(query.shape[-1], pair), **options)
    assert_close(tuple(got), tuple(want), rtol=0, atol=0, equal_nan=True)
    assert plain - {"split_keys"} == {"exact"}
    route = "exact" if route.endswith("screen") and not HAS_SCREENS else route
    assert routes - {"triangle", "split_keys", "unsettled"} == {route}
    return routes


def check_demand(route, *args, also=(), **options):
    return check_route(route, *args, demand=(route, *also), **options)


@pytest.fixture(params=["int16_screen", "int8_screen"])
def screen(request, cpu_ops):
    if request.param == "int8_screen" and cpu_ops.name != "avx2":
        pytest.skip("only AVX2 has it")
    return request.param


def spoil(x, value):
    x[len(x) // 2, 0] = value
    return x


DATA = {
    "normal": lambda x: x,
    "offset": lambda x: x + 100,
    "far clusters": lambda x: x + 1e4 * (x[:, :1] > 0),
    "duplicates": lambda x: x[torch.randint(40, (len(x),))],
    "near duplicates": lambda x: x[torch.randint(150, (len(x),))] + 1e-4 * x,
    "integers": lambda x: x.round(),
    "sorted": lambda x: x.abs() * torch.linspace(1, 50, len(x))[:, None],
    "uneven norms": lambda x: x * torch.randn(len(x), 1).mul(4).exp(),
    "one large column": lambda x: torch.cat([x[:, :1] * 1e6, x[:, 1:]], 1),
    "zero rows": lambda x: x * (x[:, :1] > -1),
    "tiny": lambda x: x * 1e-17,
    "underflow": lambda x: x * 1e-22,
    "huge": lambda x: x * 1e14,
    "nan": lambda x: spoil(x, nan),
    "inf": lambda x: spoil(x, inf),
}
PAIRS = pytest.mark.parametrize("pair", ["dot", "l2"])


@PAIRS
@pytest.mark.parametrize("kind", DATA)
def test_screen_and_triangle(screen, kind, pair):
    x = DATA[kind](torch.randn(790, 33))  # too few queries for a probe, which might refuse
    route = "exact" if kind in NOT_FINITE else screen
    routes = check_route(route, x[300:500], x, 7, pair, demand=[screen])
    if HAS_SCREENS and kind == "far clusters":
        assert "unsettled" in routes
    for demanded, taken in ((screen, route), ("exact", "exact")):
        demand = [demanded, "triangle"]
        assert "triangle" in check_route(taken, x, x, 5, pair, demand, exclude_self=True)


@PAIRS
def test_a_probe_accepts_some_copies_but_not_all(screen, pair):
    x = torch.randn(2000, 70)
    for copies in (1, 20):  # every copy of the k-th key is a candidate
        key = x[torch.arange(len(x)) // copies]
        check_demand(screen, x[:900], key, 3, pair)
    check_route("exact", x[:900], x[:1].repeat(2000, 1), 3, pair, demand=[screen])


def test_a_screen_is_chosen_where_it_pays(cpu_ops):
    query, key = torch.randn(800, 128), torch.randn(4000, 128)
    check_route("int8_screen" if cpu_ops.name == "avx2" else "int16_screen", query, key, 4, "dot")
    check_route("exact", query, key[:50], 4, "dot")
    check_route("exact", query, key[torch.arange(4000) % 4], 4, "dot")


@pytest.mark.parametrize("queries", [16, 17, 45])
def test_a_screen_keeps_what_its_probe_found(screen, queries):
    check_demand(screen, torch.randn(2, queries, 20), torch.randn(20_000, 20), 3, "l2")


@PAIRS
@pytest.mark.parametrize("kind", [*DATA, "ties in float32", "beyond float32"])
def test_float64_screen(cpu_ops, kind, pair):
    own = {
        "ties in float32": lambda x: x[torch.randint(200, (len(x),))] + 1e-9 * x,
        "beyond float32": lambda x: x * 1e60,
    }
    x = (DATA | own)[kind](torch.randn(900, 33, dtype=torch.float64))
    route = "exact" if kind in (*NOT_FINITE, "beyond float32") else "float32_screen"
    routes = check_route(route, x[300:500], x, 3, pair, ["float32_screen"], scale=0.5)
    if HAS_SCREENS and kind in ("normal", "ties in float32"):
        assert ("unsettled" in routes) == (kind == "ties in float32")
    if kind == "normal":
        mask = torch.ones(900, 900).tril().bool()
        check_demand(route, x, x, 5, pair, exclude_self=True, attn_mask=mask)
        check_demand(route, x.expand(2, -1, -1), x, 1, pair, ptr=torch.tensor([0, 2, 900]))


def leaning(x):
    """Entries that int8 rounds all one way, by nearly half a step: the worst case of its bound."""
    x = torch.cat([torch.full_like(x[:, :1], 90), (x[:, 1:] * 21).round().clamp(-89, 89)], 1)
    x[:, 1:] += 0.49 * x[:, 1:].sign() * torch.randn(len(x), 1).sign()
    return torch.cat([x[::2], -x[::2]])


BYTE_DATA = {
    "signs": lambda x: x.sign() + x / 100,  # the longest chunks
    "peaks": lambda x: x + 5 * x.sign() * (torch.arange(x.shape[1]) % 33 == 0),  # four in a word
    "leaning": leaning,
    "small": lambda x: x * 1e-12,
    "a few zero rows": lambda x: x * (torch.arange(len(x)) % 400 > 0)[:, None],
    **{kind: DATA[kind] for kind in ("normal", "offset", "zero rows")},
}


@PAIRS
@pytest.mark.parametrize("kind", BYTE_DATA)
def test_screen_at_the_limits_of_its_integers(screen, kind, pair):
    x = BYTE_DATA[kind](torch.randn(3000, 131))
    check_demand(screen, x[:500], x, 2, pair)


@pytest.mark.parametrize("dim", [*range(16, 25), 63, 64, 65, 1024, 1100])
def test_screen_of_any_width(screen, dim):
    x = torch.randn(300, dim)
    check_demand(screen, x[:21], x, 3, "l2")


@PAIRS
def test_screen_with_scopes_and_heads(screen, pair):
    query, key = torch.randn(2, 2, 1900, 40), torch.randn(2, 1, 1900, 40)
    batch = (torch.arange(1900) >= 5).long() + (torch.arange(1900) >= 1800)
    check_demand(screen, query, key, 4, pair, batch=batch, rows=torch.randperm(1900)[:300])
    mask = torch.rand(1900) < 0.5
    check_demand(screen, query[0], key[0], 4, pair, is_causal=True, attn_mask=mask)
    assert "triangle" in check_demand(screen, key, key, 4, pair, also=["triangle"])


def stable_topk(scores, k):
    """The promised order: NaN first, ties to the lower index, and -inf as padding."""
    values, indices = (x[..., :k] for x in scores.sort(descending=True, stable=True))
    return values, indices.masked_fill(values == -inf, -1)


# Each key's one feature is its score.
RANKS = {
    "normal": torch.randn,
    "ties": lambda m: torch.randn(m).round(),
    "equal": torch.ones,
    "ascending": lambda m: torch.arange(float(m)),
    "periodic": lambda m: torch.randn(m) + 100 * (torch.arange(m) % 32 == 5),
    "not finite": lambda m: torch.randn(m).index_put(
        (torch.randint(m, (9,)),), torch.tensor([nan, nan, inf]).repeat(3)
    ),
    "mostly nan": lambda m: torch.randn(m).masked_fill(torch.rand(m) < 0.7, nan),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("kind", RANKS)
def test_any_k_of_any_number_of_keys(cpu_ops, kind, dtype):
    """Sizes either side of where the sieve starts, takes a floor, uses quads, and stops."""
    for m, queries in ((47, 9), (97, 17), (700, 2), (3300, 1), (3300, 11)):
        key, query = RANKS[kind](m).to(dtype)[:, None], torch.randint(1, 4, (queries, 1)).to(dtype)
        visible = torch.rand(queries, m) < torch.rand(queries, 1) ** 3
        for k in (1, 8, 20, m // 8, m // 2 - 1, m // 2 + 1, m):
            for mask in (None, visible):
                scores = query @ key.T
                want = stable_topk(scores if mask is None else scores.where(mask, -inf), k)
                got = gk.topk(query, key, k, attn_mask=mask)
                assert_close((got.values, got.indices), want, rtol=0, atol=0, equal_nan=True)


def test_a_key_that_scores_minus_infinity_is_not_padding(cpu_ops):
    key = torch.full((900, 1), -inf).index_fill(0, torch.tensor([800]), 1)
    top = gk.topk(torch.ones(20, 1), key, 4, attn_mask=torch.arange(900) >= 500)
    assert top.indices.tolist() == [[800, 500, 501, 502]] * 20


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", [name for name in SCORES if name != "Additive"])
def test_few_queries_have_the_bits_of_many(cpu_ops, name, dtype):
    for dim in (16, 17, 18, 39):
        score = make_score(name, dim)
        score = score if isinstance(score, str) else score.to(dtype)
        query, key = torch.randn(2, 9, dim, dtype=dtype), torch.randn(2, 333, dim, dtype=dtype)
        want = gk.topk(query, key, 40, score)
        for count in (1, 2, 3):
            got, routes = traced(gk.topk, query, key, 40, score, rows=torch.arange(count))
            assert routes == {"few_queries"} or count > 1
            assert_close(list(got), [x[:, :count] for x in want], rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_attention_has_the_same_bits_without_gradients(cpu_ops, dtype):
    query, key = torch.randn(2, 19, 16, dtype=dtype), torch.randn(2, 300, 16, dtype=dtype)
    mask = torch.rand(19, 300) < torch.linspace(0, 1, 19)[:, None]
    for k, width in ((1, 1), (5, 2), (9, 17), (130, 64), (400, 150)):
        value = spoil(torch.randn(600, width, dtype=dtype), nan).view(2, 300, width)
        got, _ = traced(gk.topk_attention, query, key, value, k, mask, demand=["float32_screen"])
        want = gk.topk_attention(query, key, value.requires_grad_(), k, mask)
        assert_close(got, want, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("queries", [1, 3])
def test_heads_that_share_keys_give_what_copies_of_the_keys_do(cpu_ops, queries):
    query, (key, value) = torch.randn(2, 6, queries, 20), torch.randn(2, 2, 2, 150, 20)
    shapes = ((150,), (2, 1, 1, 150), (2, 1, queries, 150), (2, 6, queries, 150))
    masks = [torch.randn(shape) for shape in shapes]
    scopes = [{}, {"is_causal": True}, *({"attn_mask": x} for x in masks)]
    scopes += [{"exclude_group": (torch.arange(queries), torch.arange(150) % 4)}]
    scopes += [{"attn_mask": masks[2] > 0, "rows": torch.tensor([queries - 1])}]
    copies = [x.repeat_interleave(3, 1) for x in (key, value)]
    for scope in scopes:
        got = gk.topk_attention(query, key, value, 9, enable_gqa=True, **scope)
        assert torch.equal(got, gk.topk_attention(query, *copies, 9, **scope))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("kind", DATA)
def test_tree(cpu_ops, kind, dtype):
    x = DATA[kind](torch.randn(900, 3, dtype=dtype))
    check_route("tree", x, x, 9, "l2", exclude_self=True)
    check_route("tree", x, DATA["integers"](torch.randn(777, 3, dtype=dtype)), 1, "l2")


def test_tree_with_scopes_and_heads(cpu_ops):
    batch = torch.repeat_interleave(torch.tensor([1, 1500, 0, 33, 1400]))
    x = torch.randn(2, len(batch), 2)
    check_route("tree", x, x, 20, "l2", batch=batch)
    check_route("tree", x, x[0], 3, "l2", batch=batch, rows=torch.randperm(len(batch))[:2500])
    check_route("tree", x, x, 3, "l2", batch=batch, key_batch=batch.clamp(1, 3), exclude_self=True)
    check_route("tree", x, x, 3, "l2", is_causal=True)
    cloud = torch.rand(5000, 8)
    check_demand("tree", cloud, cloud, 4, "l2")


@PAIRS
@pytest.mark.parametrize("kind", ["normal", "integers", "nan", "inf"])
def test_mostly_zero_rows(cpu_ops, kind, pair):
    x = DATA[kind](torch.randn(150, 130) * 3 * (torch.rand(150, 130) < 0.03))
    # Too few queries to repay listing the keys' non-zeros.
    few, routes = traced(gk.topk, x[:100], x, 6, pair, demand=["exact"])
    assert routes - {"split_keys"} == {"exact"}
    got, routes = traced(gk.topk, x, x, 6, pair, demand=["exact"])
    suits = kind == "integers" or (kind, pair) == ("normal", "dot")
    assert routes == {"nonzeros" if suits else "exact"}
    assert_close([y[:100] for y in got], list(few), rtol=0, atol=0, equal_nan=True)
    if kind == "integers":
        check_same_as_reference(cpu_ops, x, x, 6, score=pair)


def test_additive_scores_rank_the_keys_once(cpu_ops):
    x, score = torch.randn(300, 5), make_score("Additive", 5)
    options = {"exclude_self": True, "ptr": torch.tensor([0, 3, 300])}
    got, routes = traced(gk.topk, x, x, 6, score, **options)
    want, masked = traced(gk.topk, x, x, 6, score, attn_mask=torch.ones(300) > 0, **options)
    assert (routes, masked) == ({"additive"}, {"exact"})
    assert_close(tuple(got), tuple(want), rtol=0, atol=0)


def test_sparse_features_take_the_csr_route(cpu_ops):
    x = torch.randn(100, 30) * (torch.rand(100, 30) < 0.2)
    got, routes = traced(gk.topk, x.to_sparse(), x.to_sparse(), 6)
    assert routes == {"csr"}
    assert_close(tuple(got), tuple(gk.topk(x, x, 6)), rtol=0, atol=0)


@pytest.mark.parametrize("k", [1, 12])
def test_few_queries_share_out_the_keys(cpu_ops, k):
    query, key = torch.randn(5, 9).round(), torch.randn(20_000, 9).round()
    _, routes = traced(check_same_as_reference, cpu_ops, query, key, k)
    assert routes == {"exact", "split_keys"}


def test_many_keys_are_shared_out_for_hundreds_of_queries(cpu_ops):
    query, key = torch.randn(300, 48).round(), torch.randn(9000, 48).round()
    want = (query.double() @ key.double().T).sort(descending=True, stable=True).indices[:, :2]
    for queries in (300, 70):
        top, routes = traced(gk.topk, query[:queries], key, 2)
        assert torch.equal(top.indices, want[:queries]) and "split_keys" in routes


@pytest.mark.parametrize("name", SCORES)
def test_results_do_not_depend_on_threads(cpu_ops, name):
    score, inputs = make_score(name, 24), [torch.randn(1600, 24, requires_grad=True) for _ in "qv"]
    results = []
    for threads in (1, 3):
        torch.set_num_threads(threads)
        out = gk.topk_attention(inputs[0], *inputs, 8, score=score)
        results.append((out, *torch.autograd.grad(out.square().sum(), inputs)))
    assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("name", SCORES)
def test_neighbours_do_not_depend_on_the_rest_of_the_batch(cpu_ops, name):
    score, x = make_score(name, 40), DATA["near duplicates"](torch.randn(1500, 40))
    alone = gk.topk(x[1403:], x[1403:], 6, score)
    together = gk.topk(x, x, 6, score, ptr=torch.tensor([0, 1403, 1500]))
    assert torch.equal(together.indices[1403:] - 1403, alone.indices)
    check_topk(alone, x[1403:], x[1403:], 6, score)


def test_more_than_2_to_the_31_elements():
    """A mask whose storage is that large. Pages that are never written take no memory."""
    mask = torch.empty(2**15 + 2, 2**16, dtype=torch.bool)
    mask[-1] = torch.arange(2**16) % 1000 == 999
    query, key = torch.ones(len(mask), 1), torch.arange(2.0**16)[:, None]
    top = gk.topk(query, key, 2, attn_mask=mask, rows=torch.tensor([len(mask) - 1]))
    assert top.indices.tolist() == [[64_999, 63_999]]
