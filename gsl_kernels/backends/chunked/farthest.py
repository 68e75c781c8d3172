"""Farthest point sampling in plain torch. All clouds take each step together."""

from math import inf

import torch

from ..contracts import FarthestJob


def farthest_points(job: FarthestJob) -> None:
    points, ptr, out_ptr, latest, out = job
    n, counts = len(points), out_ptr.diff()
    cloud = torch.repeat_interleave(ptr.diff(), output_size=n)
    rows, distances = torch.arange(n, device=points.device), points.new_full((n,), inf)
    # A cloud that has its samples writes to one place past the end.
    samples = out.new_empty(len(out) + 1)
    for step in range(int(counts.max())):
        samples[torch.where(step < counts, out_ptr[:-1] + step, len(out))] = latest
        gaps = points - points[latest].index_select(0, cloud)
        distances = torch.minimum(distances, gaps.square_().sum(1)).index_fill_(0, latest, -1)
        most = distances.new_full(latest.shape, -1).scatter_reduce_(0, cloud, distances, "amax")
        farthest = torch.where(distances == most.index_select(0, cloud), rows, n)
        latest = torch.full_like(latest, n).scatter_reduce_(0, cloud, farthest, "amin")
    out.copy_(samples[:-1])
