"""A module in its eager, compiled or exported form."""

import torch


def in_form(form, module, args, kwargs):
    if form == "exported":
        return torch.export.export(module, args, kwargs).module()
    if form == "compiled":
        torch.compiler.reset()
        return torch.compile(module, fullgraph=True, backend="aot_eager")
    return module


def counting_compiler(module):
    """The module compiled for dynamic sizes, and a list that gains each graph it makes."""
    torch.compiler.reset()
    graphs = []

    def backend(graph, _inputs):
        graphs.append(graph)
        return graph

    return torch.compile(module, fullgraph=True, dynamic=True, backend=backend), graphs
