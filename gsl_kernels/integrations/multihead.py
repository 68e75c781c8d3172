"""`TopKMultiheadAttention`: `nn.MultiheadAttention` over each query's best k keys."""

from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from .. import backends
from ..backends.dtypes import cast
from ..primitives import checks
from ..primitives.lowering import Scope, lower_spans
from ._attend import Mask, Ranges, Rows, attend, merge_heads, split_padding
from ._dense_weights import dense_weights

Model = TypeVar("Model", bound=nn.Module)


def _must_be_called(module: nn.Module, args: Any) -> None:
    """A hook that does nothing. Unless it finds a hook, `TransformerEncoderLayer` in evaluation
    takes its attention's weights and runs dense attention itself."""


def _check_mask(name: str, mask: Tensor, shapes: list[tuple[int, ...]], query: Tensor) -> None:
    checks.check_tensor(name, mask, (torch.bool, *checks.FLOATS), query.device)
    if not any(mask.dim() == len(shape) and mask.shape == shape for shape in shapes):
        wanted = " or ".join(str(list(shape)) for shape in shapes)
        raise ValueError(f"{name} must have shape {wanted}, got {list(mask.shape)}")


def _unnest(x: Tensor) -> tuple[Tensor, Tensor]:
    """The rows of a nested tensor, and their `ptr`."""
    parts = x.unbind()
    return torch.cat(parts), torch.tensor([0, *map(len, parts)], device=x.device).cumsum(0)


class TopKMultiheadAttention(nn.MultiheadAttention):
    """`nn.MultiheadAttention`, with its arguments, masks and `state_dict`, in which each query of
    each head attends to its `k` best keys. With `k` at least the length, the two agree.

    The keys of `add_bias_kv` and `add_zero_attn` are always attended to, beside the `k`.
    """

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        add_bias_kv: bool = False,
        add_zero_attn: bool = False,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        k: int = 16,
        backend: str = "auto",
    ) -> None:
        if num_heads > 0 and embed_dim % num_heads:
            raise ValueError(f"num_heads must divide embed_dim, {embed_dim}, got {num_heads}")
        checks.check_fraction("dropout", dropout)
        checks.check_choice("backend", backend, backends.NAMES)
        options = (dropout, bias, add_bias_kv, add_zero_attn, kdim, vdim, batch_first)
        super().__init__(embed_dim, num_heads, *options, device, dtype)
        self.k, self.backend = checks.check_count("k", k, 1), backend
        self.register_forward_pre_hook(_must_be_called)

    @classmethod
    def from_mha(
        cls, mha: nn.MultiheadAttention, k: int, *, backend: str = "auto"
    ) -> "TopKMultiheadAttention":
        """A replacement for `mha` that shares its parameters, so an optimiser still holds them."""
        if not isinstance(mha, nn.MultiheadAttention):
            raise TypeError(f"mha must be an nn.MultiheadAttention, got {type(mha).__name__}")
        new = cls(
            *(mha.embed_dim, mha.num_heads, mha.dropout, mha.in_proj_bias is not None),
            *(mha.bias_k is not None, mha.add_zero_attn, mha.kdim, mha.vdim, mha.batch_first),
            device="meta",
            k=k,
            backend=backend,
        )
        for name, _ in list(new.named_parameters(recurse=False)):
            setattr(new, name, getattr(mha, name))
        new.out_proj = mha.out_proj
        return new.train(mha.training)

    @classmethod
    def replace_in(cls, model: Model, k: int, *, backend: str = "auto") -> Model:
        """Applies `from_mha` to every `nn.MultiheadAttention` inside `model`, and returns it."""
        found = [
            (name, module)
            for name, module in model.named_modules(remove_duplicate=False)
            if name and type(module) in (nn.MultiheadAttention, cls)
        ]
        if not found:
            raise ValueError("model must contain an nn.MultiheadAttention, but has none")
        for name, module in found:
            model.set_submodule(name, cls.from_mha(module, k, backend=backend))
        return model

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
        *,
        batch: Tensor | None = None,
        key_batch: Tensor | None = None,
        ptr: Tensor | None = None,
        key_ptr: Tensor | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        """As `nn.MultiheadAttention.forward`: in a boolean mask, True forbids.

        The weights have torch's dense shape, but take that memory only once they are read;
        `weights.to_sparse()` never does. A query with no key to see attends to nothing.

        Args:
            is_causal: Query i sees the keys j <= i. `attn_mask` is then taken to say the same: it
                is not read, and may be left out.
            batch: For unbatched inputs `[nodes, features]`, PyG's sorted graph id of each query.
                `key_batch`, `ptr` and `key_ptr` are as in `topk`.
        """
        if isinstance(query, Tensor) and query.is_nested:
            if key_padding_mask is not None or attn_mask is not None:
                raise ValueError("nested inputs take no key_padding_mask or attn_mask")
            return self._forward_nested(query, key, value, is_causal), None
        self._check_inputs(query, key, value)
        batched = query.dim() == 3
        q, k, v = (self._split_heads(x) for x in self._project(query, key, value))
        (size, heads, n, _), m = q.shape, k.shape[2]

        ranges: Ranges | None = None
        masks: list[Mask] = []
        if key_padding_mask is not None:
            _check_mask("key_padding_mask", key_padding_mask, [(size, m) if batched else (m,)], q)
            padding = key_padding_mask.reshape(size, m)
            ranges, masks = split_padding(~padding if padding.dtype == torch.bool else padding)
        if attn_mask is not None:
            _check_mask("attn_mask", attn_mask, [(n, m), (size * heads, n, m)], q)
        if is_causal:
            ranges = Ranges.causal(n, q.device).within(ranges)
        elif attn_mask is not None:
            masks.append(self._allowed(attn_mask, size))
        scope = Scope(batch=batch, key_batch=key_batch, ptr=ptr, key_ptr=key_ptr)
        if (spans := lower_spans(q, m, scope, None)) is not None:
            if batched:
                raise ValueError("batch and ptr need unbatched inputs, of shape [nodes, features]")
            ranges = Ranges(spans[1:2], spans[2:3]).within(ranges)

        sinks, sink_values = self._sinks(q)
        out, weights, indices = attend(
            *(q, k, v, self.k, ranges, masks),
            dropout=self.dropout if self.training else 0.0,
            sinks=sinks,
            backend=self.backend,
            need_indices=need_weights,
        )
        if sink_values is not None:
            extra = sink_values.shape[-2]
            out = out + weights[..., -extra:] @ sink_values.to(weights.dtype)
            columns = torch.arange(m, m + extra, device=q.device).expand(size, heads, n, extra)
            indices, m = torch.cat((indices, columns), -1), m + extra
        out = out.transpose(0, 2) if batched and not self.batch_first else out
        out = merge_heads(out, q).flatten(2)
        out = linear(out if batched else out[0], self.out_proj.weight, self.out_proj.bias)
        if not need_weights:
            return out, None
        if average_attn_weights:
            weights, indices = (x.transpose(1, 2).flatten(2) for x in (weights / heads, indices))
        if not batched:
            weights, indices = weights[0], indices[0]
        return out, dense_weights(cast(weights, q.dtype), indices, m)

    def _forward_nested(self, query: Tensor, key: Tensor, value: Tensor, causal: bool) -> Tensor:
        """`TransformerEncoder` in evaluation turns a padded batch into a nested tensor."""
        if not (key is query and value is query):
            raise ValueError("nested inputs are for self-attention: key and value must be query")
        x, ptr = _unnest(query)
        out, _ = self.forward(x, x, x, need_weights=False, is_causal=causal, ptr=ptr)
        if query.layout == torch.jagged:
            return torch.nested.nested_tensor_from_jagged(out, query.offsets())  # type: ignore[attr-defined]
        return torch.nested.as_nested_tensor(list(out.split(ptr.diff().tolist())))

    def _check_inputs(self, query: Tensor, key: Tensor, value: Tensor) -> None:
        inputs = (
            ("query", query, self.embed_dim),
            ("key", key, self.kdim),
            ("value", value, self.vdim),
        )
        for name, x, width in inputs:
            checks.check_tensor(name, x, checks.FLOATS)
            if x.dim() not in (2, 3) or x.dim() != query.dim() or x.shape[-1] != width:
                raise ValueError(
                    f"{name} must have {width} features, and 2 or 3 dimensions in common with the "
                    f"other inputs, got shape {list(x.shape)}"
                )
        axis = 0 if self.batch_first else 1
        if query.dim() == 3 and key.shape[axis] != query.shape[axis]:
            raise ValueError(
                f"key must have the {query.shape[axis]} sequences of query, got {key.shape[axis]}"
            )
        if value.shape[:-1] != key.shape[:-1]:
            raise ValueError(
                f"value must have the rows of key, {list(key.shape[:-1])}, got {list(value.shape)}"
            )

    def _project(self, *inputs: Tensor) -> list[Tensor]:
        # One product each: the kernels take them apart anyway, and autograd need not join them.
        separate = (self.q_proj_weight, self.k_proj_weight, self.v_proj_weight)
        weights = self.in_proj_weight.chunk(3) if self._qkv_same_embed_dim else separate
        biases = (None,) * 3 if self.in_proj_bias is None else self.in_proj_bias.chunk(3)
        return [linear(*parts) for parts in zip(inputs, weights, biases, strict=True)]

    def _split_heads(self, x: Tensor) -> Tensor:
        """`[B, H, rows, d]`."""
        x = x[None] if x.dim() == 2 else x if self.batch_first else x.transpose(0, 1)
        return x.unflatten(2, (self.num_heads, self.head_dim)).transpose(1, 2)

    def _allowed(self, attn_mask: Tensor, size: int) -> Mask:
        shared = attn_mask.dim() == 2
        mask = attn_mask[None, None] if shared else attn_mask.unflatten(0, (size, self.num_heads))
        if mask.dtype != torch.bool:
            return mask
        return Rows(lambda rows: ~mask[:, :, rows], mask.shape[1])

    def _sinks(self, q: Tensor) -> tuple[Tensor, Tensor] | tuple[None, None]:
        """The scores of the added keys, `[B, H, n, added]`, and their values, `[H, added, d]`."""
        pairs = []
        if self.bias_k is not None and self.bias_v is not None:
            pairs.append((self.bias_k, self.bias_v))
        if self.add_zero_attn:
            pairs.append((self.out_proj.weight.new_zeros(1, 1, self.embed_dim),) * 2)
        if not pairs:
            return None, None
        keys, values = (self._split_heads(torch.cat(x, 1)[0])[0] for x in zip(*pairs, strict=True))
        return q @ keys.mT * self.head_dim**-0.5, values

    def merge_masks(self, *args: Any, **kwargs: Any) -> Any:
        """Only torch's fused dense layer calls this, so refuse rather than attend to all keys."""
        raise RuntimeError(
            "TopKMultiheadAttention has lost the forward pre-hook that keeps "
            "TransformerEncoderLayer from running dense attention: apply from_mha again"
        )

    def reset_parameters(self) -> None:
        self.out_proj.reset_parameters()
        self._reset_parameters()

    def extra_repr(self) -> str:
        return f"{self.embed_dim}, num_heads={self.num_heads}, k={self.k}"
