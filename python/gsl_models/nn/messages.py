"""Edge weights for PyG layers that would ignore them, so that a learned graph gets gradients."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from inspect import signature
from typing import Any

import torch
from torch import Tensor, nn
from torch_geometric.nn import MessagePassing

import gsl_kernels as gk

from ..data.features import to_dense
from .learner import GraphLearner
from .state import identity_graph


class _WeightHooks:
    """The hooks that make one layer use the weights."""

    def __init__(self, layer: MessagePassing, edges: Tensor, weights: Tensor, size: int) -> None:
        if getattr(layer, "cached", False):
            raise ValueError(f"{type(layer).__name__}(cached=True) would keep its first graph")
        self.given, self.size = edges, size
        self.signature = signature(layer.forward)
        self.takes_weights = "edge_weight" in self.signature.parameters
        if getattr(layer, "add_self_loops", False):  # PyG would let a learned loop replace the 1
            graph = gk.Graph.from_edge_index(edges, weights, size)
            edges, weights = (graph + identity_graph(size, edges.device)).to_edge_index()
        elif layer.aggr == "mean" and not self.takes_weights:  # the weighted mean
            total = weights.new_zeros(size).index_add(0, edges[1], weights).clamp_min(1e-12)
            weights = weights * (torch.bincount(edges[1], minlength=size) / total)[edges[1]]
        self.edges, self.weights = edges, weights
        self.factor: Tensor | None = None
        self.layer_ran = False

    def before_forward(self, _: nn.Module, args: Any, kwargs: Any) -> Any:
        call = self.signature.bind(*args, **kwargs)
        self.has_weights = False
        if call.arguments.get("edge_index") is not self.given:
            self.has_weights = call.arguments.get("edge_weight") is not None
            return None
        if call.arguments.get("edge_attr") is not None:
            raise ValueError("edge_attr cannot be used with a learned graph, whose edges change")
        call.arguments["edge_index"] = self.edges
        if self.takes_weights:
            call.arguments["edge_weight"], self.has_weights = self.weights, True
        return call.args, call.kwargs

    def before_propagate(self, _: nn.Module, inputs: Any) -> None:
        edges, self.layer_ran = inputs[0], True
        if self.has_weights:  # the layer applies them itself
            self.factor = None
        else:
            self.factor = self.weights if edges is self.edges else self._look_up(edges)

    def after_message(self, layer: MessagePassing, _: Any, message: Tensor) -> Tensor | None:
        if self.factor is None:
            return None
        shape = [1] * message.dim()
        shape[layer.node_dim] = -1
        return message * self.factor.to(message.dtype).view(shape)

    def _look_up(self, edges: Tensor) -> Tensor:
        """The weights of edges that were reordered, dropped or added on the way; 1 if added."""
        if not isinstance(edges, Tensor) or edges.layout != torch.strided:
            raise TypeError("a learned graph must reach each layer as an edge_index tensor")
        keys, order = (self.edges[1] * self.size + self.edges[0]).sort()
        wanted = edges[1] * self.size + edges[0]
        if not len(keys):
            return self.weights.new_ones(len(wanted))
        at = torch.searchsorted(keys, wanted).clamp_max(len(keys) - 1)
        return torch.where(keys[at] == wanted, self.weights[order[at]], 1)


@contextmanager
def weighted_messages(
    model: nn.Module, edge_index: Tensor, edge_weight: Tensor, num_nodes: int
) -> Iterator[None]:
    """Within the block, each PyG layer of `model` that is given `edge_index` uses `edge_weight`.

    A layer with an `edge_weight` argument receives it; any other has its messages scaled, and a
    mean becomes the weighted mean. The layers must keep the numbering of the nodes.

    Args:
        model: A PyG layer, or a module that holds some.
        edge_index: `[2, edges]`.
        edge_weight: `[edges]`.
        num_nodes: The number of nodes.

    Examples:
        >>> import torch
        >>> from torch_geometric.nn import SimpleConv
        >>> from gsl_models.nn import weighted_messages
        >>> conv, edge_index = SimpleConv(), torch.tensor([[0], [1]])
        >>> with weighted_messages(conv, edge_index, torch.tensor([0.5]), 2):
        ...     conv(torch.ones(2, 1), edge_index).tolist()
        [[0.0], [0.5]]
    """
    all_hooks = []
    with ExitStack() as handles:
        for layer in model.modules():
            if isinstance(layer, MessagePassing):
                hooks = _WeightHooks(layer, edge_index, edge_weight, num_nodes)
                all_hooks.append(hooks)
                for handle in (
                    layer.register_forward_pre_hook(hooks.before_forward, with_kwargs=True),
                    layer.register_propagate_forward_pre_hook(hooks.before_propagate),
                    layer.register_message_forward_hook(hooks.after_message),
                ):
                    handles.enter_context(handle)
        yield
    if not any(hooks.layer_ran for hooks in all_hooks):
        raise ValueError(
            f"{type(model).__name__} ran no PyG MessagePassing layer, so the learned graph would "
            "get no gradient"
        )


class WithLearnedGraph(nn.Module):
    """Puts a learned graph in front of a PyG model, with gradients through its edge weights.

    Args:
        learner: Makes the graph.
        model: Called as `model(x, edge_index)`, with `batch` if it takes one. Its layers must keep
            the numbering of the nodes, and use neither `edge_attr` nor `cached=True`.

    Examples:
        >>> import torch, gsl_models as gm
        >>> from torch_geometric.nn import GraphSAGE
        >>> learner = gm.GraphLearner(8, k=3, score="cosine", projection=4)
        >>> model = gm.WithLearnedGraph(learner, GraphSAGE(8, 16, num_layers=2, out_channels=3))
        >>> logits, loss = model(torch.randn(10, 8), torch.randint(10, (2, 30)))
        >>> logits.shape
        torch.Size([10, 3])
    """

    def __init__(self, learner: GraphLearner, model: nn.Module) -> None:
        super().__init__()
        self.learner, self.model = learner, model
        self.takes_batch = "batch" in signature(model.forward).parameters

    def forward(
        self,
        x: Tensor,
        edge_index: Tensor | None = None,
        edge_weight: Tensor | None = None,
        batch: Tensor | None = None,
        **kwargs: Any,
    ) -> tuple[Any, Tensor]:
        """Learns the graph, and runs the model on it.

        Args:
            x: `[nodes, features]`.
            edge_index: `[2, edges]`, the given graph, if there is one.
            edge_weight: `[edges]`; ones by default.
            batch: `[nodes]`, the sorted graph id of each node.
            **kwargs: Passed on to the model.

        Returns:
            The model's output, and the scalar to add to the loss.
        """
        edges, weights, regularizer = self.learner(x, edge_index, edge_weight, batch)
        if self.takes_batch:
            kwargs["batch"] = batch
        with weighted_messages(self.model, edges, weights, x.shape[0]):
            return self.model(to_dense(x), edges, **kwargs), regularizer
