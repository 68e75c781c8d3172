"""Files of format version 1, whose features and targets were scaled by other rules."""

import shutil

import pytest
import torch

import gsl_models as gm
from gsl_models.training.checkpoint import OtherRunError

from .version1 import FOLDER, RUNS, train


@pytest.mark.parametrize("run", RUNS)
def test_a_model_predicts_what_it_did_and_still_does_once_saved_again(run, tmp_path):
    old, data = gm.load(FOLDER / f"{run}.pt"), RUNS[run][1]()
    old.save(tmp_path / "model.pt")
    for result in (old, gm.load(tmp_path / "model.pt")):
        for found in (result.predict(), result.predict(data)):
            torch.testing.assert_close(found, old.extras["predicted"], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("run", "options", "finished"),
    [
        ("words", {}, "words"),
        ("graphs", {}, "graphs"),
        ("prices", {"preset": "cora"}, "prices-as-cora"),
    ],
)
def test_a_checkpoint_ends_where_its_run_would_have(run, options, finished, tmp_path):
    checkpoint = gm.Checkpoint(shutil.copy(FOLDER / f"{run}.checkpoint", tmp_path))
    with pytest.raises(OtherRunError):
        train(run, callbacks=[checkpoint], lr=0.5, **options)
    result = train(run, callbacks=[checkpoint], **options)
    assert checkpoint.resumed_at == 3
    wanted = gm.load(FOLDER / f"{finished}.pt").predict()
    torch.testing.assert_close(result.predict().float(), wanted, atol=1e-3, rtol=1e-3)


def test_a_checkpoint_resumes_with_a_setting_that_a_new_run_would_refuse(tmp_path):
    checkpoint = gm.Checkpoint(shutil.copy(FOLDER / "ignored.checkpoint", tmp_path))
    result = train("prices", callbacks=[checkpoint], batch_size=8)
    assert checkpoint.resumed_at == 3
    wanted = gm.load(FOLDER / "prices.pt").predict()
    torch.testing.assert_close(result.predict().float(), wanted, atol=1e-3, rtol=1e-3)
