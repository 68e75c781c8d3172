"""Runs a function in several processes on loopback. They fork from one server, so torch is
imported once."""

import gc
import multiprocessing
import os
import socket
import sys
import time
from datetime import timedelta

import torch
import torch.distributed as dist

DEADLINE = 150
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _rank(function, environment, join):
    gc.freeze()  # or each collection walks, and so copies, all that the server imported
    os.environ.update(environment)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    if join:
        dist.init_process_group("gloo", timeout=timedelta(seconds=2 * DEADLINE))
    function()
    if join:
        dist.barrier()
        gc.collect()  # DDP must not outlive its group
        dist.destroy_process_group()


def launch(function, ranks, join=True):
    """Each rank's exit code; None for one that hung. The group's own timeout is never reached."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["pytest", "gsl_models.training.distributed"])
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), **LOOPBACK}
    shared |= {"WORLD_SIZE": str(ranks), "CUDA_VISIBLE_DEVICES": ""}
    processes = [
        context.Process(target=_rank, args=(function, shared | {"RANK": str(rank)}, join))
        for rank in range(ranks)
    ]
    end = time.monotonic() + DEADLINE
    try:
        for process in processes:
            process.start()
        for process in processes:
            process.join(max(end - time.monotonic(), 0))
        return [process.exitcode for process in processes]
    finally:
        for process in processes:
            if process.is_alive():
                process.kill()
