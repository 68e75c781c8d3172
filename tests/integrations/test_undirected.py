"""`KNNGraph(force_undirected=True)` gives the edges of PyG's `to_undirected`, in its order."""

import pytest
import torch
from torch_geometric.data import Data
from torch_geometric.utils import to_undirected

from gsl_kernels.integrations.pyg import KNNGraph


@pytest.mark.parametrize("loop", [False, True])
@pytest.mark.parametrize("points", [0, 1, 2, 64, 65, 1000])
def test_same_as_to_undirected(points, loop):
    torch.manual_seed(0)
    cloud = Data(pos=torch.rand(points, 3))
    want = to_undirected(KNNGraph(5, loop)(cloud).edge_index, num_nodes=points)
    assert torch.equal(KNNGraph(5, loop, force_undirected=True)(cloud).edge_index, want)
