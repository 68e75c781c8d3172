"""The models' `recall` setting, with the size limits lowered so that it takes effect."""

import logging

import numpy as np
import pytest
import torch
from torch_geometric.data import Data

import gsl_models as gm
from gsl_models.models import DGSLNSettings
from gsl_models.tables import fitting
from ops.test_recall import rows

MODELS = {
    "topk": {"reselect": 1, "warmup": 0},
    "dgsln": {"score": "cosine", "k": 8},
    "dgsln-fast": {"score": "l2", "k": 8},
    "idgl": {"top_k": 8, "k": 8, "iterations": 1, "warmup": 0},
}


@pytest.mark.parametrize("model", MODELS)
def test_models_search_to_the_recall_and_start_warm(searches, model):
    x = rows(1200)
    gm.fit(model, Data(x, y=(x[:, 0] > 0).long()), epochs=3, recall=0.9, **MODELS[model])
    assert not any(call["exact"] for call in searches)
    assert any(call["start"] is not None for call in searches)


def test_a_run_may_resume_under_another_recall():
    assert DGSLNSettings(recall=0.9).identity() == DGSLNSettings().identity()


def test_a_large_table_says_that_it_uses_recall(searches, monkeypatch, caplog, tmp_path):
    monkeypatch.setattr(fitting, "LARGE", 1000)
    x = rows(1300).numpy()
    table = {"x": x[:1200], "kind": np.where(x[:1200, 0] > 0, "a", "b")}
    with caplog.at_level(logging.INFO, "gsl_models.tables"):
        exact = gm.fit_table(table, "kind", epochs=2, recall=1)
        assert exact.model.settings.recall == 1 and "recall" not in caplog.text
        assert not hasattr(
            gm.fit_table(
                table, "kind", model="gcn", edges={"a": [0], "b": [1]}, epochs=1
            ).model.settings,
            "recall",
        )
        result = gm.fit_table(table, "kind", epochs=2)
    assert result.model.settings.recall == 0.99 and "recall=1" in caplog.text
    result.save(tmp_path / "model.pt")
    loaded = gm.load(tmp_path / "model.pt")
    assert torch.equal(loaded.predict(), result.predict())
    alone, together = (loaded.predictions({"x": x[1200:end]}) for end in (1201, 1300))
    assert alone.labels[0] == together.labels[0]
