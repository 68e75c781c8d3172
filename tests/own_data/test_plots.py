"""The figures hold what they claim to show."""

import numpy as np
import pytest
import torch
from torch_geometric.data import Data

import gsl_models as gm
from gsl_models import plots
from gsl_models.plots import networks

from . import samples


def test_both_graphs_share_positions_and_are_coloured_by_class(fitted):
    figure = plots.graphs(fitted)
    before, after = (axes.collections[1] for axes in figure.axes)
    assert np.array_equal(before.get_offsets(), after.get_offsets())
    colours = after.get_edgecolors()
    assert np.array_equal(colours, np.tile(colours[:3], (samples.SIZE // 3, 1)))
    assert len(np.unique(colours, axis=0)) == 3
    assert [text.get_text().strip() for text in figure.legends[0].get_texts()] == fitted.classes


def test_labelled_nodes_are_filled_and_predicted_ones_are_rings(fitted):
    for dots in (
        plots.graphs(fitted).axes[1].collections[1],
        *plots.embedding(fitted).axes[0].collections,
    ):
        white = (dots.get_facecolors() == 1).all(1)
        assert white.tolist() == [not row[-1] for row in samples.rows()]


def test_the_graph_is_scored_on_given_labels_only():
    """The labels are noise, which the predictions, being smooth over the graph, would hide."""
    random = np.random.default_rng(0)
    y = np.where(np.arange(120) < 40, random.choice(["p", "q"], 120), "")
    result = gm.fit_table({"x": random.normal(size=(120, 2)), "y": y}, "y", epochs=5)
    weights = plots.learned_matrix(result).toarray()[:40, :40]
    share = weights[y[:40, None] == y[:40]].sum() / weights.sum()
    assert (
        f"\n{share:.0%} of the weight between labelled" in plots.graphs(result).axes[1].get_title()
    )


def test_neighbours_are_those_of_the_learned_graph(fitted):
    after = plots.neighbours(fitted, samples.ODD_IDS[1]).axes[1]
    shown = {text.get_text() for text in after.texts if text.get_alpha() == 1}
    assert shown == {fitted.ids[j] for j in plots.learned_matrix(fitted)[1].indices}


def test_training_curves(fitted):
    losses, scores = plots.training(fitted).axes
    assert list(losses.lines[1].get_ydata()) == [epoch["val_loss"] for epoch in fitted.history]
    assert scores.lines[1].get_ydata()[0] == fitted.baseline_score


def test_a_large_result_is_sampled_and_says_so(monkeypatch):
    monkeypatch.setattr(networks, "MOST_NODES", 10)
    x = torch.randn(30, 3)
    figure = plots.embedding(gm.fit("topk", Data(x=x, y=x[:, 0]), epochs=1))
    assert len(figure.axes[0].collections[0].get_offsets()) == 10
    assert "10 of 30 nodes" in figure.get_supxlabel()


def test_a_graph_task_has_curves_but_no_picture_of_nodes():
    graphs = [Data(x=torch.randn(3, 2), y=torch.tensor([i % 2])) for i in range(10)]
    result = gm.fit("gcn", graphs, epochs=2)
    assert len(plots.training(result).axes[0].lines[0].get_ydata()) == 2
    with pytest.raises(ValueError, match="for node tasks"):
        plots.graphs(result)


def test_convergence(fitted, table):
    result = gm.fit_table(table, "kind", model="idgl", epochs=2, refit=False)
    change, score = plots.convergence(result, 3).axes
    records = gm.convergence(result, 3)
    assert list(change.lines[0].get_ydata()[1:]) == [record["change"] for record in records[1:]]
    assert list(score.lines[0].get_ydata()) == [record["val_score"] for record in records]
    with pytest.raises(ValueError, match="only idgl"):
        plots.convergence(fitted)
