"""Top-k attention in small transformers models, built from a config."""

import ast
import copy
import inspect
import re
from importlib import import_module
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from gsl_kernels import reference
from integrations.forms import counting_compiler, in_form

transformers = pytest.importorskip("transformers")
from gsl_kernels.integrations.transformers import convert, register  # noqa: E402

SMALL = {
    "vocab_size": 50,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "initializer_range": 0.3,
    "max_position_embeddings": 2048,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
GROUPED = SMALL | {"num_key_value_heads": 2, "head_dim": 4}
CONFIGS = {
    "llama": GROUPED,
    "mistral": GROUPED | {"sliding_window": 5},
    "gemma2": GROUPED | {"sliding_window": 5, "attn_logit_softcapping": 0.2},
    "gpt_oss": GROUPED | {"sliding_window": 5, "num_local_experts": 2, "num_experts_per_tok": 1},
    "bert": SMALL,
    "t5": {"vocab_size": 50, "d_model": 16, "d_kv": 4, "d_ff": 16, "num_layers": 1, "num_heads": 4},
    "gpt2": SMALL,
}


def dense_topk(module, query, key, value, attention_mask, scaling=None, **_):
    options = {"attn_mask": attention_mask, "scale": scaling, "enable_gqa": True}
    out = reference.topk_attention(query, key, value, 3, **options)
    return out.to(query.dtype).transpose(1, 2).contiguous(), None


transformers.AttentionInterface.register("dense_3", dense_topk)
transformers.AttentionMaskInterface.register("dense_3", transformers.masking_utils.eager_mask)


def models(kind, *implementations, auto=transformers.AutoModel):
    """One model for each implementation, with the same weights."""
    sizes = (CONFIGS | OWN_ATTENTION).get(kind, SMALL)
    config, built = transformers.AutoConfig.for_model(kind, **sizes), []
    for name in implementations:
        torch.manual_seed(0)
        built.append(auto.from_config(copy.deepcopy(config), attn_implementation=name).eval())
    return built


def padded(n=13):
    """Rows with no padding, left padding, right padding, and a hole."""
    mask = torch.ones(4, n, dtype=torch.int64)
    mask[1, :4] = mask[2, -3:] = mask[3, 5:7] = 0
    return torch.randint(2, 50, (4, n)), mask


def assert_same(pair, keep=..., **inputs):
    outs = [model(**inputs).last_hidden_state[keep] for model in pair]
    assert_close(*outs, atol=1e-4, rtol=1e-4)
    direction = torch.randn_like(outs[0])
    for out in outs:
        out.backward(direction)
    grads = ([p.grad for p in model.parameters()] for model in pair)
    assert_close(*grads, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("kind", CONFIGS)
def test_k_at_least_the_length_gives_eager_attention(kind):
    pair, (tokens, mask) = models(kind, register(13), "eager"), padded()
    extra = {"decoder_input_ids": tokens.flip(1)} if kind == "t5" else {}
    assert_same(pair, input_ids=tokens, **extra)
    for rows in (3, 4):
        inputs = {name: x[:rows] for name, x in extra.items()} | {"input_ids": tokens[:rows]}
        assert_same(pair, mask[:rows].bool(), attention_mask=mask[:rows], **inputs)


@pytest.mark.parametrize("kind", ["llama", "mistral", "bert"])
def test_small_k_matches_the_dense_reference(kind):
    (*pair, eager), (tokens, mask) = models(kind, register(3), "dense_3", "eager"), padded()
    assert_same(pair, mask.bool(), input_ids=tokens, attention_mask=mask)
    outs = (model(tokens).last_hidden_state for model in (pair[0], eager))
    assert not torch.allclose(*outs, atol=1e-3)


def test_packed_sequences_and_the_callers_own_mask():
    pair, tokens = models("llama", register(3), "dense_3"), padded()[0][:2]
    positions = torch.tensor([[*range(5), *range(8)], [*range(11), *range(2)]])
    assert_same(pair, input_ids=tokens, position_ids=positions, use_cache=False)
    own = (torch.rand(2, 1, 13, 13) < 0.5) | torch.eye(13, dtype=torch.bool)
    assert_same(pair, input_ids=tokens, attention_mask=own)


def test_a_pattern_that_is_not_made_of_ranges():
    ours, dense = models("llama", register(3), "dense_3")
    embeds, (_, padding) = torch.randn(4, 13, 16), padded()
    outs = []
    for model in (ours, dense):
        mask = transformers.masking_utils.create_causal_mask(
            *(model.config, embeds, padding, None),
            and_mask_function=lambda batch, head, i, j: (i - j) % 2 == 0,
        )
        outs.append(model(inputs_embeds=embeds, attention_mask=mask).last_hidden_state)
    assert_close(*(out[padding.bool()] for out in outs), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("kind", ["llama", "mistral"])
@pytest.mark.parametrize("cache", ["dynamic", "static"])
@torch.no_grad()
def test_generation_with_a_cache_matches_one_pass(kind, cache):
    ours, dense = models(kind, register(3), "dense_3", auto=transformers.AutoModelForCausalLM)
    tokens, mask = (x[:2] for x in padded())
    made = ours.generate(
        tokens,
        attention_mask=mask,
        max_new_tokens=5,
        cache_implementation=cache,
        output_logits=True,
        return_dict_in_generate=True,
    )
    mask = torch.nn.functional.pad(mask, (0, 5), value=1)
    positions = (mask.cumsum(1) - 1).clamp_min(0)
    wanted = dense(made.sequences, attention_mask=mask, position_ids=positions).logits[:, 12:-1]
    assert_close(torch.stack(made.logits, 1), wanted, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("kind", ["llama", "mistral"])
@torch.no_grad()
def test_several_tokens_on_top_of_a_cache(kind):
    (model,) = models(kind, register(3), auto=transformers.AutoModelForCausalLM)
    tokens, mask = (x[:2] for x in padded())
    options = {"max_new_tokens": 1, "output_logits": True, "return_dict_in_generate": True}
    whole, parts = (
        model.generate(tokens, attention_mask=mask, prefill_chunk_size=size, **options).logits
        for size in (None, 5)
    )
    assert_close(parts, whole, atol=1e-4, rtol=1e-4)


def test_a_model_that_reads_or_edits_its_mask_sees_the_eager_one():
    pair, (tokens, padding) = models("llama", register(13), "eager"), padded()

    def hide_a_key(layer, inputs, keywords):
        assert keywords["attention_mask"].to("cpu").shape == (4, 1, 13, 13)
        keywords["attention_mask"][:, :, 9:, 8] = -1e30

    for model in pair:
        model.layers[1].register_forward_pre_hook(hide_a_key, with_kwargs=True)
    assert_same(pair, padding.bool(), input_ids=tokens, attention_mask=padding)


OWN_ATTENTION = {
    "deberta": SMALL,
    "deberta-v2": SMALL,
    "gpt_neo": SMALL | {"attention_types": [[["global", "local"], 1]]},
    "bloom": SMALL,
    "mpt": SMALL,
    "longt5": CONFIGS["t5"],  # only its decoder uses the interface
}


@pytest.mark.parametrize("kind", OWN_ATTENTION)
def test_a_model_that_would_stay_dense_is_refused(kind):
    with pytest.raises(ValueError, match=r"would stay dense: its \w*Attention"):
        models(kind, register(3))
    both = torch.nn.ModuleList(models("llama", "eager") + models(kind, "eager"))
    with pytest.raises(ValueError, match=r"would stay dense: its \w*Attention"):
        convert(both, 3)
    assert [model.config._attn_implementation for model in both] == ["eager"] * 2


def test_a_model_without_attention_is_refused():
    with pytest.raises(ValueError, match="MambaModel has no layer"):
        convert(*models("mamba", "eager"))


@pytest.mark.parametrize("kind", ["llama", "t5"])
@torch.no_grad()
def test_converting_saving_and_loading(kind, tmp_path):
    (model, built), (tokens, _) = models(kind, "eager", register(3)), padded()
    inputs = {"input_ids": tokens} | ({"decoder_input_ids": tokens} if kind == "t5" else {})
    dense = model(**inputs)[0]
    convert(model, 3).save_pretrained(tmp_path)
    loaded = type(model).from_pretrained(tmp_path, attn_implementation=register(3))
    for other in (model, loaded, convert(type(model).from_pretrained(tmp_path), 3)):
        assert_close(other(**inputs)[0], built(**inputs)[0])
    assert not torch.allclose(dense, built(**inputs)[0], atol=1e-3)


class Layer(torch.nn.Module):
    """One call of an attention function, as a model's layer makes it."""

    def __init__(self, function, groups, **settings):
        super().__init__()
        self.function, self.num_key_value_groups, self.settings = function, groups, settings

    def forward(self, query, key, value, mask, keywords):
        out, weights = self.function(self, query, key, value, mask, **self.settings, **keywords)
        return [out, weights] if self.settings["output_attentions"] else [out]


@pytest.mark.parametrize(("form", "examples"), [("eager", 200), ("compiled", 8), ("exported", 12)])
def test_the_attention_function_against_each_family_of_eager_ones(form, examples):
    @settings(max_examples=examples, deadline=None, derandomize=True)
    @given(st.randoms(use_true_random=True))
    def check(random):
        torch.manual_seed(random.randrange(1 << 30))
        size, shared, groups = random.choice([1, 3]), random.randint(1, 2), random.randint(1, 2)
        n, m, heads = random.choice([1, 2, 7]), random.randint(1, 9), shared * groups
        leaves = []

        def leaf(*shape):
            leaves.append(torch.randn(shape, requires_grad=True))
            return leaves[-1]

        family, keywords = random.choice(["llama", "gemma2", "gpt_oss", "inkling2"]), {}
        options = {"scaling": random.choice([0.3, 1.0]), "dropout": 0.5, "use_cache": True}
        options["output_attentions"] = random.random() < 0.5
        if family == "gemma2":
            options["softcap"] = random.choice([None, 0.7])
        if family == "gpt_oss":
            keywords["s_aux"] = leaf(heads)
        if family == "inkling2":
            keywords["position_bias"] = leaf(random.choice([1, size]), heads, n, m)
            keywords["sinks"] = random.choice([None, leaf(size, heads, n, 1)])
        mask = None
        if random.random() < 0.8:
            shape = [random.choice([1, full]) for full in (size, heads, n)]
            hidden = (torch.rand(*shape, m) < 0.4) & (torch.arange(m) > 0)
            mask = leaf(*shape, m).masked_fill(hidden, torch.finfo().min)
        queries = size if family != "llama" else random.choice([1, size])
        inputs = (leaf(queries, heads, n, 4), leaf(size, shared, m, 4), leaf(size, shared, m, 3))
        inputs += (mask, keywords)

        eager = import_module(f"transformers.models.{family}.modeling_{family}")
        functions = transformers.AttentionInterface()[register(9)], eager.eager_attention_forward
        ours, theirs = (Layer(function, groups, **options).eval() for function in functions)
        theirs.sinks = keywords.get("s_aux")  # where GPT-OSS's eager attention finds them
        outs = in_form(form, ours, inputs, {})(*inputs), theirs(*inputs)
        assert_close(*outs)
        directions = [torch.randn_like(x) for x in outs[1]]
        kept = {"retain_graph": True, "materialize_grads": True}
        grads = (torch.autograd.grad(out, leaves, directions, **kept) for out in outs)
        assert_close(*grads, atol=1e-4, rtol=1e-4)

    check()


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("block_indices", torch.zeros(1, 2, 5, 1).long()),
        ("indices", torch.zeros(1, 5, 2).long()),
        ("cu_seq_lens_q", torch.tensor([0, 2, 5])),
        ("sliding_window", 2),
        ("head_mask", torch.ones(2)),
        ("logit_cap", 30.0),
    ],
)
def test_a_keyword_that_would_change_the_result_is_refused(name, value):
    x, attention = torch.randn(1, 2, 5, 4), transformers.AttentionInterface()[register(3)]
    attention(torch.nn.Module(), x, x, x, None, **{name: None})
    with pytest.raises(NotImplementedError, match=f"passes {name}="):
        attention(torch.nn.Module(), x, x, x, None, **{name: value})


def test_minimax_m3s_block_indices_are_refused():
    sizes = GROUPED | {"layer_types": ["indexed_attention"] * 2, "mlp_layer_types": ["dense"] * 2}
    sizes |= {"index_block_size": 2, "index_topk_blocks": 2, "index_n_heads": 2}
    config = transformers.AutoConfig.for_model("minimax_m3_vl_text", **sizes)
    model = transformers.AutoModel.from_config(config, attn_implementation=register(13))
    with pytest.raises(NotImplementedError, match="block_indices="):
        model(padded()[0])


@torch.no_grad()
def test_keywords_for_other_layers_are_let_through():
    pair, (tokens, mask) = models("llama", register(13), "eager"), padded()
    keywords = {"token_type_ids": mask, "num_items_in_batch": torch.tensor(3.0), "use_cache": False}
    keywords |= {"cu_seq_lens_q": torch.tensor([0, 13]), "pixel_values": torch.ones(1, 3, 2, 2)}
    assert_close(*(model(tokens, **keywords)[0] for model in pair), atol=1e-4, rtol=1e-4)


def test_every_keyword_of_the_installed_models_has_been_considered():
    passed = set()
    for file in Path(transformers.__file__).parent.glob("models/*/modeling_*.py"):
        text = file.read_text("utf-8")
        for call in re.finditer(
            r"^( +).*attention_interface\(\n((?:\1 .*\n)+)", text, re.MULTILINE
        ):
            passed |= {word.arg for word in ast.parse(f"f({call[2]})").body[0].value.keywords}
    honoured = inspect.signature(transformers.AttentionInterface()[register(3)]).parameters
    tested_above = {"block_indices", "indices", "cu_seq_lens_q", "cu_seq_lens_k", "sliding_window"}
    for_flash_only = {"deterministic", "max_length_q", "max_length_k", "position_ids"}
    assert "softcap" in passed
    assert passed - {None, *honoured} <= tested_above | for_flash_only


@torch.no_grad()
def test_output_attentions():
    pair, (tokens, _) = models("llama", register(13), "eager"), padded()
    assert_close(*(model(tokens, output_attentions=True).attentions for model in pair))


@pytest.mark.parametrize(
    ("kind", "masked"), [("mistral", False), ("mistral", True), ("bert", True)]
)
@torch.no_grad()
def test_compile_gives_one_graph_for_all_lengths(kind, masked):
    ours, dense = models(kind, register(3), "dense_3")
    compiled, graphs = counting_compiler(ours)
    for n in (13, 8, 9, 10, 11, 17, 20, 31, 64, 65, 70, 130):
        tokens, mask = padded(n)
        inputs = {"attention_mask": mask if masked else None, "use_cache": False}
        outs = (model(tokens, **inputs)[0][mask.bool()] for model in (compiled, dense))
        assert_close(*outs, atol=1e-4, rtol=1e-4)
    assert len(graphs) == 1


def test_export_with_a_named_dim_runs_at_other_lengths():
    (ours, dense), n = models("mistral", register(3), "dense_3"), torch.export.Dim("n")
    shapes = {"input_ids": {1: n}, "attention_mask": {1: n}, "use_cache": None}
    exported = torch.export.export(ours, padded(), {"use_cache": False}, dynamic_shapes=shapes)
    tokens, mask = padded(40)
    outs = [m(tokens, mask, use_cache=False)[0][mask.bool()] for m in (exported.module(), dense)]
    assert_close(*outs, atol=1e-4, rtol=1e-4)
    grads = (
        torch.autograd.grad(out.sin().sum(), model.embed_tokens.weight)
        for out, model in zip(outs, (ours, dense), strict=True)
    )
    assert_close(*grads, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("kind", ["llama", "mistral", "gpt2", "bert"])
def test_no_matrix_with_checkpointing_too(kind, no_matrix):
    (model,), (tokens, mask) = models(kind, register(3)), padded(1536)
    model.train().gradient_checkpointing_enable()
    with no_matrix(1536):
        model(tokens, attention_mask=mask).last_hidden_state.sum().backward()


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_per_sample_gradients():
    embeds, (_, mask) = torch.randn(4, 13, 16), padded()

    def per_sample(model):
        def loss(embeds, mask):
            out = model(inputs_embeds=embeds[None], attention_mask=mask[None], use_cache=False)[0]
            return (out[0].sin() * mask[:, None]).sum()

        return torch.vmap(torch.func.grad(loss), (0, None))(embeds, mask[1])

    assert_close(*map(per_sample, models("llama", register(13), "eager")), atol=1e-3, rtol=1e-3)


def test_switching_a_model_and_compiling_it():
    (model, dense), (tokens, mask) = models("llama", "sdpa", "dense_3"), padded()
    model.set_attn_implementation(register(3))
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    assert_same(
        (compiled, dense), mask.bool(), input_ids=tokens, attention_mask=mask, use_cache=False
    )


@pytest.mark.parametrize("arguments", [(0,), (4, "sdpa"), (4, "my_flash")])
def test_bad_arguments(arguments):
    with pytest.raises(ValueError, match=r"k must|name must"):
        register(*arguments)
