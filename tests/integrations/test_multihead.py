"""`TopKMultiheadAttention`, against `nn.MultiheadAttention` and inside torch's and PyG's layers."""

import copy
import io
from math import inf

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.export import Dim
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.nn.utils import parametrizations, parametrize, prune
from torch.testing import assert_close
from torch_geometric.nn import GCNConv, GPSConv

import gsl_kernels as gk
from gsl_kernels import TopKMultiheadAttention as TopK
from gsl_kernels import reference
from integrations.forms import counting_compiler, in_form

pytestmark = pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
F64 = torch.float64


def original(embed=8, heads=2, **options):
    mha = nn.MultiheadAttention(embed, heads, dtype=F64, **options)
    for parameter in mha.parameters():
        nn.init.normal_(parameter, std=0.4)
    return mha


def random_mask(kind, *shape):
    """Key 0 stays visible, since torch gives NaN for a row with none."""
    forbidden = torch.rand(shape) < 0.4
    forbidden[..., 0] = False
    if kind == "tail":
        return forbidden.cummax(-1).values
    if kind == "bool":
        return forbidden
    return torch.randn(shape, dtype=F64).masked_fill(forbidden, -inf).requires_grad_()


def assert_same(ours, theirs, leaves):
    """Equal outputs, and equal gradients of a random function of them."""
    assert_close(ours, theirs)
    directions = [torch.randn_like(x) for x in theirs]
    grads = [
        torch.autograd.grad(outs, leaves, directions, materialize_grads=True)
        for outs in (ours, theirs)
    ]
    assert_close(*grads)


def hinted_mask(kind, n, m):
    """Masks that users pass with `is_causal=True`. Only the first two are causal."""
    ahead = torch.arange(m) - torch.arange(n)[:, None]
    return {
        "causal": ahead > 0,
        "causal floats": torch.zeros(n, m, dtype=F64).masked_fill(ahead > 0, -inf),
        "window": ((ahead > 0) | (ahead < -2)) & (torch.arange(m) > 0),
        "alibi": (0.5 * ahead.double()).masked_fill(ahead > 0, -inf).requires_grad_(),
        "cached keys": ahead > max(m - n, 0),
    }[kind]


HINTED = ["causal", "causal floats", "window", "alibi", "cached keys"]


@pytest.mark.filterwarnings("ignore:Support for mismatched")
@pytest.mark.parametrize(("form", "examples"), [("eager", 300), ("compiled", 6), ("exported", 12)])
def test_k_at_least_the_length_gives_torchs_results(form, examples):
    @settings(max_examples=examples, deadline=None, derandomize=True)
    @given(st.randoms(use_true_random=True))
    def check(random):
        torch.manual_seed(random.randrange(1 << 30))
        flags = ("bias", "add_bias_kv", "add_zero_attn", "batch_first")
        options = {name: random.random() < 0.5 for name in flags}
        options |= {name: random.choice([8, 8, 5]) for name in ("kdim", "vdim")}
        heads, training = random.choice([1, 2, 4]), random.random() < 0.5
        mha = original(8, heads, dropout=0.0 if training else 0.5, **options).train(training)
        size, n, m = random.choice([None, 1, 3]), random.randint(1, 11), random.randint(1, 11)

        def rows(count, width):
            lead = (count,) if size is None else (size, count)[:: 1 if mha.batch_first else -1]
            return torch.randn(*lead, width, dtype=F64, requires_grad=True)

        inputs = (rows(n, 8), rows(m, mha.kdim), rows(m, mha.vdim))
        masks = {}
        if padding := random.choice([None, None, "tail", "bool", "float"]):
            masks["key_padding_mask"] = random_mask(padding, *([] if size is None else [size]), m)
        mask, per_head = (
            random.choice([None, "bool", "float", "hint", "hint"]),
            random.random() < 0.5,
        )
        lead = [heads * (size or 1)] * per_head
        if mask == "hint":
            masks["attn_mask"] = hinted_mask(random.choice(HINTED), n, m).expand(*lead, n, m)
        elif mask:
            masks["attn_mask"] = random_mask(mask, *lead, n, m)
        keywords = {
            name: random.random() < 0.6 for name in ("need_weights", "average_attn_weights")
        }
        keywords |= masks | {"is_causal": mask == "hint"}

        ours = in_form(form, TopK.from_mha(mha, m + random.choice([0, 5])), inputs, keywords)
        results = [module(*inputs, **keywords) for module in (ours, mha)]
        assert (results[0][1] is None) == (results[1][1] is None)
        leaves = [x for x in (*inputs, *masks.values(), *mha.parameters()) if x.requires_grad]
        assert_same(*([x for x in result if x is not None] for result in results), leaves)

    check()


@pytest.mark.filterwarnings("ignore:Support for mismatched")
@pytest.mark.parametrize("kind", HINTED)
@pytest.mark.parametrize(("n", "m"), [(5, 9), (300, 300), (300, 290)])
def test_is_causal_does_not_drop_a_mask_that_torch_reads(kind, n, m):
    mha = original(batch_first=True)
    x, y = torch.randn(2, n, 8, dtype=F64), torch.randn(2, m, 8, dtype=F64)
    masks = {"attn_mask": hinted_mask(kind, n, m).detach(), "is_causal": True}
    padded = {"key_padding_mask": random_mask("tail", 2, m), "need_weights": False}
    for options in (masks, masks | padded):
        assert_close(TopK.from_mha(mha, m)(x, y, y, **options), mha(x, y, y, **options))


@pytest.mark.parametrize("entry", [(299, 3), (3, 299), (270, 260), (260, 270)])
def test_one_entry_makes_a_mask_not_causal(entry):
    mha, x, mask = original(), torch.randn(300, 8, dtype=F64), hinted_mask("causal", 300, 300)
    mask[entry] = ~mask[entry]
    options = {"attn_mask": mask, "is_causal": True}
    assert_close(TopK.from_mha(mha, 300)(x, x, x, **options), mha(x, x, x, **options))


@torch.no_grad()
def test_is_causal_with_a_window_in_torchs_fast_path():
    dense = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()
    ours, x = TopK.replace_in(copy.deepcopy(dense), 9), torch.randn(2, 9, 8)
    mask = hinted_mask("window", 9, 9)
    assert_close(ours(x, mask, is_causal=True), dense(x, mask, is_causal=True))


@pytest.mark.parametrize("padding", [None, "tail", "bool", "float"])
@pytest.mark.parametrize("mask", [None, "bool", "float", "causal"])
def test_small_k_keeps_the_best_keys_that_both_masks_allow(padding, mask):
    mha, x = original(batch_first=True), torch.randn(3, 13, 8, dtype=F64, requires_grad=True)
    masks, total = {}, torch.zeros(3, 1, 13, 13, dtype=F64)
    if padding:
        masks["key_padding_mask"] = random_mask(padding, 3, 13)
    if mask in ("bool", "float"):
        masks["attn_mask"] = random_mask(mask, 13, 13)
    for name, one in masks.items():
        one = one[:, None, None] if name == "key_padding_mask" else one
        total = total.masked_fill(one, -inf) if one.dtype == torch.bool else total + one
    out, _ = TopK.from_mha(mha, 3)(x, x, x, **masks, is_causal=mask == "causal")

    heads = nn.functional.linear(x, mha.in_proj_weight, mha.in_proj_bias).view(3, 13, 3, 2, 4)
    dense = reference.topk_attention(
        *heads.permute(2, 0, 3, 1, 4), 3, attn_mask=total, is_causal=mask == "causal"
    )
    leaves = [x, *(one for one in masks.values() if one.requires_grad)]
    assert_same([out], [mha.out_proj(dense.transpose(1, 2).flatten(2))], leaves)


@pytest.mark.parametrize(("bias", "offset"), [(causal_lower_right, 8), (causal_upper_left, 0)])
def test_torchs_causal_biases_as_masks(bias, offset):
    mha, x, y = original(), torch.randn(3, 8, dtype=F64), torch.randn(11, 8, dtype=F64)
    wanted = mha(x, y, y, attn_mask=torch.ones(3, 11, dtype=torch.bool).triu(1 + offset))
    assert_close(TopK.from_mha(mha, 11)(x, y, y, attn_mask=bias(3, 11)), wanted)


@pytest.mark.parametrize("average", [False, True])
@torch.no_grad()
def test_nested_inputs_give_torchs_padded_weights(average):
    mha = nn.MultiheadAttention(8, 2, batch_first=True).eval()
    x = torch.nested.nested_tensor([torch.randn(n, 8) for n in (3, 7, 1)])
    ours, theirs = (f(x, x, x, average_attn_weights=average) for f in (TopK.from_mha(mha, 7), mha))
    assert_close((ours[0].unbind(), ours[1]), (theirs[0].unbind(), theirs[1]))


def test_ragged_batches_match_graph_by_graph():
    attention, sizes = TopK.from_mha(original(add_bias_kv=True), 4), [1, 0, 5, 30]
    x = torch.randn(36, 8, dtype=F64)
    batch = torch.repeat_interleave(torch.tensor(sizes))
    wanted = torch.cat([attention(part, part, part)[0] for part in x.split(sizes)])
    out, weights = attention(x, x, x, batch=batch)
    assert_close(out, wanted)
    assert not weights[:, :36][batch[:, None] != batch].any()
    assert_close(attention(x, x, x, ptr=torch.tensor([0, 1, 1, 6, 36]))[0], wanted)
    assert_close(attention(x[6:9], x, x, batch=batch[6:9], key_batch=batch)[0], wanted[6:9])
    nothing_forbidden = torch.zeros(36, 36, dtype=torch.bool)
    assert_close(attention(x, x, x, attn_mask=nothing_forbidden, batch=batch)[0], wanted)
    for layout in (torch.strided, torch.jagged):
        nested = torch.nested.nested_tensor(list(x.split(sizes)), layout=layout)
        assert_close(
            torch.cat((attention(nested, nested, nested)[0] + nested).unbind()), wanted + x
        )


@pytest.mark.parametrize(("size", "n", "m"), [(2, 5, 5), (0, 5, 5), (2, 0, 5), (2, 5, 0)])
@pytest.mark.parametrize("masked", [False, True])
def test_nothing_to_attend_to_gives_the_output_bias(size, n, m, masked):
    attention = TopK.from_mha(original(batch_first=True), 3)
    x, y = (torch.randn(size, rows, 8, dtype=F64, requires_grad=True) for rows in (n, m))
    mask = torch.zeros(n, m, dtype=F64) if masked else None
    out, weights = attention(x, y, y, torch.ones(size, m, dtype=torch.bool), attn_mask=mask)
    assert_close(out, attention.out_proj.bias.expand(size, n, 8))
    assert weights.shape == (size, n, m) and not weights.any()
    assert not any(grad.any() for grad in torch.autograd.grad(out.sum(), (x, y)))


@pytest.mark.parametrize("kind", [None, "bool", "float", "causal"])
def test_no_matrix_with_both_masks_and_weights(kind, no_matrix):
    n, attention = 1024, TopK.from_mha(original(batch_first=True), 4)
    x = torch.randn(2, n, 8, dtype=F64, requires_grad=True)
    padding = random_mask("bool", 2, n)
    mask = random_mask(kind, n, n).detach() if kind else None
    saved = []
    with (
        no_matrix(n),
        torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t),
    ):
        out, weights = attention(x, x, x, padding, attn_mask=mask, is_causal=kind == "causal")
        out.sum().backward()
        assert weights.shape == (2, n, n) and weights.to_sparse()._nnz() <= 2 * n * 8
    assert sum(t.numel() for t in saved) < n * n // 2


def test_state_dict_and_shared_parameters():
    mha = original(add_bias_kv=True, kdim=3, dropout=0.5).eval()
    mha.q_proj_weight.requires_grad_(False)
    before = torch.get_rng_state()
    ours = TopK.from_mha(mha, 2)
    assert torch.equal(before, torch.get_rng_state())
    assert not ours.training and ours.dropout == 0.5 and not ours.q_proj_weight.requires_grad
    assert all(a is b for a, b in zip(ours.parameters(), mha.parameters(), strict=True))
    fresh = TopK(8, 2, add_bias_kv=True, kdim=3, dtype=F64, k=2)
    fresh.load_state_dict(mha.state_dict())
    mha.load_state_dict(fresh.state_dict())
    inputs = [torch.randn(7, width, dtype=F64) for width in (8, 3, 8)]
    assert_close(fresh(*inputs), ours(*inputs))
    assert not torch.allclose(ours.train()(*inputs)[0], fresh(*inputs)[0])


@pytest.mark.parametrize("padded", [False, True])
def test_transformer_encoder_in_evaluation_is_not_bypassed(padded):
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True)
    dense, x = nn.TransformerEncoder(layer, 2).eval(), torch.randn(3, 12, 8)
    keep = torch.arange(12) < torch.tensor([[12], [5], [9]] if padded else [[12]] * 3)
    options = {"src_key_padding_mask": ~keep} if padded else {}
    sparse, full = (TopK.replace_in(copy.deepcopy(dense), k) for k in (2, 12))
    stored = io.BytesIO()
    torch.save(copy.deepcopy(sparse), stored)
    restored = torch.load(io.BytesIO(stored.getvalue()), weights_only=False)
    wanted = sparse.train()(x, **options)[keep]
    with torch.no_grad():
        assert_close(full(x, **options), dense(x, **options))
        assert not torch.allclose(dense(x, **options)[keep], wanted, atol=1e-3)
        for model in (sparse.eval(), restored):
            assert_close(model(x, **options)[keep], wanted)
        sparse.layers[0].self_attn._forward_pre_hooks.clear()
        with pytest.raises(RuntimeError, match="from_mha again"):
            sparse(x)


def test_whole_transformer():
    dense = nn.Transformer(8, 2, 1, 1, 16, dropout=0.0, batch_first=True, dtype=F64)
    source, target = (torch.randn(2, n, 8, dtype=F64, requires_grad=True) for n in (9, 6))
    padding = random_mask("tail", 2, 9)
    masks = {"src_key_padding_mask": padding, "memory_key_padding_mask": padding}
    masks["tgt_mask"] = dense.generate_square_subsequent_mask(6, dtype=F64)
    ours = TopK.replace_in(copy.deepcopy(dense), 9)
    assert sum(isinstance(module, TopK) for module in ours.modules()) == 3
    assert_same([ours(source, target, **masks)], [dense(source, target, **masks)], [source, target])


def test_gps_conv():
    dense = GPSConv(8, GCNConv(8, 8), heads=2).double()
    x = torch.randn(20, 8, dtype=F64, requires_grad=True)
    graph = (x, torch.randint(7, (2, 15)), torch.repeat_interleave(torch.tensor([7, 1, 12])))
    full, sparse = (TopK.replace_in(copy.deepcopy(dense), k) for k in (12, 2))
    assert_same([full(*graph)], [dense(*graph)], [x])
    assert not torch.allclose(sparse(*graph), dense(*graph), atol=1e-3)
    sparse.reset_parameters()
    sparse(*graph).square().mul(torch.randn(20, 8)).sum().backward()
    assert sparse.attn.in_proj_weight.grad.any()


def test_compile_autocast_and_functorch():
    attention = TopK(8, 2, batch_first=True, k=3)
    compiled = torch.compile(attention, fullgraph=True, dynamic=True, backend="eager")
    for n in (9, 14):
        x, padding = torch.randn(3, n, 8, requires_grad=True), random_mask("bool", 3, n)
        options = {"key_padding_mask": padding, "is_causal": True}
        assert_same(compiled(x, x, x, **options), attention(x, x, x, **options), [x])

    def total(x):
        return attention(x, x, x, padding)[0].sum()

    assert_close(torch.func.grad(total)(x), torch.autograd.grad(total(x), x)[0])
    with torch.autocast("cpu", torch.bfloat16):
        assert {y.dtype for y in attention(x, x, x, padding)} == {torch.bfloat16}


def masked_call(size, n, kind, padded):
    x = torch.randn(size, n, 8, dtype=F64, requires_grad=True)
    masks = {"attn_mask": random_mask(kind, n, n).detach()} if kind else {}
    return (x, x + 1, x + 2), masks | (
        {"key_padding_mask": random_mask("bool", size, n)} if padded else {}
    )


MASKED = [("bool", False), ("bool", True), ("float", True), (None, True)]


@pytest.mark.parametrize(("kind", "padded"), MASKED)
def test_export_with_named_dims_runs_at_other_sizes(kind, padded):
    attention, size, n = TopK.from_mha(original(batch_first=True), 4), Dim("size"), Dim("n")
    inputs, masks = masked_call(3, 9, kind, padded)
    shapes = {"attn_mask": (n, n), "key_padding_mask": (size, n)}
    shapes = dict.fromkeys(("query", "key", "value"), (size, n, None)) | {
        x: shapes[x] for x in masks
    }
    exported = torch.export.export(attention, inputs, masks, dynamic_shapes=shapes).module()
    for sizes in ((2, 3), (5, 70)):
        inputs, masks = masked_call(*sizes, kind, padded)
        assert_same(exported(*inputs, **masks), attention(*inputs, **masks), inputs)


@pytest.mark.parametrize(("kind", "padded"), MASKED)
@torch.no_grad()
def test_compile_gives_one_graph_for_all_lengths(kind, padded):
    attention = TopK.from_mha(original(batch_first=True), 6)
    compiled, graphs = counting_compiler(attention)
    for n in (9, 5, 6, 7, 11, 13, 17, 30, 64, 65, 100, 130):
        inputs, masks = masked_call(3, n, kind, padded)
        assert_close(compiled(*inputs, **masks), attention(*inputs, **masks))
    assert len(graphs) == 1


def hook_output(mha):
    mha.register_forward_hook(lambda module, inputs, out: (2 * out[0], out[1]))


CHANGES = {
    "weight norm": lambda mha: parametrizations.weight_norm(mha, "in_proj_weight"),
    "spectral norm": lambda mha: parametrizations.spectral_norm(mha.out_proj),
    "pruned": lambda mha: prune.l1_unstructured(mha, "in_proj_weight", 0.5),
    "hook": hook_output,
    "pre-hook": lambda mha: mha.register_forward_pre_hook(lambda _, xs: (-xs[0], *xs[1:])),
    "buffer": lambda mha: mha.register_buffer("steps", torch.ones(1)),
}


@pytest.mark.parametrize("change", CHANGES)
def test_conversion_keeps_what_was_done_to_an_attention(change):
    model, x = nn.ModuleList([original(), original()]), torch.randn(7, 8, dtype=F64)
    CHANGES[change](model[1])
    wanted, state, parameters = model.eval()[1](x, x, x), model.state_dict(), [*model.parameters()]
    copied = TopK.from_mha(model[1], 7)
    assert not isinstance(model[1], TopK)
    for ours in (copied, TopK.replace_in(model, 7)[1]):
        assert isinstance(ours, TopK)
        assert_close(ours(x, x, x), wanted)
    assert_close(model.state_dict(), state)
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    for mha in TopK.replace_in(model, 2):
        assert mha(x, x, x, average_attn_weights=False)[1].count_nonzero() == 2 * 7 * 2


def test_hooks_and_parametrizations_can_be_removed_after_replace_in():
    mha, calls = parametrizations.weight_norm(original(), "in_proj_weight"), []
    handle = mha.register_forward_hook(lambda *_: calls.append(1))
    model, x = TopK.replace_in(nn.ModuleList([mha, mha]), 2), torch.randn(7, 8, dtype=F64)
    wanted = model[0](x, x, x)
    handle.remove()
    parametrize.remove_parametrizations(model[0], "in_proj_weight")
    assert type(model[1]) is TopK
    assert_close(model[1](x, x, x), wanted)
    assert calls == [1]


class Doubled(nn.MultiheadAttention):
    def forward(self, *args):
        return 2 * super().forward(*args)[0], None


def patched():
    mha = original()
    mha.forward = mha.forward
    return mha


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize(
    "make", [lambda: Doubled(8, 2), patched, lambda: torch.jit.script(original())]
)
def test_replace_in_refuses_by_name_before_changing_anything(make):
    model = nn.ModuleDict({"first": original(), "second": make()})
    with pytest.raises(TypeError, match=r"^second "):
        TopK.replace_in(model, 2)
    assert type(model["first"]) is nn.MultiheadAttention
    with pytest.raises(TypeError, match=r"^mha "):
        TopK.from_mha(model["second"], 2)


X = torch.zeros(5, 2, 8)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda a: TopK(8, 3), ValueError, "num_heads"),
        (lambda a: TopK(8, 2, k=0), ValueError, "k must"),
        (lambda a: TopK.from_mha(nn.Linear(2, 2), 3), TypeError, "mha"),
        (lambda a: TopK.replace_in(nn.Linear(2, 2), 3), ValueError, "has none"),
        (lambda a: a(X, X[..., :4], X), ValueError, "key must have 8 features"),
        (lambda a: a(X, X[:, :1], X[:, :1]), ValueError, "2 sequences"),
        (lambda a: a(X, X, X[:3]), ValueError, "value"),
        (lambda a: a(X, X, X, torch.zeros(5, 2)), ValueError, "key_padding_mask"),
        (lambda a: a(X, X, X, torch.zeros(2, 5).long()), TypeError, "key_padding_mask"),
        (lambda a: a(X, X, X, attn_mask=torch.zeros(2, 5, 5)), ValueError, "attn_mask"),
        (lambda a: a(X, X, X, batch=torch.zeros(5).long()), ValueError, "unbatched"),
        (lambda a: a(*[X[:2, 0]] * 3, batch=torch.tensor([1, 0])), ValueError, "sorted"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call(gk.TopKMultiheadAttention(8, 2))
