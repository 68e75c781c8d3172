"""DGCNN on point clouds of four generated shapes: `python examples/dgcnn.py`.

Each layer finds its own neighbours, in the features of the layer before. All is PyG but the import
of `DynamicEdgeConv`.
"""

import torch
from torch import Tensor, nn
from torch_geometric.data import Data
from torch_geometric.loader import DataLoader
from torch_geometric.nn import MLP, global_max_pool

from gsl_kernels.integrations.pyg import DynamicEdgeConv

SHAPES = ("sphere", "cube", "cylinder", "torus")


def cloud(label: int, points: int) -> Data:
    """Noisy points on the surface of one of `SHAPES`, at a random size."""
    x, (a, b) = torch.randn(points, 3), torch.rand(2, points) * 2 * torch.pi
    radius = 0.7 + 0.3 * b.cos()
    pos = (
        x / x.norm(dim=1, keepdim=True),
        0.7 * x / x.abs().amax(1, keepdim=True),
        torch.stack((0.7 * a.cos(), 0.7 * a.sin(), b / torch.pi - 1), 1),
        torch.stack((radius * a.cos(), radius * a.sin(), 0.3 * b.sin()), 1),
    )[label]
    pos = pos * (0.9 + 0.2 * torch.rand(())) + 0.02 * torch.randn(points, 3)
    return Data(pos=pos, y=torch.tensor([label]))


class DGCNN(nn.Module):
    def __init__(self, classes: int, k: int = 10) -> None:
        super().__init__()
        self.first = DynamicEdgeConv(MLP([2 * 3, 32, 32]), k)
        self.second = DynamicEdgeConv(MLP([2 * 32, 64]), k)
        self.classify = MLP([32 + 64, 64, classes], norm=None)

    def forward(self, pos: Tensor, batch: Tensor) -> Tensor:
        low = self.first(pos, batch)
        high = self.second(low, batch)
        return self.classify(global_max_pool(torch.cat((low, high), 1), batch))


def main(epochs: int = 5, points: int = 256) -> float:
    """Returns the accuracy on clouds that were not trained on."""
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    clouds = [cloud(i % len(SHAPES), points) for i in range(320)]
    train, test = DataLoader(clouds[:256], 16, shuffle=True), DataLoader(clouds[256:], 64)
    model = DGCNN(len(SHAPES)).to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.005)
    for epoch in range(epochs):
        model.train()
        for data in (batch.to(device) for batch in train):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(data.pos, data.batch), data.y).backward()
            optimizer.step()
        model.eval()
        with torch.no_grad():
            (data,) = (batch.to(device) for batch in test)
            accuracy = float((model(data.pos, data.batch).argmax(1) == data.y).float().mean())
        print(f"epoch {epoch + 1}: test accuracy {100 * accuracy:.1f}%")
    return accuracy


if __name__ == "__main__":
    main()
