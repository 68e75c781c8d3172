"""What must not matter to `fit`: units, offsets, widths, codings, names and wrappers."""

import pytest
import torch
from torch.testing import assert_close
from torch_geometric.data import Batch, Data
from torch_geometric.loader import DataLoader

import gsl_models as gm
from gsl_models.data import features
from gsl_models.nn import Scaler

from .samples import bag_of_words, communities, labelled_graphs

pytestmark = pytest.mark.filterwarnings("ignore:Sparse CSR")


def fit(name, data, **options):
    return gm.fit(name, data, device="cpu", **{"epochs": 8, "hidden": 16, "lr": 0.02, **options})


def changed(data, name, change):
    """A copy of one graph or of a list, with `change` applied to the attribute `name`."""
    if isinstance(data, list):
        return [changed(graph, name, change) for graph in data]
    return data.clone().update({name: change(data[name])})


def people(categories, count=600):
    """Income and age decide the class. The one-hot columns beside them say nothing."""
    income, age = 50_000 + 15_000 * torch.randn(count), 40 + 10 * torch.randn(count)
    one_hot = torch.eye(categories)[torch.arange(count) % categories]
    y = ((income - 50_000) / 15_000 + (age - 40) / 10 > 0).long()
    return Data(x=torch.cat((income[:, None], age[:, None], one_hot), 1), y=y)


def node_values():
    data = communities()
    return changed(data, "y", lambda y: y + 0.5)


def graph_values():
    return [graph.update({"y": graph.x.mean().reshape(1)}) for graph in labelled_graphs()]


class Named(list):
    """Like a PyG data set."""

    name = "Cora"


@pytest.mark.parametrize(
    ("name", "make"),
    [
        *((name, communities) for name in ("gcn", "dgsln", "topk", "idgl")),
        *((name, labelled_graphs) for name in ("gcn", "dgsln-g", "knn-gcn")),
        ("gcn", bag_of_words),
    ],
)
def test_units_and_offsets_of_features(name, make):
    data = make()
    width = (data[0] if isinstance(data, list) else data).x.shape[1]
    unit, offset = torch.logspace(-3, 6, width).double(), torch.linspace(-50, 1.7e9, width).double()
    other = changed(data, "x", lambda x: x.double() * unit + offset)
    assert_close(fit(name, other).predict(), fit(name, data).predict(), atol=5e-3, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float64, torch.int64])
@pytest.mark.parametrize("scaling", ["auto", "standard"])
def test_timestamps_are_centred_before_they_are_rounded(dtype, scaling, tmp_path):
    seconds = torch.arange(120) % 60
    data = Data(x=(1_700_000_000 + seconds[:, None]).to(dtype), y=(seconds >= 30).long())
    result = fit("gcn", data, epochs=30, scaling=scaling)
    result.save(tmp_path / "model.pt")
    assert result.test_score > 0.9
    assert torch.equal(gm.load(tmp_path / "model.pt").predict(data), result.predict())


@pytest.mark.parametrize(("unit", "offset"), [(1e5, 3e5), (1e-9, 0), (20, 1.7e9)])
@pytest.mark.parametrize(
    ("name", "make"), [("gcn", node_values), ("idgl", node_values), ("gcn", graph_values)]
)
def test_units_and_offsets_of_targets(name, make, unit, offset, tmp_path):
    data = make()
    plain = fit(name, data)
    other = fit(name, changed(data, "y", lambda y: y.double() * unit + offset), task="regression")
    other.save(tmp_path / "model.pt")
    assert other.test_score == pytest.approx(plain.test_score, abs=1e-3)
    for found in (other.predict(), gm.load(tmp_path / "model.pt").predict(data)):
        assert_close((found - offset) / unit, plain.predict().double(), atol=1e-3, rtol=0)


def test_the_model_itself_and_convergence_use_the_targets_units():
    data = changed(node_values(), "y", lambda y: 1e5 * y + 0.5)
    result = fit("idgl", data, epochs=30)
    assert result.test_score > 0.5
    assert_close(result.model(data).logits, result.predict())
    assert gm.convergence(result)[-1]["test_score"] == pytest.approx(result.test_score, abs=1e-4)


def test_each_of_several_targets_has_its_own_unit():
    data = changed(node_values(), "y", lambda y: torch.stack((y, y.square(), 0 * y + 7), 1))
    unit = torch.tensor([1e6, 1e-3, 1])
    plain, other = fit("gcn", data), fit("gcn", changed(data, "y", lambda y: y * unit))
    assert_close(other.predict() / unit, plain.predict(), atol=1e-3, rtol=0)


@pytest.mark.parametrize("categories", [253, 254, 600])
@pytest.mark.parametrize(("name", "preset"), [("gcn", ""), ("dgsln", "tuned")])
def test_no_cliff_at_a_width(name, preset, categories):
    assert fit(name, people(categories), epochs=30, preset=preset).test_score > 0.85


def test_no_cliff_at_a_density():
    """As the zeros in some columns are filled in, their scaled values move by small steps."""
    values, order, scaled = 1 + torch.rand(400, 300), torch.rand(400, 300).argsort(0), []
    for filled in range(20, 401, 10):
        data = Data(x=values * (order < filled), y=torch.arange(400) % 2)
        x = features.to_dense(fit("gcn", data, epochs=1).model.prepare(data).x)
        scaled.append(x.std(0).mean())
    steps = torch.stack(scaled).log().diff().abs()
    assert steps.max() < 0.4


def test_a_wide_sparse_matrix_is_scaled_like_a_dense_one_and_stays_sparse(monkeypatch):
    x, scalers = people(300).x, (Scaler(), Scaler())
    scalers[0].fit(x.to_sparse(), "auto")
    found = scalers[0](features.to_csr(x))
    monkeypatch.setattr(features, "CSR_MIN_WIDTH", 10**6)
    scalers[1].fit(x, "auto")
    assert len(found.values()) == 3 * len(x)
    assert_close(found.to_dense(), scalers[1](x))
    assert_close(found.to_dense()[:, 2:], x[:, 2:])
    assert_close(found.to_dense()[:, :2], (x - x.mean(0))[:, :2] / x.std(0, correction=0)[:2])


@pytest.mark.parametrize("value", [0, 7])
@pytest.mark.parametrize("count", [1, 400])
@pytest.mark.parametrize("make", [communities, bag_of_words])
def test_constant_columns_change_no_other_and_become_zero(make, count, value):
    data = make()
    padded = changed(data, "x", lambda x: torch.nn.functional.pad(x, (0, count), value=value))
    plain, other = (fit("gcn", d, epochs=30) for d in (data, padded))
    x, wider = (features.to_dense(r.model.prepare(r.data).x) for r in (plain, other))
    assert_close(wider, torch.nn.functional.pad(x, (0, count)))
    assert other.test_score > 0.85


@pytest.mark.parametrize("numbers", [(0, 1, 2), (2, 0, 1), (1, 2, 3), (5, 0, 2)])
def test_a_class_is_predicted_under_its_own_number(numbers):
    data = changed(communities(), "y", lambda y: torch.tensor(numbers)[y])
    assert (fit("gcn", data, epochs=30).predict().argmax(1) == data.y).float().mean() > 0.9


@pytest.mark.parametrize("make", [communities, bag_of_words])
@pytest.mark.parametrize(
    "wrap",
    [
        pytest.param(lambda data: Named([data]), id="named data set"),
        pytest.param(lambda data: data.clone().update({"name": "CiteSeer"}), id="named graph"),
        pytest.param(lambda data: DataLoader([data]), id="loader"),
        pytest.param(lambda data: Batch.from_data_list([data]), id="batch"),
        pytest.param(lambda data: changed(data, "x", torch.Tensor.to_sparse), id="COO"),
        pytest.param(lambda data: changed(data, "x", features.to_csr), id="CSR"),
        pytest.param(lambda data: Data(**{k: v.numpy() for k, v in data}), id="numpy"),
        pytest.param(lambda data: changed(data, "y", lambda y: y[:, None].byte()), id="column"),
    ],
)
def test_the_wrapping_of_one_graph(wrap, make):
    data = make()
    plain, other = fit("dgsln", data, epochs=3), fit("dgsln", wrap(data), epochs=3)
    assert other.settings == plain.settings
    assert_close(other.predict(), plain.predict())


@pytest.mark.parametrize(
    "wrap",
    [
        pytest.param(lambda graphs: type("TU", (list,), {"name": "NCI1"})(graphs), id="named"),
        pytest.param(lambda graphs: DataLoader(graphs, 8, shuffle=True), id="loader"),
        pytest.param(lambda graphs: list(DataLoader(graphs, 8)), id="batches"),
        pytest.param(Batch.from_data_list, id="batch"),
        pytest.param(iter, id="iterator"),
    ],
)
def test_the_wrapping_of_many_graphs(wrap):
    graphs = graph_values()
    plain, other = fit("gcn", graphs, epochs=2), fit("gcn", wrap(graphs), epochs=2)
    assert other.settings == plain.settings
    assert torch.equal(other.predict(wrap(graphs)), plain.predict())


def test_a_split_may_be_masks_of_any_type():
    data, masks = communities(), [torch.arange(90) // 30 == part for part in range(3)]
    for dtype in (torch.bool, torch.uint8, torch.int64):
        split = fit("gcn", data, epochs=1, split=[mask.to(dtype) for mask in masks]).split
        assert torch.equal(torch.cat(split), torch.arange(90))
