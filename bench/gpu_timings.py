"""The measuring stages of gpu.py: `gpu_timings.py STAGE FILE` appends one JSON line per result."""

import importlib
import importlib.util
import json
import re
import statistics
import sys
import traceback
from collections.abc import Callable, Iterator
from functools import partial
from math import inf
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

import gsl_kernels as gk
from gsl_kernels.backends.triton import tuning
from tests.gpu import tunings

DEVICE = torch.device("cuda", 0)
BACKENDS = [name for name in ("triton", "cuda") if name in gk.available_backends()]
KNN_SHAPE = (16_384, 100_000, 128)
KNN_TARGETS_MS = {8: 1.3, 16: 2.0, 32: 2.4}
ATTENTION_NODES = 32_768
ATTENTION_TARGETS = {"dense top-k": 10, "sparsemax": 30}
THRESHOLD_NODES = 20_000
MILLION = 1_000_000

Methods = dict[str, Callable[[], Any]]
Case = tuple[str, Methods, dict[str, Any]]
"""A name, the ways to compute it, and its targets."""


def record(case: str, method: str, **fields: Any) -> None:
    with open(sys.argv[2], "a") as file:
        print(json.dumps({"case": case, "method": method, **fields}), file=file)
    print(case, method, fields)


def milliseconds(function: Callable[[], Any]) -> float:
    """The median of single calls from an idle GPU, so that the host's work counts."""
    function()
    times: list[float] = []
    while len(times) < 3 or (len(times) < 25 and sum(times) < 300):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda.synchronize()
        start.record()
        function()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end))
    return statistics.median(times)


def randn(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.randn(shape, dtype=dtype, device=DEVICE)


def ours(function: Callable[..., Any], *args: Any, **options: Any) -> Methods:
    return {name: partial(function, *args, backend=name, **options) for name in BACKENDS}


def chunked_knn(query: Tensor, key: Tensor, k: int) -> list[Any]:
    bias = key.square().sum(1) / -2
    return [torch.addmm(bias, part, key.T).topk(k) for part in query.split(2048)]


def knn_case(k: int) -> Case:
    n, m, d = KNN_SHAPE
    query, key = randn(n, d, dtype=torch.bfloat16), randn(m, d, dtype=torch.bfloat16)
    methods = ours(gk.topk, query, key, k, "l2")
    methods["chunked top-k"] = partial(chunked_knn, query, key, k)
    if importlib.util.find_spec("flashlib"):
        methods["FlashLib"] = lambda: importlib.import_module("flashlib").flash_knn(query, key, k)
    return f"l2 {n} x {m}, d={d}, bf16, k={k}", methods, {"ms": KNN_TARGETS_MS[k]}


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
    return query * query.shape[-1] ** -0.5 @ key.T


def dense_topk(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    z = dense_scores(query, key)
    return z.masked_fill(z < z.detach().topk(16).values[:, -1:], -inf).softmax(-1) @ value


def chunked_topk(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    with torch.no_grad():
        kept = torch.cat([(part @ key.T).topk(16).indices for part in query.split(4096)])
    weights = ((query[:, None] * key[kept]).sum(-1) * query.shape[-1] ** -0.5).softmax(-1)
    return (weights[..., None] * value[kept]).sum(1)


def training_step(attend: Callable[..., Tensor], inputs: list[Tensor]) -> None:
    out = attend(*inputs)
    torch.autograd.grad(out, inputs, out)


def training(methods: Methods, n: int, dtype: torch.dtype = torch.float32) -> Methods:
    inputs = [randn(n, 64, dtype=dtype).requires_grad_() for _ in range(3)]
    return {name: partial(training_step, attend, inputs) for name, attend in methods.items()}


def attention_case(dtype: torch.dtype) -> Case:
    methods: dict[str, Any] = ours(gk.topk_attention, k=16) | {
        "dense top-k": dense_topk,
        "sparsemax": lambda query, key, value: Sparsemax.apply(dense_scores(query, key)) @ value,
        "SDPA": lambda *inputs: scaled_dot_product_attention(*(x[None, None] for x in inputs)),
        "chunked top-k": chunked_topk,
    }
    name = f"attention and its gradients, n={ATTENTION_NODES}, d=64, k=16, {dtype}"
    return name, training(methods, ATTENTION_NODES, dtype), ATTENTION_TARGETS


def implicit_graph(z: Tensor, x: Tensor) -> Tensor:
    graph = gk.threshold_graph(z, z, 0.0, "dot", store=False, backend="triton")
    product, degree = gk.evaluate(graph.lazy @ x, graph.lazy.degree())
    return product / degree[:, None]


def dense_graph(z: Tensor, x: Tensor) -> Tensor:
    graph = (z @ z.T).relu()
    return graph @ x / graph.sum(1, keepdim=True)


def threshold_case() -> Case:
    inputs = [randn(THRESHOLD_NODES, d).requires_grad_() for d in (64, 16)]
    methods = {"triton": implicit_graph, "dense": dense_graph}
    steps: Methods = {name: partial(training_step, f, inputs) for name, f in methods.items()}
    return f"threshold graph times 16 columns, with gradients, n={THRESHOLD_NODES}, d=64", steps, {}


def words_cases() -> Iterator[Case]:
    """Features as sparse as Cora's."""
    words = (torch.rand(THRESHOLD_NODES, 1433, device=DEVICE) < 0.0127).float()
    forms = {"triton": words.to_sparse_csr(), "triton on dense features": words}
    x, size = randn(THRESHOLD_NODES, 16), f"n={THRESHOLD_NODES}, 18 of 1,433 words"
    methods: Methods = {name: partial(implicit_graph, z, x) for name, z in forms.items()}
    methods["dense"] = partial(dense_graph, words, x)
    yield f"threshold graph times 16 columns, {size}", methods, {}
    methods = {name: partial(gk.topk, z, z, 16, backend="triton") for name, z in forms.items()}
    methods["dense"] = lambda: (words @ words.T).topk(16)
    yield f"dot, k=16, {size}", methods, {}


def cases() -> Iterator[Case]:
    yield from map(knn_case, KNN_TARGETS_MS)
    yield from map(attention_case, (torch.bfloat16, torch.float32))
    yield threshold_case()
    yield from words_cases()
    x = randn(ATTENTION_NODES, 64)
    inputs = {
        "random": x,
        "sorted": x * 0.01 + torch.linspace(-9, 9, len(x), device=DEVICE)[:, None],
        "two far clusters": x + 1e4 * (x[:, :1] > 0),
    }
    for name, x in inputs.items():
        yield f"l2, n={len(x)}, d=64, k=16, {name}", ours(gk.topk, x, x, 16, "l2"), {}
    for graphs in (128, 4096):
        ptr = torch.arange(graphs + 1, device=DEVICE) * 30
        methods = training(ours(gk.topk_attention, k=8, ptr=ptr), 30 * graphs)
        yield f"attention and its gradients, {graphs} graphs of 30 nodes", methods, {}


def measure(case: str, method: str, function: Callable[[], Any]) -> float | None:
    """Records a time, or why there is none."""
    try:
        time = milliseconds(function)
    except Exception as error:
        traceback.print_exc()
        record(case, method, note=f"{type(error).__name__}: {error}")
        return None
    record(case, method, value=time, unit="ms")
    return time


def peak_memory() -> None:
    case = f"attention and its gradients, n={MILLION}, d=64, k=16: peak memory"
    for name, step in training(ours(gk.topk_attention, k=16), MILLION).items():
        torch.cuda.reset_peak_memory_stats()
        step()
        record(case, name, value=torch.cuda.max_memory_allocated() / 1e9, unit="GB")
    record(case, "target", value=4, unit="GB")


def breakdown() -> None:
    case, methods, _ = knn_case(16)
    for name in BACKENDS:
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            methods[name]()
            torch.cuda.synchronize()
        for event in profile.key_averages():
            if event.device_time_total:
                kernel = "".join(re.findall(r"\w+_kernel", event.key)[:1]) or event.key[:30]
                time = event.device_time_total / 1000
                record(f"{case}: kernels of {name}", kernel, value=time, unit="ms")


def compare() -> bool:
    peak_memory()
    worked = True
    for case, methods, targets in cases():
        times = {name: measure(case, name, function) for name, function in methods.items()}
        worked &= all(times[name] for name in BACKENDS if name in times)
        for peer, target in targets.items():
            if peer == "ms":
                record(case, "target", value=target, unit="ms")
            elif (theirs := times[peer]) and (own := times["triton"]):
                record(case, f"{peer} / triton (target {target})", value=theirs / own, unit="x")
        torch.cuda.empty_cache()
    breakdown()
    return worked


def variants() -> Iterator[tuple[str, str, Callable[[], Any]]]:
    """Each candidate of the tuning table, with the others at their defaults."""
    default = tuning.tuning_for(DEVICE)
    selects = knn_case(8), knn_case(32), attention_case(torch.bfloat16)
    for case, methods, _ in (*selects, threshold_case()):
        for field, values in tunings.CANDIDATES.items():
            for value in values if (field == "sweep") == case.startswith("threshold") else ():
                tuned = tunings.forced(default._replace(**{field: value}))
                label = str(value if isinstance(value, int) else tuple(value))
                label += "*" * (value == getattr(default, field))
                yield f"{case}: {field} (* is the default)", label, tuned(methods["triton"])


def sweep() -> bool:
    """Fails if a tile shape changes the keys that are selected."""
    first: dict[str, Tensor] = {}
    agree = True
    for case, label, function in variants():
        if measure(case, label, function) and (top := function()) is not None:
            expected = first.setdefault(case, top.indices)
            # Sums in another order may swap near-ties, and nothing more.
            if (top.indices != expected).float().mean() > 1e-3:
                record(case, label, note="selects other keys")
                agree = False
    return agree and bool(first)


def precompile() -> bool:
    """Fills Triton's cache while the tests run."""
    for _, methods, _ in cases():
        for name in {*BACKENDS, "FlashLib"} & set(methods):
            attempt(methods[name])
    for *_, function in variants():
        attempt(function)
    return True


def attempt(function: Callable[[], Any]) -> None:
    try:
        function()
    except Exception:
        traceback.print_exc()  # the stage that times it records the failure


def exercise() -> bool:
    """Each path of the CUDA C++ kernels, on inputs small enough for compute-sanitizer."""
    ptr = torch.tensor([0, 1, 1, 40, 300], device=DEVICE)
    for dtype, d, k in ((torch.bfloat16, 128, 8), (torch.float32, 5, 40)):
        x = randn(2, 300, d, dtype=dtype)
        x[1, 100:] = x[1, 100]  # duplicates, which are settled in the middle of the pass
        for split_keys, options in ((100, {}), (2048, {"ptr": ptr, "exclude_self": True})):
            with tunings.forced(tuning.tuning_for(DEVICE)._replace(split_keys=split_keys)):
                outs = [f() for f in ours(gk.topk_attention, x, x, x, k, **options).values()]
            torch.testing.assert_close(outs[-1], outs[0], rtol=0.02, atol=0.02)
    return True


if __name__ == "__main__":
    torch.manual_seed(0)
    stages = {stage.__name__: stage for stage in (compare, sweep, precompile, exercise)}
    sys.exit(not stages[sys.argv[1]]())
