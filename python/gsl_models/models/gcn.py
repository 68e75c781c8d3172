"""The plain GCN baseline, with DGSLN_n's widths, dropout and activation."""

from torch import nn

from ..nn import GCNLayer
from .registry import ModelSpec, register
from .settings import Shape
from .stack import Stack, StackSettings, head, layer_widths


class GCN(Stack):
    """Kipf and Welling's GCN on the given graph, for node and graph tasks.

    Args:
        shape: The sizes of the data.
        settings: Its width, depth and so on.

    Examples:
        >>> import torch, gsl_models as gm
        >>> from torch_geometric.data import Data
        >>> from gsl_models.models import Shape, StackSettings
        >>> model = gm.GCN(Shape(features=8, outputs=3), StackSettings(hidden=16))
        >>> model(Data(torch.randn(10, 8), torch.randint(10, (2, 30)))).logits.shape
        torch.Size([10, 3])
    """

    def __init__(self, shape: Shape, settings: StackSettings) -> None:
        super().__init__(shape, settings)
        self.convs = nn.ModuleList(GCNLayer(*widths) for widths in layer_widths(shape, settings))
        self.head = head(2 * settings.hidden, shape, settings) if shape.level == "graph" else None


register(ModelSpec("gcn", StackSettings, GCN))
