"""What bench/gpu.py times: for each case, our back ends and their peers on the same inputs."""

import importlib
import importlib.util
from collections.abc import Callable
from functools import partial
from math import inf
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

import gsl_kernels as gk

REHEARSAL = not torch.cuda.is_available()
DEVICE = torch.device("cpu") if REHEARSAL else torch.device("cuda", 0)
BACKENDS = ["triton", *["cuda"] * (not REHEARSAL and "cuda" in gk.available_backends())]

Methods = dict[str, Callable[[], Any]]


class Case(NamedTuple):
    build: Callable[[], Methods]
    goals: dict[str, float] = {}  # noqa: RUF012 (never changed)
    """How many times faster than a peer Triton should be; under "ms", its time."""


def toy(size: int, small: int = 20) -> int:
    return min(size, small) if REHEARSAL else size


def randn(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.randn(shape, dtype=dtype, device=DEVICE)


def ours(function: Callable[..., Any], *args: Any, **options: Any) -> Methods:
    return {name: partial(function, *args, backend=name, **options) for name in BACKENDS}


def training(methods: dict[str, Any], *inputs: Tensor) -> Methods:
    """Each method's forward and backward pass, which returns its output."""

    def step(forward: Callable[..., Tensor]) -> Tensor:
        out = forward(*inputs)
        torch.autograd.grad(out, inputs, out)
        return out.detach()

    for x in inputs:
        x.requires_grad_()
    return {name: partial(step, forward) for name, forward in methods.items()}


def matmul_topk(query: Tensor, key: Tensor, k: int) -> list[Any]:
    bias = key.square().sum(1) / -2
    return [torch.addmm(bias, part, key.T).topk(k) for part in query.split(2048)]


def search(n: int, m: int, d: int, k: int, dtype: torch.dtype, spread: str = "") -> Methods:
    query, key = (randn(toy(rows), toy(d), dtype=dtype) for rows in (n, m))
    for x in (query, key):
        if spread == "sorted":
            x.mul_(0.01).add_(torch.linspace(-9, 9, len(x), device=DEVICE)[:, None])
        if spread == "in two far clusters":
            x.add_(1e4 * (x[:, :1] > 0))
    if spread == "one query among duplicates":
        query[0] = key[::8] = 9
    k = toy(k, 4)
    methods = ours(gk.topk, query, key, k, "l2")
    methods["matmul and topk"] = partial(matmul_topk, query, key, k)
    if dtype == torch.bfloat16 and not REHEARSAL and importlib.util.find_spec("flashlib"):
        methods["FlashLib"] = lambda: importlib.import_module("flashlib").flash_knn(query, key, k)
    return methods


class Sparsemax(torch.autograd.Function):
    """By a full sort, with the closed-form gradient."""

    @staticmethod
    def forward(ctx: Any, z: Tensor) -> Tensor:
        ranks = torch.arange(1, z.shape[-1] + 1, device=z.device)
        sums = z.sort(descending=True).values.cumsum(-1, dtype=torch.float32)
        out = (z - sums.sub_(1).div_(ranks).amax(-1, keepdim=True).to(z.dtype)).relu_()
        ctx.save_for_backward(out)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        support = ctx.saved_tensors[0] > 0
        grad = grad * support
        mean = grad.sum(-1, keepdim=True) / support.sum(-1, keepdim=True).clamp_min(1)
        return (grad - mean) * support


def dense_scores(query: Tensor, key: Tensor) -> Tensor:
    return query * query.shape[-1] ** -0.5 @ key.mT


def dense_topk(query: Tensor, key: Tensor, value: Tensor, k: int, bias: Any = None) -> Tensor:
    z = dense_scores(query, key) if bias is None else dense_scores(query, key) + bias
    return z.masked_fill(z < z.detach().topk(k).values[..., -1:], -inf).softmax(-1) @ value


def attention(size: int, heads: int, n: int, dtype: torch.dtype, rule: str = "") -> Methods:
    """`rule` is "causal", "padded", "biased" or nothing."""
    size, heads, n, k = toy(size, 1), toy(heads, 2), toy(n), toy(16, 4)
    options: dict[str, Any] = {"is_causal": rule == "causal"}
    if rule == "padded":
        lengths = torch.linspace(n // 2, n, size, device=DEVICE).view(size, 1, 1, 1)
        options["attn_mask"] = torch.arange(n, device=DEVICE) < lengths
    if rule == "biased":
        options["attn_mask"] = randn(1, heads, n, n, dtype=dtype)
    methods: dict[str, Any] = ours(gk.topk_attention, k=k, **options)
    methods["SDPA"] = partial(scaled_dot_product_attention, **options)
    if size * heads * n * n <= 1 << 30:
        bias = options.get("attn_mask")
        if rule == "causal":
            bias = torch.full((n, n), -inf, dtype=dtype, device=DEVICE).triu(1)
        if rule == "padded":
            bias = torch.where(bias, 0, -inf).to(dtype)
        methods["dense top-k"] = partial(dense_topk, k=k, bias=bias)
    if not rule:
        methods["sparsemax"] = lambda q, k, v: Sparsemax.apply(dense_scores(q, k)) @ v
    return training(methods, *(randn(size, heads, n, toy(64), dtype=dtype) for _ in range(3)))


def decoding() -> Methods:
    query, key, value = (
        randn(toy(8, 1), toy(32, 2), toy(n), toy(128), dtype=torch.bfloat16)
        for n in (1, 8192, 8192)
    )
    sdpa = partial(scaled_dot_product_attention, query, key, value)
    return ours(gk.topk_attention, query, key, value, toy(16, 4)) | {"SDPA": sdpa}


def graphs(count: int, nodes: int) -> Methods:
    """The peers have it easy, as graphs of one size need no padding."""
    count, nodes, k = toy(count, 2), toy(nodes, 10), toy(8, 4)
    ptr = torch.arange(count + 1, device=DEVICE) * nodes

    def stacked(attend: Callable[..., Tensor]) -> Callable[..., Tensor]:
        return lambda *inputs: attend(*(x.view(count, 1, nodes, -1) for x in inputs))

    peers = {"SDPA": scaled_dot_product_attention, "dense top-k": partial(dense_topk, k=k)}
    methods = ours(gk.topk_attention, k=k, ptr=ptr) | {x: stacked(f) for x, f in peers.items()}
    return training(methods, *(randn(count * nodes, toy(64)) for _ in range(3)))


def implicit_graph(z: Tensor, x: Tensor) -> Tensor:
    graph = gk.threshold_graph(z, z, 0.0, "dot", store=False, backend="triton")
    product, degree = gk.evaluate(graph.lazy @ x, graph.lazy.degree())
    return product / degree[:, None]


def dense_graph(z: Tensor, x: Tensor) -> Tensor:
    graph = (z @ z.T).relu()
    return graph @ x / graph.sum(1, keepdim=True)


def threshold() -> Methods:
    inputs = (randn(toy(20_000), toy(d)) for d in (64, 16))
    return training({"triton": implicit_graph, "dense": dense_graph}, *inputs)


def words(select: bool) -> Methods:
    """Features as sparse as Cora's."""
    dense = (torch.rand(toy(20_000), toy(1433, 200), device=DEVICE) < 0.0127).float()
    forms, x = {"triton": dense.to_sparse_csr(), "triton, dense": dense}, randn(len(dense), 16)
    if select:
        methods = {name: partial(gk.topk, z, z, 16, backend="triton") for name, z in forms.items()}
        return methods | {"matmul and topk": lambda: (dense @ dense.T).topk(16)}
    methods = {name: partial(implicit_graph, z, x) for name, z in forms.items()}
    return methods | {"dense": partial(dense_graph, dense, x)}


def made_up_graph(n: int, d: int, degree: int, labels: int, classes: int) -> Any:
    from torch_geometric.data import Data
    from torch_geometric.utils import to_undirected

    edges = to_undirected(torch.randint(n, (2, n * degree // 2)))
    return Data(torch.randn(n, d), edges, y=torch.randint(classes, (labels,)))


def epoch(model: str, peer: str) -> Methods:
    """Training and validation, on random data in the shape of PROTEINS or of Cora."""
    from gsl_models.training.fitting import make_trainer

    if model == "idgl":
        data = made_up_graph(toy(2708, 60), toy(1433), 4, toy(2708, 60), 3)
    else:
        sizes = torch.randint(10, 70, (toy(1113, 30),)).tolist()
        data = [made_up_graph(n, 4, 4, 1, 2) for n in sizes]
    names = {"triton": model, peer: peer}  # a model's ops take the "auto" back end
    return {x: make_trainer(name, data, device=DEVICE).run_epoch for x, name in names.items()}


BF16, FP32 = torch.bfloat16, torch.float32
KNN, CAUSAL = "l2, 16,384 x 100,000 x 128, bf16, k=16", "causal attention, 8 x 8 x 4,096"
SMALL, MEDIUM = "attention, 4,096 graphs of 30 nodes", "l2, 2,000 x 2,000 x 64, k=16"
THRESHOLD, SHORT = "threshold graph and gradients, 20,000 x 64", "causal attention, 2 x 8 x 512"

CASES = {
    **{
        f"l2, 16,384 x 100,000 x 128, bf16, k={k}": Case(
            partial(search, 16_384, 100_000, 128, k, BF16), {"ms": ms, "FlashLib": 2}
        )
        for k, ms in ((16, 2.0), (8, 1.3), (32, 2.4))
    },
    CAUSAL: Case(partial(attention, 8, 8, 4096, BF16, "causal"), {"SDPA": 1}),
    "causal attention, 1 x 8 x 32,768": Case(
        partial(attention, 1, 8, 32_768, BF16, "causal"), {"SDPA": 3}
    ),
    "attention, 128 graphs of 30 nodes": Case(partial(graphs, 128, 30)),
    "padded attention, 8 x 8 x 2,048": Case(partial(attention, 8, 8, 2048, BF16, "padded")),
    "an epoch of DGSLN": Case(partial(epoch, "dgsln-h", "gcn")),
    "an epoch of IDGL": Case(partial(epoch, "idgl", "gcn")),
    SHORT: Case(partial(attention, 2, 8, 512, BF16, "causal")),
    "attention, 32 x 12 x 512": Case(partial(attention, 32, 12, 512, BF16)),
    "biased attention, 4 x 8 x 2,048": Case(partial(attention, 4, 8, 2048, BF16, "biased")),
    "attention, 32,768 nodes, float32": Case(
        partial(attention, 1, 1, 32_768, FP32), {"dense top-k": 10, "sparsemax": 30}
    ),
    "decoding, 8 x 32 heads of 8,192 keys": Case(decoding),
    SMALL: Case(partial(graphs, 4096, 30)),
    "attention, 100 graphs of 500 nodes": Case(partial(graphs, 100, 500)),
    MEDIUM: Case(partial(search, 2000, 2000, 64, 16, FP32), {"matmul and topk": 1}),
    **{
        f"l2, {n:,} x {n:,} x {d:,}, k={k} {spread}".strip(): Case(
            partial(search, n, n, d, k, FP32, spread), {"matmul and topk": 1}
        )
        for n, d, k, spread in (
            (500, 4096, 16, ""),
            (20_000, 64, 1000, ""),
            *((32_768, 64, 16, spread) for spread in ("", "sorted", "in two far clusters")),
            (32_768, 64, 16, "one query among duplicates"),
        )
    },
    THRESHOLD: Case(threshold),
    "threshold graph, 20,000 rows of 18 in 1,433 words": Case(partial(words, False)),
    "dot, k=16, 20,000 rows of 18 in 1,433 words": Case(partial(words, True)),
}
"""The most telling come first, in case time runs out. Attention includes its gradients."""

TUNED_ON = {
    **dict.fromkeys(("hits", "bins", "sample_cost"), (KNN,)),
    **dict.fromkeys(("narrow_hits", "gradients"), (CAUSAL,)),
    "finish": (KNN, CAUSAL),
    "scan_short": (SMALL,),
    "large_work": (MEDIUM, SHORT),
    "sweep": (THRESHOLD,),
}
"""For each field of `tunings.CANDIDATES`, the cases that choose its winner."""
