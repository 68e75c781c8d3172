"""`TopKMultiheadAttention`: `nn.MultiheadAttention` over each query's best k keys."""

from copy import copy
from math import inf
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.functional import linear
from torch.nn.utils.parametrize import is_parametrized, type_before_parametrizations
from torch.nn.utils.rnn import pad_sequence

from .. import backends
from ..backends.dtypes import cast
from ..ops.attention import cast_output
from ..primitives import checks
from ..primitives.lowering import Scope, causal_bias_offset, lower_spans
from .attention_weights import dense_weights
from .masked_attention import KeyRanges, attend, can_inspect, split_padding

Model = TypeVar("Model", bound=nn.Module)


def _must_be_called(module: nn.Module, args: Any) -> None:
    """A hook that does nothing. Unless it finds a hook, `TransformerEncoderLayer` in evaluation
    takes its attention's weights and runs dense attention itself. Pickled models hold its name."""


def _check_mask(name: str, mask: Tensor, shapes: list[tuple[int, ...]], query: Tensor) -> None:
    checks.check_tensor(name, mask, (torch.bool, *checks.FLOATS), query.device)
    if not any(mask.dim() == len(shape) and mask.shape == shape for shape in shapes):
        wanted = " or ".join(str(list(shape)) for shape in shapes)
        raise ValueError(f"{name} must have shape {wanted}, got {list(mask.shape)}")


def _is_causal_mask(mask: Tensor) -> bool:
    """Whether `mask` is known to forbid exactly the keys j > i, so that ranges can replace it."""
    if not can_inspect(mask) or mask.requires_grad or not mask.numel():
        return False
    # One pass: off the diagonal, an extreme value shows whether a whole block is as it should be.
    boolean = mask.dtype == torch.bool
    mask, forbid = (mask.view(torch.uint8), 1) if boolean else (mask, -inf)
    triangle = mask.new_full((128, 128), forbid).triu(1)
    for index, rows in enumerate(mask.split(128, -2)):
        before, diagonal, after = rows.tensor_split((128 * index, 128 * index + 128), -1)
        wanted = triangle[: diagonal.shape[-2], : diagonal.shape[-1]].expand_as(diagonal)
        if before.numel() and (before.amax() or (not boolean and before.amin())):
            return False
        if after.numel() and (after.amin() if boolean else after.amax()) != forbid:
            return False
        if not torch.equal(diagonal, wanted):
            return False
    return True


def _check_convertible(name: str, mha: nn.Module) -> None:
    kind = type_before_parametrizations(mha)
    if "forward" in vars(mha):
        raise TypeError(f"{name} has had its forward method replaced, and would stay dense")
    if kind is not nn.MultiheadAttention and not isinstance(mha, TopKMultiheadAttention):
        raise TypeError(
            f"{name} is a {kind.__name__}, whose own code a conversion would lose or bypass: "
            "it must be a plain nn.MultiheadAttention, or derive from TopKMultiheadAttention"
        )


def _nest_like(nested: Any, rows: Tensor, lengths: list[int]) -> Tensor:
    if nested.layout == torch.jagged:
        return torch.nested.nested_tensor_from_jagged(rows, nested.offsets())
    return torch.nested.as_nested_tensor(list(rows.split(lengths)))


def _pad(x: Tensor, lengths: list[int]) -> Tensor:
    """`[B, H, longest, k]` from the sequences laid end to end, `[1, H, rows, k]`."""
    return pad_sequence(list(x[0].transpose(0, 1).split(lengths)), True).transpose(1, 2)


def _weight_matrix(
    weights: Tensor, indices: Tensor, m: int, added: int, average: bool, batched: bool
) -> Tensor:
    """The weights in torch's shape, in which the `added` keys follow the `m`."""
    if added:
        columns = torch.arange(m, m + added, device=indices.device)
        indices = torch.cat((indices, columns.expand(*indices.shape[:-1], added)), -1)
    if average:
        weights, indices = (
            torch.cat(x.unbind(1), 2) for x in (weights / weights.shape[1], indices)
        )
    if not batched:
        weights, indices = weights[0], indices[0]
    return dense_weights(weights, indices, m + added)


class TopKMultiheadAttention(nn.MultiheadAttention):
    """`nn.MultiheadAttention`, with its arguments, masks and `state_dict`, in which each query of
    each head attends to its `k` best keys. With `k` at least the length, the two agree.

    The keys of `add_bias_kv` and `add_zero_attn` are attended to beside the `k`. Arguments that are
    not listed here are torch's.

    Args:
        k: Keys that each query of each head attends to.
        backend: "auto", or a name from `available_backends()`.

    Examples:
        >>> import torch
        >>> import gsl_kernels as gk
        >>> attention = gk.TopKMultiheadAttention(16, 2, batch_first=True, k=4)
        >>> x = torch.randn(3, 50, 16)
        >>> out, weights = attention(x, x, x, average_attn_weights=False)
        >>> out.shape, weights.shape
        (torch.Size([3, 50, 16]), torch.Size([3, 2, 50, 50]))
        >>> int(weights[0, 0, 0].count_nonzero())
        4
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
        self._configure(checks.check_count("k", k, 1), backend)

    @classmethod
    def from_mha(
        cls, mha: nn.MultiheadAttention, k: int, *, backend: str = "auto"
    ) -> "TopKMultiheadAttention":
        """A top-k copy of `mha` that shares its parameters, so an optimiser still holds them.

        The copy has the original's hooks, pruning and parametrizations. The original stays dense.

        Args:
            mha: An `nn.MultiheadAttention`. A subclass is refused.
            k: Keys that each query of each head attends to.
            backend: "auto", or a name from `available_backends()`.

        Returns:
            The new module.

        Examples:
            >>> import torch
            >>> import gsl_kernels as gk
            >>> dense = torch.nn.MultiheadAttention(16, 2)
            >>> sparse = gk.TopKMultiheadAttention.from_mha(dense, k=4)
            >>> sparse.in_proj_weight is dense.in_proj_weight
            True
        """
        if not isinstance(mha, nn.MultiheadAttention):
            raise TypeError(f"mha must be an nn.MultiheadAttention, got {type(mha).__name__}")
        _check_convertible("mha", mha)
        new: Any = object.__new__(type(mha))
        for name, value in nn.Module.__getstate__(mha).items():  # hooks and parameters are in dicts
            vars(new)[name] = copy(value) if isinstance(value, (dict, set)) else value
        return cls.replace_in(new, k, backend=backend)

    @classmethod
    def replace_in(cls, model: Model, k: int, *, backend: str = "auto") -> Model:
        """Makes every `nn.MultiheadAttention` in `model` a top-k one, in place.

        Each keeps its parameters, hooks, pruning and parametrizations. If one cannot be converted,
        such as a subclass or a scripted module, a `TypeError` names it and nothing is changed.

        Args:
            model: Any module that holds at least one.
            k: Keys that each query of each head attends to.
            backend: "auto", or a name from `available_backends()`.

        Returns:
            `model`.

        Examples:
            >>> import torch
            >>> import gsl_kernels as gk
            >>> layer = torch.nn.TransformerEncoderLayer(16, 2, 32)
            >>> gk.TopKMultiheadAttention.replace_in(layer, k=4).self_attn.k
            4
        """
        k = checks.check_count("k", k, 1)
        checks.check_choice("backend", backend, backends.NAMES)
        found: dict[str, Any] = {
            name or "model": module
            for name, module in model.named_modules()
            if isinstance(module, nn.MultiheadAttention)
            or getattr(module, "original_name", None) == "MultiheadAttention"  # TorchScript's
        }
        if not found:
            raise ValueError("model must contain an nn.MultiheadAttention, but has none")
        for name, mha in found.items():
            _check_convertible(name, mha)
        for mha in found.values():
            if not isinstance(mha, TopKMultiheadAttention):
                # A parametrized module has a class of its own, which holds its properties.
                name, members = f"Parametrized{cls.__name__}", dict(vars(type(mha)))
                mha.__class__ = type(name, (cls,), members) if is_parametrized(mha) else cls
            mha._configure(k, backend)
        return model

    def _configure(self, k: int, backend: str) -> None:
        self.k, self.backend = k, backend
        if _must_be_called not in self._forward_pre_hooks.values():
            self.register_forward_pre_hook(_must_be_called)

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
        """As `nn.MultiheadAttention.forward`, for B sequences, H heads, n queries and m keys.

        Args:
            query: `[n, B, embed_dim]`, `[B, n, embed_dim]` under `batch_first`, or unbatched.
            key: The same, with m rows of `kdim` features.
            value: The same, with m rows of `vdim` features.
            key_padding_mask: `[B, m]`. True forbids a key; floats are added to the scores.
            need_weights: Return the weights too.
            attn_mask: `[n, m]` or `[B·H, n, m]`, read in the same way.
            average_attn_weights: Average the weights over the heads.
            is_causal: With no `attn_mask`, query i sees the keys j <= i. With one, it is a hint
                that the mask is causal, and is trusted only where torch trusts it.
            batch: `[n]`, the sorted graph id of each row of an unbatched `query`.
            key_batch: `[m]`, the same for the keys; `batch` by default.
            ptr: `[graphs + 1]`, the graphs' boundaries, in place of `batch`.
            key_ptr: The same in place of `key_batch`.

        Returns:
            The output, in the shape of `query`, and None or the weights, `[B, n, m]` or
            `[B, H, n, m]`. Large weights take that memory only once they are read, and
            `weights.to_sparse()` does not read them. A query with no key to see has weights 0.
        """
        nested, lengths = query if getattr(query, "is_nested", False) else None, []
        if nested is not None:  # `TransformerEncoder` makes these of padded batches, in evaluation
            masked = key_padding_mask is not None or attn_mask is not None
            if masked or key is not query or value is not query:
                raise ValueError("nested inputs are for self-attention, and take no masks")
            lengths = [len(sequence) for sequence in nested.unbind()]
            query = key = value = torch.cat(nested.unbind())
            ptr = torch.tensor([0, *lengths], device=query.device).cumsum(0)
        self._check_inputs(query, key, value)
        batched = query.dim() == 3
        q, k, v = (self._split_heads(x) for x in self._project(query, key, value))
        (size, heads, n, _), m = q.shape, k.shape[2]
        sinks, sink_values = self._sinks(q)

        ranges: KeyRanges | None = None
        masks: list[Tensor] = []
        if key_padding_mask is not None:
            _check_mask("key_padding_mask", key_padding_mask, [(size, m) if batched else (m,)], q)
            padding = key_padding_mask.reshape(size, m)
            ranges, masks = split_padding(~padding if padding.dtype == torch.bool else padding)
        offset, forbidden = causal_bias_offset("attn_mask", attn_mask, n, m), None
        if attn_mask is not None and offset is None:
            _check_mask("attn_mask", attn_mask, [(n, m), (size * heads, n, m)], q)
            # Torch reads the mask in spite of the hint in three cases. The last is its fast path.
            fast_path = self.batch_first and query is key and not (self.training or q.requires_grad)
            if is_causal and (need_weights or key_padding_mask is not None or fast_path):
                is_causal = _is_causal_mask(attn_mask)
            elif is_causal and sinks is not None:  # the added keys come last, so torch hides them
                sinks = sinks + torch.full_like(sinks, -inf).triu(1 - m)
        if is_causal or offset is not None:
            causal = KeyRanges.causal(n, q.device, 0 if offset is None else offset)
            ranges = causal.intersect(ranges)
        elif attn_mask is not None:
            mask = attn_mask.unflatten(0, (size, heads) if attn_mask.dim() == 3 else (1, 1, n))
            if mask.dtype == torch.bool:
                forbidden = mask
            else:
                masks.append(mask)
        scope = Scope(batch=batch, key_batch=key_batch, ptr=ptr, key_ptr=key_ptr)
        if (spans := lower_spans(q, m, scope, None, self.backend)) is not None:
            if batched:
                raise ValueError("batch and ptr need unbatched inputs, of shape [nodes, features]")
            ranges = KeyRanges(spans[1:2], spans[2:3]).intersect(ranges)

        out, weights, indices = attend(
            *(q, k, v, self.k, ranges, masks),
            forbidden=forbidden,
            dropout=self.dropout if self.training else 0.0,
            sinks=sinks,
            backend=self.backend,
            need_indices=need_weights,
        )
        if sink_values is not None:
            out = out + weights[..., -sink_values.shape[1] :] @ sink_values.to(weights.dtype)
        out = out.permute(2, 0, 1, 3) if batched and not self.batch_first else out.transpose(1, 2)
        out = cast_output(out if batched else out[0], q).contiguous().flatten(-2)
        out = linear(out, self.out_proj.weight, self.out_proj.bias)
        if nested is not None:
            out = _nest_like(nested, out, lengths)
        if not need_weights:
            return out, None
        if nested is not None and spans is not None:  # torch pads the weights of nested inputs
            weights, indices = (_pad(x, lengths) for x in (weights, indices - spans[1, :, None]))
            batched, m = True, max(lengths)
        added = 0 if sinks is None else sinks.shape[-1]
        weights = _weight_matrix(
            cast(weights, q.dtype), indices, m, added, average_attn_weights, batched
        )
        return out, weights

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
        weights = separate if self.in_proj_weight is None else self.in_proj_weight.chunk(3)
        biases = (None,) * 3 if self.in_proj_bias is None else self.in_proj_bias.chunk(3)
        return [linear(*parts) for parts in zip(inputs, weights, biases, strict=True)]

    def _split_heads(self, x: Tensor) -> Tensor:
        """`[B, H, rows, d]`."""
        x = x[None] if x.dim() == 2 else x if self.batch_first else x.transpose(0, 1)
        return x.unflatten(2, (self.num_heads, self.head_dim)).transpose(1, 2)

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
        """Draws all the parameters afresh."""
        self.out_proj.reset_parameters()
        self._reset_parameters()

    def extra_repr(self) -> str:
        return f"{self.embed_dim}, num_heads={self.num_heads}, k={self.k}"
