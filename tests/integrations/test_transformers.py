"""Top-k attention in small transformers models, built from a config."""

import copy

import pytest
import torch
from torch.testing import assert_close

from gsl_kernels import reference

transformers = pytest.importorskip("transformers")
from gsl_kernels.integrations.transformers import register  # noqa: E402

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
    config, built = transformers.AutoConfig.for_model(kind, **CONFIGS.get(kind, SMALL)), []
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


def test_a_model_with_attention_of_its_own_gets_the_eager_mask_and_a_warning():
    tokens, mask = padded()
    with pytest.warns(UserWarning, match="stay dense"):
        pair = models("bloom", register(3), "eager")
        assert_same(pair, mask.bool(), input_ids=tokens, attention_mask=mask)


@pytest.mark.parametrize("kind", ["llama", "mistral", "gpt2", "bert"])
def test_no_matrix_with_checkpointing_too(kind, no_matrix):
    (model,), (tokens, mask) = models(kind, register(3)), padded(1536)
    model.train().gradient_checkpointing_enable()
    with no_matrix(1536):
        model(tokens, attention_mask=mask).last_hidden_state.sum().backward()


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
