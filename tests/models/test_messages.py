"""A learned graph in front of PyG's layers and models."""

import pytest
import torch
import torch_geometric.nn as pyg
from torch.nn import functional as F

from gsl_models import GraphLearner, GSLConv, WithLearnedGraph
from gsl_models.nn import weighted_messages

from . import dense
from .samples import random_graph


def sage(layer, x, a):
    return layer.lin_l(a @ x / a.sum(1, keepdim=True)) + layer.lin_r(x)


def gin(layer, x, a):
    return layer.nn(x + a @ x)


def gat(layer, x, a):
    h, a = layer.lin(x), a + torch.eye(len(a))
    z = (h @ layer.att_dst.flatten())[:, None] + h @ layer.att_src.flatten()
    return (F.leaky_relu(z, 0.2).masked_fill(a == 0, -torch.inf).softmax(1) * a) @ h + layer.bias


def pyg_gcn(layer, x, a):
    layer.weight = layer.lin.weight.T
    return dense.gcn(layer, x, a)


@pytest.mark.parametrize("formula", [sage, gin, gat, pyg_gcn])
def test_conv_around_pyg_layers(formula):
    conv = pyg.GCNConv(5, 3) if formula is pyg_gcn else formula.__name__
    module, graph = dense.shaken(GSLConv(5, 3, conv, score="gatv2")), random_graph(11)
    x, a = graph.x.requires_grad_(), dense.adjacency_of(graph)
    ours = module(x, graph.edge_index, graph.edge_weight)
    theirs = formula(module.conv, x, dense.learner(module.learner, x, a, a)[0])
    dense.assert_same([ours], [theirs], [x, *module.parameters()])


@pytest.mark.parametrize("kind", [pyg.GCN, pyg.GAT, pyg.GraphSAGE, pyg.GIN])
def test_the_task_loss_alone_trains_a_learner_before_a_pyg_model(kind):
    graph = random_graph(15, dtype=torch.float32)
    inner = kind(5, 8, 2, 3, **({"heads": 2} if kind is pyg.GAT else {}))
    before = inner(graph.x, graph.edge_index)
    model = WithLearnedGraph(GraphLearner(5, score="cosine", projection=4), inner)
    out, penalty = model(graph.x, graph.edge_index)
    out.square().sum().backward()
    assert penalty.requires_grad
    assert all(parameter.grad.abs().max() > 1e-6 for parameter in model.learner.parameters())
    assert torch.equal(inner(graph.x, graph.edge_index), before)  # no hook is left behind


def test_weights_follow_edges_that_the_model_reorders():
    graph, layer = random_graph(9), pyg.SimpleConv("sum")
    with weighted_messages(layer, graph.edge_index, graph.edge_weight, 9):
        out = layer(graph.x, graph.edge_index.flip(1))
    torch.testing.assert_close(out, dense.adjacency_of(graph) @ graph.x)


@pytest.mark.parametrize(
    ("inner", "message"),
    [
        (pyg.GCNConv(5, 2, cached=True), "cached"),
        (pyg.Sequential("x, edge_index", [(torch.nn.Linear(5, 2), "x -> x")]), "no gradient"),
    ],
)
def test_a_model_that_would_ignore_the_graph_is_refused(inner, message):
    with pytest.raises(ValueError, match=message):
        WithLearnedGraph(GraphLearner(5), inner)(torch.randn(6, 5))
