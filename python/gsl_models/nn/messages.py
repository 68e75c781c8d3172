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


class _Weigher:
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
        self.used = False

    def before_forward(self, _: nn.Module, args: Any, kwargs: Any) -> Any:
        call = self.signature.bind(*args, **kwargs)
        self.passed = False
        if call.arguments.get("edge_index") is not self.given:
            self.passed = call.arguments.get("edge_weight") is not None
            return None
        if call.arguments.get("edge_attr") is not None:
            raise ValueError("edge_attr cannot be used with a learned graph, whose edges change")
        call.arguments["edge_index"] = self.edges
        if self.takes_weights:
            call.arguments["edge_weight"], self.passed = self.weights, True
        return call.args, call.kwargs

    def before_propagate(self, _: nn.Module, inputs: Any) -> None:
        edges, self.used = inputs[0], True
        if self.passed:
            self.factor = None
        elif edges is self.edges:
            self.factor = self.weights
        else:
            self.factor = self._look_up(edges)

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
    """
    weighers = []
    with ExitStack() as hooks:
        for layer in model.modules():
            if isinstance(layer, MessagePassing):
                weigher = _Weigher(layer, edge_index, edge_weight, num_nodes)
                weighers.append(weigher)
                for handle in (
                    layer.register_forward_pre_hook(weigher.before_forward, with_kwargs=True),
                    layer.register_propagate_forward_pre_hook(weigher.before_propagate),
                    layer.register_message_forward_hook(weigher.after_message),
                ):
                    hooks.enter_context(handle)
        yield
    if not any(weigher.used for weigher in weighers):
        raise ValueError(
            f"{type(model).__name__} ran no PyG MessagePassing layer, so the learned graph would "
            "get no gradient"
        )


class WithLearnedGraph(nn.Module):
    """A PyG model, called as `model(x, edge_index, ...)`, on the graph that `learner` gives it."""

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
        """The model's output, and the term to add to the loss."""
        edges, weights, regularizer = self.learner(x, edge_index, edge_weight, batch)
        if self.takes_batch:
            kwargs["batch"] = batch
        with weighted_messages(self.model, edges, weights, x.shape[0]):
            return self.model(to_dense(x), edges, **kwargs), regularizer
