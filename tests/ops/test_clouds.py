"""`radius`, `radius_graph`, `nearest` and `fps`, against all pairs in float64."""

import _thread
import signal
import threading
import time
from math import ceil, inf, nan

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch.export import Dim

import gsl_kernels as gk
from gsl_kernels.backends import cpu_points
from gsl_kernels.ops import radius as radius_module

DTYPES = torch.float32, torch.float64, torch.float16, torch.bfloat16


def ids(sizes):
    return torch.repeat_interleave(torch.tensor(sizes))


def lattice(n, d, dtype=torch.float32, side=9, faults=0.0):
    """Small integers, whose distances are exact and often tie. The rows are not contiguous."""
    x = torch.randint(side, (d, n)).to(dtype).T
    x[torch.rand(n) < faults, :1] = nan
    x[torch.rand(n) < faults, -1:] = -inf
    return x


def distances(y, x, batch_y=None, batch_x=None):
    """Squared, and infinite for a pair that can never be an edge."""
    squares = (y.double()[:, None] - x.double()).square().sum(2).nan_to_num(inf, inf)
    return squares if batch_x is None else squares.masked_fill(batch_y[:, None] != batch_x, inf)


def dense_radius(squares, r, limit):
    values, order = (part[:, :limit] for part in squares.sort(stable=True))
    row, place = (values < r * r).nonzero().T
    return torch.stack((row, order[row, place]))


def dense_fps(x, batch, ratios, starts=None):
    samples = []
    for graph, ratio in enumerate(ratios):
        rows = ((batch == graph) & x.isfinite().all(1)).nonzero()[:, 0]
        cloud, far = x[rows].double(), torch.full((len(rows),), inf).double()
        for step in range(ceil(len(rows) * ratio)):
            i = far.argmax() if step or starts is None else (rows == starts[graph]).nonzero()[0, 0]
            samples.append(int(rows[i]))
            far = far.minimum((cloud - cloud[i]).square().sum(1))
            far[i] = -1
    return samples


def call(ops, function, *args, **options):
    return function(*map(ops.to, args), backend=ops.backend, **options).cpu()


def examples(ops, **strategies):
    """Runs the decorated function at once."""
    count, quiet = 3 if ops.slow else 30, list(HealthCheck)
    chosen = settings(
        max_examples=count, deadline=None, derandomize=True, suppress_health_check=quiet
    )
    return lambda check: chosen(given(**strategies)(check))()


def test_radius_on_ragged_batches(tile_ops):
    size = st.integers(0, 12 if tile_ops.slow else 150)

    @examples(
        tile_ops,
        sizes=st.lists(st.tuples(size, size), min_size=1, max_size=3),
        d=st.sampled_from([3, 0, 1, 2, 9]),
        r=st.sampled_from([5, 0, 1, 2.5, 11, inf]),
        limit=st.sampled_from([4, 1, 32, 70, None]),
        dtype=st.sampled_from(DTYPES),
        faults=st.sampled_from([0.1, 0, 1]),
        loop=st.booleans(),
    )
    def check(sizes, d, r, limit, dtype, faults, loop):
        bx, by = (ids(side) for side in zip(*sizes, strict=True))
        x, y = (lattice(len(batch), d, dtype, faults=faults) for batch in (bx, by))
        if len(sizes) == 1:
            bx = by = None
        wanted = dense_radius(distances(y, x, by, bx), r, limit)
        assert torch.equal(call(tile_ops, gk.radius, x, y, r, bx, by, limit), wanted)
        squares = distances(x, x, bx, bx)
        wanted = dense_radius(squares if loop else squares.fill_diagonal_(inf), r, limit)
        assert torch.equal(call(tile_ops, gk.radius_graph, x, r, bx, loop, limit), wanted.flip(0))


def test_lists_grow_past_their_first_size(tile_ops, monkeypatch):
    monkeypatch.setattr(radius_module, "FIRST_K", 4)
    monkeypatch.setattr(cpu_points, "_ROOM", 4)
    x = lattice(24 if tile_ops.slow else 900, 2, side=12)
    x[::4] = 0
    for limit in (10 if tile_ops.slow else 200, None):
        edges = call(tile_ops, gk.radius_graph, x, 3, None, False, limit, "target_to_source")
        assert torch.equal(edges, dense_radius(distances(x, x).fill_diagonal_(inf), 3, limit))


def test_radius_is_knn_cut_at_r(cpu_ops):
    x = torch.randn(6000, 3) + 100
    top = gk.topk(x, x, 12, "l2", exclude_self=True)
    inside = top.values.flatten() > -0.0625
    assert 0.2 < inside.float().mean() < 0.8
    edges = gk.radius_graph(x, 0.25, max_num_neighbors=12)
    assert torch.equal(edges, gk.knn_graph(x, 12)[:, inside])


def test_nearest(tile_ops):
    bx, by = ids([20, 0, 0, 9, 2]), ids([5, 0, 3, 4, 1])
    x, y = lattice(31, 2, torch.float16, faults=0.1), lattice(13, 2, faults=0.1)
    y[-1] = nan
    least, wanted = distances(x, y, bx, by).min(1)
    assert torch.equal(call(tile_ops, gk.nearest, x, y, bx, by), wanted.where(least < inf, -1))
    assert call(tile_ops, gk.nearest, x[:0], y[:0]).shape == (0,)


def test_fps_on_ragged_batches(tile_ops):
    size = st.integers(0, 12 if tile_ops.slow else 300)

    @examples(
        tile_ops,
        graphs=st.lists(st.tuples(size, st.sampled_from([0.5, 0.125, 1])), min_size=1, max_size=3),
        d=st.sampled_from([3, 0, 1, 2, 20]),
        dtype=st.sampled_from(DTYPES),
        faults=st.sampled_from([0.1, 0, 1]),
    )
    def check(graphs, d, dtype, faults):
        sizes, ratios = zip(*graphs, strict=True)
        x, batch = lattice(sum(sizes), d, dtype, faults=faults), ids(sizes)
        found = call(tile_ops, gk.fps, x, batch.int(), torch.tensor(ratios).float(), False)
        assert found.tolist() == dense_fps(x, batch, ratios)


@pytest.mark.parametrize("dtype", DTYPES[:2])
def test_fps_of_several_blocks_and_levels(ops, dtype):
    n, ratio = (2100, 2**-8) if ops.slow else (9000, 2**-4)
    x, batch = lattice(n + 10, 3, dtype, side=40), ids([10, n])
    found = call(ops, gk.fps, x, batch, ratio)
    assert found.tolist() == dense_fps(x, batch, [ratio] * 2, starts=found[:2])


@pytest.mark.parametrize("unit", [0, 1, 1e-30, 1e30])
def test_fps_takes_no_point_twice(tile_ops, unit):
    """Among duplicates, and where squared distances underflow or overflow."""
    n = 12 if tile_ops.slow else 200
    found = call(tile_ops, gk.fps, lattice(n, 2, side=3) * unit, None, 1)
    assert sorted(found.tolist()) == list(range(n))


def test_fps_counts_in_float32_and_flattens_features():
    x = torch.randn(100, 2, 2)
    assert [len(gk.fps(x, ratio=ratio)) for ratio in (0.07, 0.071, 1e-60, 1)] == [7, 8, 1, 100]
    assert torch.equal(
        gk.fps(x, None, torch.tensor(0.5), False), gk.fps(x.view(-1, 4), None, 0.5, False)
    )


def test_random_starts_follow_torchs_generator():
    x, batch = torch.randn(4000, 3), torch.arange(4000) // 4
    state = torch.get_rng_state()
    gk.fps(x, batch, random_start=False)
    assert torch.equal(state, torch.get_rng_state())
    first, second = gk.fps(x, batch, 0.25), gk.fps(x, batch, 0.25)
    torch.set_rng_state(state)
    assert torch.equal(gk.fps(x, batch, 0.25), first) and not torch.equal(first, second)
    assert torch.equal(batch[first], torch.arange(1000)) and (first % 4).bincount().min() > 180


class Pipeline(torch.nn.Module):
    """Each of the four, on sizes that only the data can tell."""

    def forward(self, x, batch):
        picked = gk.fps(x, batch, 0.3, random_start=False)
        centres, owner = x[picked], batch[picked]
        edges = gk.radius(x, centres, 1.0, batch, owner), gk.radius_graph(x, 1.0, batch)
        return picked, *edges, gk.nearest(x, centres, batch, owner)


def assert_equal(found, wanted):
    torch.testing.assert_close(found, wanted, rtol=0, atol=0)


def test_threads_change_nothing():
    inputs, before = (torch.randn(20_000, 3), ids([15_000, 10, 4990])), torch.get_num_threads()
    try:
        results = [torch.set_num_threads(count) or Pipeline()(*inputs) for count in (1, 3)]
    finally:
        torch.set_num_threads(before)
    assert_equal(*results)


def test_compile_and_export_run_at_other_sizes():
    def cloud(n):
        return torch.randn(n, 3, requires_grad=True), ids([n - 3, 3])

    torch.compiler.reset()
    module, shapes = Pipeline(), [{0: Dim("n")}] * 2
    exported = torch.export.export(module, cloud(20), dynamic_shapes=shapes).module()
    compiled = torch.compile(module, fullgraph=True, dynamic=True, backend="aot_eager")
    with torch._dynamo.config.patch(error_on_recompile=True):
        for n in (20, 4, 50):
            inputs = cloud(n)
            inputs[0].data[-1] = nan
            assert_equal((exported(*inputs), compiled(*inputs)), (module(*inputs),) * 2)
    sample = torch.compile(gk.fps, fullgraph=True, backend="aot_eager")
    assert len({int(sample(inputs[0])[0]) for _ in range(8)}) > 1


def test_meta_tensors():
    x = torch.empty(9, 3, device="meta")
    assert gk.radius_graph(x, 1.0, max_num_neighbors=4).shape == (2, 36)
    assert gk.fps(x).shape == (5,) and gk.nearest(x, x[:2]).shape == (9,)


def test_ctrl_c_stops_fps_whichever_thread_has_the_long_cloud():
    x, batch = torch.randn(100_010, 64), ids([10, 100_000])
    before, start = signal.signal(signal.SIGINT, signal.default_int_handler), time.monotonic()
    try:
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.5, _thread.interrupt_main).start()
            gk.fps(x, batch, 1.0)
    finally:
        signal.signal(signal.SIGINT, before)
    assert time.monotonic() - start < 20  # the whole call takes minutes


X, SORTED, UNSORTED = torch.zeros(4, 2), ids([2, 2]), torch.tensor([0, 1, 0, 1])


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda: gk.radius(X, X, -1), ValueError, "r must be at least 0"),
        (lambda: gk.radius_graph(X, nan), ValueError, "r must be at least 0"),
        (lambda: gk.radius_graph(X, "1"), TypeError, "r must be a number"),
        (lambda: gk.radius_graph(X, 1, max_num_neighbors=0), ValueError, "max_num_neighbors"),
        (lambda: gk.radius_graph(X, 1, flow="up"), ValueError, "flow"),
        (lambda: gk.radius_graph(X, 1, UNSORTED), ValueError, "batch must be sorted"),
        (lambda: gk.radius_graph(X, 1, backend="gpu"), ValueError, "backend"),
        (lambda: gk.radius(X, X, 1, UNSORTED, SORTED), ValueError, "batch_x must be sorted"),
        (lambda: gk.radius(X, X, 1, SORTED), ValueError, "both batch_x and batch_y"),
        (lambda: gk.radius(X, X[:, :1], 1), ValueError, "y must have the 2 features"),
        (lambda: gk.nearest(X, X, SORTED, UNSORTED), ValueError, "batch_y must be sorted"),
        (lambda: gk.nearest(X, X, SORTED, SORTED * 2), ValueError, "batch_y .* lacks 1"),
        (lambda: gk.nearest(X, X[:0]), ValueError, "y must have a point"),
        (lambda: gk.nearest(X, X, backend="gpu"), ValueError, "backend"),
        (lambda: gk.fps(X.numpy()), TypeError, "x must be a tensor"),
        (lambda: gk.fps(X, ratio=0), ValueError, "ratio must be above 0"),
        (lambda: gk.fps(X, ratio=1.5), ValueError, "ratio must be above 0"),
        (lambda: gk.fps(X, ratio=torch.tensor([nan])), ValueError, "ratio must be above 0"),
        (lambda: gk.fps(X, SORTED * 2, torch.ones(2)), ValueError, "ratio .* graph 2"),
        (lambda: gk.fps(X, ratio=torch.ones(1, 1)), ValueError, "ratio must have shape"),
        (lambda: gk.fps(X, UNSORTED), ValueError, "batch must be sorted"),
        (lambda: gk.fps(X, SORTED[:3]), ValueError, "batch must have shape"),
        (lambda: gk.fps(X, backend="gpu"), ValueError, "backend"),
    ],
)
def test_bad_arguments(function, error, message):
    with pytest.raises(error, match=message):
        function()
