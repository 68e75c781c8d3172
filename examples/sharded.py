"""A learned graph over nodes that no single process holds.

    torchrun --nproc-per-node 2 examples/sharded.py

Each node must name its cluster from its neighbours' noisy features alone.
"""

import os

import torch
import torch.distributed as dist
from torch import Tensor, nn

import gsl_kernels as gk

CLASSES, FEATURES = 4, 16


class Classifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed, self.classify = nn.Linear(FEATURES, 8), nn.Linear(FEATURES, CLASSES)

    def forward(self, x: Tensor) -> Tensor:
        h = self.embed(x)
        mixed = gk.distributed.topk_attention(h, h, x, 8, score="l2", exclude_self=True)
        return self.classify(mixed)


def train(nodes: int, steps: int, device: str) -> float:
    """Returns the accuracy over all ranks' nodes."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(rank)
    y = torch.arange(nodes * rank // ranks, nodes * (rank + 1) // ranks, device=device) % CLASSES
    x = (3 * torch.eye(CLASSES, FEATURES, device=device))[y]
    x += torch.randn_like(x)

    model = nn.parallel.DistributedDataParallel(Classifier().to(device))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.05)
    for _ in range(steps):
        optimizer.zero_grad()
        logits = model(x)
        # DDP averages over the ranks, so this gives the gradient of the mean over all nodes.
        (nn.functional.cross_entropy(logits, y, reduction="sum") * ranks / nodes).backward()
        optimizer.step()

    correct = (logits.argmax(1) == y).sum()
    dist.all_reduce(correct)
    if rank == 0:
        print(f"{ranks} ranks, {nodes} nodes: training accuracy {100 * int(correct) / nodes:.1f}%")
    return int(correct) / nodes


def main(nodes: int = 2000, steps: int = 30) -> float:
    cuda = torch.cuda.is_available()
    if cuda:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if cuda else "gloo")
    accuracy = train(nodes, steps, "cuda" if cuda else "cpu")
    dist.destroy_process_group()  # after DDP is gone, or gloo's shutdown can deadlock
    return accuracy


if __name__ == "__main__":
    main()
