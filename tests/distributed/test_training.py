"""Graph classification under DDP."""

import json
import os
import subprocess
import sys
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

from gsl_models import fit
from gsl_models.cli import main
from gsl_models.training import Callback, Checkpoint, Trainer
from gsl_models.training.distributed import DistributedTrainer
from gsl_models.training.fitting import make_trainer
from models.samples import communities, labelled_graphs, write_tu

from .launch import DEADLINE, LOOPBACK, free_port, launch


def normalized_training(graphs, settings):
    """By plain gradient descent: Adam would magnify the rounding in the gradient of a bias that
    normalisation cancels."""
    runs = []
    for trainer in (Trainer, DistributedTrainer):
        torch.manual_seed(0)
        run = make_trainer(
            "dgsln-h", graphs, trainer=trainer, preset="tuned", **settings, dropout=0
        )
        run.optimizer = torch.optim.SGD(run.model.parameters(), 0.1)
        run.run()
        runs.append({k: v for k, v in run.model.state_dict().items() if "tracked" not in k})
    assert_close(*runs, rtol=1e-4, atol=1e-4)


def same_training():
    graphs = labelled_graphs(21)  # with 3 ranks, some get no graph of a batch or of validation
    settings = {"epochs": 3, "hidden": 8, "layers": 2, "batch_size": 8, "device": "cpu"}
    for name in ("gcn", "dgsln-h"):
        one = fit(name, graphs, dropout=0.0, **settings)
        ours = fit(name, graphs, dropout=0.0, trainer=DistributedTrainer, **settings)
        for figure in ("train_loss", "val_loss"):
            losses = ([epoch[figure] for epoch in run.history] for run in (ours, one))
            assert_close(*losses, rtol=1e-4, atol=1e-4)
        assert_close(ours.predict(), one.predict(), rtol=1e-4, atol=1e-4)
        assert (ours.val_score, ours.test_score) == (one.val_score, one.test_score)

    normalized_training(graphs, settings)
    model = fit("dgsln-h", graphs, dropout=0.5, trainer=DistributedTrainer, **settings).model
    own = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
    first = own.clone()
    dist.broadcast(first, 0)
    assert torch.equal(own, first)
    with pytest.raises(ValueError, match="data set of graphs"):
        fit("gcn", communities(), trainer=DistributedTrainer)


@pytest.mark.parametrize("ranks", [2, 3])
def test_the_same_as_one_process(ranks):
    assert launch(same_training, ranks) == [0] * ranks


class Stops(Callback):
    def on_epoch(self, trainer):
        dist.barrier()  # every rank has written
        if len(trainer.history) == 2:
            raise KeyboardInterrupt


def resumed_training(path):
    settings = {"epochs": 4, "hidden": 8, "batch_size": 8, "dropout": 0.5, "device": "cpu"}
    train = partial(fit, "dgsln", labelled_graphs(21), trainer=DistributedTrainer, **settings)
    with pytest.raises(KeyboardInterrupt):
        train(callbacks=[Checkpoint(path, 0), Stops()])
    checkpoint = Checkpoint(path)
    runs = train(callbacks=[checkpoint]), train()
    assert checkpoint.resumed_at == 2
    assert_close(*([epoch["train_loss"] for epoch in run.history] for run in runs))


def test_a_checkpoint_resumes_on_every_rank(tmp_path):
    assert launch(partial(resumed_training, tmp_path / "run.pt"), 2) == [0, 0]


class Dies(Callback):
    def on_epoch(self, trainer):
        if trainer.rank == 1:
            os._exit(9)


def one_rank_dies():
    with pytest.raises(RuntimeError):
        fit("gcn", labelled_graphs(21), trainer=DistributedTrainer, callbacks=[Dies()], hidden=4)
    os._exit(7)


def test_a_rank_that_dies_ends_the_others():
    assert launch(one_rank_dies, 3) == [7, 9, 7]


def test_gslk_train_under_torchrun(tmp_path, capsys):
    write_tu(tmp_path, "Shapes")
    words = "train dgsln-h --dataset Shapes --epochs 2 --folds 2 --set hidden=4 --set dropout=0"
    words += " --preset tuned"
    arguments = [*words.split(), "--device", "cpu", "--json", "--root", str(tmp_path)]
    torchrun = f"--nproc-per-node 2 --master-addr 127.0.0.1 --master-port {free_port()}".split()
    command = [sys.executable, "-m", "torch.distributed.run", *torchrun, "-m", "gsl_models"]
    with subprocess.Popen(
        [*command, *arguments], stdout=subprocess.PIPE, env=os.environ | LOOPBACK
    ) as process:
        try:
            printed = process.communicate(timeout=DEADLINE)[0]
        finally:
            process.terminate()  # torchrun then ends its workers
    assert process.returncode == 0 and main(arguments) == 0
    ours, one = json.loads(printed), json.loads(capsys.readouterr().out)
    assert ours["processes"] == 2 and ours["runs"] == one["runs"]
