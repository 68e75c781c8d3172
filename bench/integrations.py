"""The drop-ins beside what they replace: `python bench/integrations.py [attention|hf|pyg]`.

Contenders take turns, and each time is the best of its turns. Above 1x, the drop-in is faster.
"""

import argparse
import copy
from collections.abc import Callable, Iterator
from functools import partial
from time import perf_counter
from typing import Any

import torch
from torch import Tensor, nn

import gsl_kernels as gk

Case = tuple[str, Callable[[], Any], Callable[[], Any]]
"""A label, the original and the drop-in."""
K = 16


def train(module: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
    out = module(*args, **kwargs)
    (out if isinstance(out, Tensor) else out[0]).sum().backward()


@torch.no_grad()
def infer(module: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
    module(*args, **kwargs)


def case(label: str, how: Callable[..., None], pair: Any, *args: Any, **kwargs: Any) -> Case:
    return label, *(partial(how, module, *args, **kwargs) for module in pair)


def with_topk(model: nn.Module) -> tuple[nn.Module, nn.Module]:
    return model, gk.TopKMultiheadAttention.replace_in(copy.deepcopy(model), K)


def attention() -> Iterator[Case]:
    from torch_geometric.nn import GPSConv

    mha = nn.MultiheadAttention(256, 4, batch_first=True)
    pair = mha, gk.TopKMultiheadAttention.from_mha(mha, K)
    encoders = with_topk(nn.TransformerEncoderLayer(256, 4, 512, batch_first=True).eval())
    for size, n in ((32, 128), (4, 1024), (1, 4096)):
        x, shape = torch.randn(size, n, 256, requires_grad=True), f"{size} x {n}"
        padding = torch.arange(n) >= torch.linspace(0.9, 0.5, size)[:, None] * n
        causal = {"attn_mask": torch.ones(n, n, dtype=torch.bool).triu(1), "is_causal": True}
        plain = partial(case, need_weights=False)
        yield plain(f"MHA {shape}, training", train, pair, x, x, x)
        yield case(f"MHA {shape}, training, need_weights", train, pair, x, x, x)
        yield plain(
            f"MHA {shape}, training, causal, padded", train, pair, x, x, x, padding, **causal
        )
        mask = torch.rand(n, n) < 0.5
        yield plain(
            f"MHA {shape}, training, two masks", train, pair, x, x, x, padding, attn_mask=mask
        )
        yield case(f"TransformerEncoderLayer {shape}, evaluation", infer, encoders, x)
    for graphs, most in ((128, 50), (8, 2000)):
        batch = torch.repeat_interleave(torch.linspace(most / 5, most, graphs).long())
        x, label = torch.randn(len(batch), 64), f"GPSConv, {graphs} graphs up to {most}, training"
        yield case(label, train, with_topk(GPSConv(64, None, heads=4)), x, None, batch)


def hf() -> Iterator[Case]:
    from transformers import AutoModel, DynamicCache, LlamaConfig

    from gsl_kernels.integrations.transformers import register

    config = LlamaConfig(
        vocab_size=100,
        hidden_size=256,
        intermediate_size=512,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
    )
    pair = [
        AutoModel.from_config(copy.deepcopy(config), attn_implementation=name)
        for name in ("sdpa", register(K))
    ]
    for n in (256, 4096):
        tokens = torch.randint(100, (2, n))
        mask = torch.arange(n) >= torch.tensor([[0], [n // 4]])
        yield case(f"Llama 2 x {n}, prefill", infer, pair, tokens)
        yield case(f"Llama 2 x {n}, prefill, padded", infer, pair, tokens, mask)
        yield case(f"Llama 2 x {n}, training, padded", train, pair, tokens, mask)
        with torch.no_grad():
            cache = DynamicCache(config=config)
            pair[1](tokens, None, None, cache)
        step = partial(decode, tokens=tokens[:, :1], cache=cache)
        yield f"Llama 2 x {n}, one step of decoding", *(partial(step, model) for model in pair)


def decode(model: nn.Module, tokens: Tensor, cache: Any) -> None:
    infer(model, tokens, None, None, cache)
    cache.crop(-1)


def pyg() -> Iterator[Case]:
    """pyg-lib is hard to install, so a k-d tree takes its place, or `cdist` for large d."""
    from scipy.spatial import cKDTree
    from torch_geometric.nn import MLP, EdgeConv

    from gsl_kernels.integrations.pyg import DynamicEdgeConv

    def search(x: Tensor, clouds: int) -> Tensor:
        parts, workers = x.detach().chunk(clouds), torch.get_num_threads()
        if x.shape[1] <= 8:
            found = [torch.from_numpy(cKDTree(p).query(p, 20, workers=workers)[1]) for p in parts]
        else:
            found = [
                torch.cat([torch.cdist(q, p).topk(20, largest=False)[1] for q in p.split(1024)])
                for p in parts
            ]
        source = torch.cat([at + i * len(at) for i, at in enumerate(found)]).flatten()
        return torch.stack((source, torch.arange(len(x)).repeat_interleave(20)))

    for clouds, n, d in (
        (16, 1024, 3),
        (16, 1024, 64),
        (1, 20_000, 3),
        (1, 100_000, 3),
        (1, 20_000, 64),
    ):
        x, batch = torch.randn(clouds * n, d), torch.arange(clouds).repeat_interleave(n)
        shape = f"{clouds} x {n}, d = {d}, against {'cKDTree' if d <= 8 else 'cdist'}"
        ours = partial(gk.knn_graph, x, 20, batch if clouds > 1 else None, loop=True)
        yield f"knn_graph {shape}", partial(search, x, clouds), ours
        if clouds > 1:
            static, x = EdgeConv(MLP([2 * d, 64])), x.requires_grad_()
            theirs = partial(train, lambda x, c=clouds, f=static: f(x, search(x, c)), x)
            ours = partial(train, DynamicEdgeConv(static.nn, 20), x, batch)
            yield f"DynamicEdgeConv {shape}, training", theirs, ours


def main() -> None:
    groups = {group.__name__: group for group in (attention, hf, pyg)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("group", nargs="?", choices=groups)
    parser.add_argument("--only", default="", help="the cases whose label contains this")
    parser.add_argument("--seconds", type=float, default=0.4, help="for each case, at least")
    args = parser.parse_args()
    torch.manual_seed(0)
    print(f"{'ms, ' + str(torch.get_num_threads()) + ' threads':<64} original  drop-in")
    for name in [args.group] if args.group else groups:
        for label, *contenders in groups[name]():
            if args.only not in label:
                continue
            times: list[list[float]] = [[], []]
            while len(times[0]) < 2 or sum(map(sum, times)) < args.seconds:
                for own, contender in zip(times, contenders, strict=True):
                    start = perf_counter()
                    contender()
                    own.append(perf_counter() - start)
            theirs, ours = (1000 * min(own) for own in times)
            print(f"{label:<64} {theirs:8.1f} {ours:8.1f} {theirs / ours:6.2f}x", flush=True)


if __name__ == "__main__":
    main()
