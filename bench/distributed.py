"""Time and memory of sharded attention on loopback: `python bench/distributed.py`.

Each rank has one thread. One rank means plain `gk.topk_attention`, with no ring. Memory is the
most that any rank adds to its resident set: its inputs, the pass and the gradients.
"""

import argparse
import os
import tempfile
from functools import partial
from pathlib import Path
from time import perf_counter

import torch
import torch.distributed as dist
import torch.multiprocessing as mp

import gsl_kernels as gk
from gsl_models.memory import peak_extra_mb


def step(ranks: int, rows: int, args: argparse.Namespace, seconds: list[float]) -> None:
    query, key, value = (torch.randn(rows, args.dim, requires_grad=True) for _ in range(3))
    key = query if args.same else key
    attention = gk.topk_attention if ranks == 1 else gk.distributed.topk_attention
    dist.barrier()
    start = perf_counter()
    attention(query, key, value, args.k, exclude_self=True).sum().backward()
    dist.barrier()
    seconds.append(perf_counter() - start)


def measure(rank: int, ranks: int, args: argparse.Namespace, folder: Path) -> None:
    torch.set_num_threads(1)
    torch.manual_seed(rank)
    dist.init_process_group("gloo", (folder / "store").as_uri(), world_size=ranks, rank=rank)
    step(ranks, 2048, args, [])
    seconds: list[float] = []
    rows = args.nodes * (rank + 1) // ranks - args.nodes * rank // ranks
    peaks = [peak_extra_mb(partial(step, ranks, rows, args, seconds)) for _ in range(args.repeats)]
    figures = torch.tensor([min(seconds), peaks[0]])
    dist.all_reduce(figures, dist.ReduceOp.MAX)
    if rank == 0:
        torch.save(figures, folder / "figures")
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=100_000)
    parser.add_argument("--dim", type=int, default=64)
    parser.add_argument("--k", type=int, default=16)
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--same", action="store_true", help="the keys are the queries")
    parser.add_argument("--repeats", type=int, default=1)
    args = parser.parse_args()
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    print(f"{args.nodes} nodes, d = {args.dim}, k = {args.k}, forward and backward")
    first = None
    for ranks in args.ranks:
        with tempfile.TemporaryDirectory() as name:
            mp.start_processes(measure, (ranks, args, Path(name)), ranks, start_method="fork")
            seconds, peak = torch.load(Path(name) / "figures").tolist()
        first = first or seconds
        print(f"{ranks} ranks {seconds:8.2f} s {first / seconds:6.2f}x {peak:8.0f} MB a rank")


if __name__ == "__main__":
    main()
