"""Small data for the tests."""

import torch
from torch_geometric.data import Batch, Data

from gsl_models.data import DATASETS, Benchmark, GraphSet
from gsl_models.data.splits import stratified_folds


def random_graph(n, d=5, density=0.3, dtype=torch.float64):
    """Directed and weighted, with the odd self-loop."""
    edges = (torch.rand(n, n) < density).nonzero().T
    weights = torch.rand(edges.shape[1], dtype=dtype) + 0.5
    return Data(x=torch.randn(n, d, dtype=dtype), edge_index=edges, edge_weight=weights)


def random_batch(sizes=(7, 1, 23, 3), **options):
    return Batch.from_data_list([random_graph(n, **options) for n in sizes])


def communities(n=90, classes=3, d=8):
    """A node task in which both the features and the edges tell the class."""
    y = torch.arange(n) % classes
    x = torch.randn(n, d) + 4 * torch.eye(classes, d)[y]
    linked = (torch.rand(n, n) < torch.where(y[:, None] == y, 0.15, 0.005)).triu(1)
    return Data(x=x, y=y, edge_index=(linked | linked.T).nonzero().T)


def bag_of_words():
    data = communities()
    topic = torch.arange(300) % 3 == data.y[:, None]
    data.x = (torch.rand(90, 300) < torch.where(topic, 0.1, 0.01)).float()
    return data


def labelled_graphs(count=40, d=4):
    """A graph task in which the mean of the features tells the class."""
    graphs = [random_graph(4 + i % 7, d, dtype=torch.float32) for i in range(count)]
    for i, graph in enumerate(graphs):
        graph.y, graph.x, graph.edge_weight = torch.tensor([i % 2]), graph.x + 3 * (i % 2), None
    return graphs


def stand_ins(monkeypatch):
    """Small made-up data under the names of Cora and PROTEINS."""
    nodes, graphs = communities(), GraphSet.of(labelled_graphs())
    folds = stratified_folds(graphs.y.flatten())
    monkeypatch.setitem(DATASETS, "Cora", lambda name, root: Benchmark(name, nodes))
    monkeypatch.setitem(DATASETS, "PROTEINS", lambda name, _: Benchmark(name, graphs, None, folds))


def write_tu(root, name, count=30):
    """Stars and paths with no node features, in the TU collection's files."""
    raw, lines, first = root / "TUDataset" / name / "raw", {"A": [], "graph_indicator": []}, 1
    for graph in range(count):
        size = 4 + graph % 5
        for node in range(first + 1, first + size):
            other = node - 1 if graph % 2 else first
            lines["A"] += [f"{node}, {other}", f"{other}, {node}"]
        lines["graph_indicator"] += [graph + 1] * size
        first += size
    lines["graph_labels"] = [graph % 2 for graph in range(count)]
    raw.mkdir(parents=True)
    for part, rows in lines.items():
        (raw / f"{name}_{part}.txt").write_text("".join(f"{row}\n" for row in rows))
