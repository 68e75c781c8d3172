"""The runs behind the files in `fixtures/`, which release 0.1.0 wrote by running this module.

Users have files like them, so they are never written again.
"""

from pathlib import Path

import torch
from torch_geometric.data import Data

import gsl_models as gm
from gsl_models.training import Callback

FOLDER = Path(__file__).with_name("fixtures")
NODES = torch.arange(24)
RING = torch.stack((NODES, NODES.roll(1)))


def words():
    """Wide and mostly zero: 0.1.0 scaled its rows, and weighted its context by TF-IDF."""
    x = (NODES[:, None] * 7 + torch.arange(256) * (1 + NODES[:, None] % 3)) % 23 == 0
    return Data(x.float(), RING, y=NODES % 2)


def prices():
    """Float64, with targets that 0.1.0 left unscaled."""
    x = torch.stack((NODES.double().sin(), 100 + NODES.double() / 7), 1)
    return Data(x, RING, y=3.5 + 2 * x[:, 0])


def graphs():
    """Attributes that 0.1.0 left unscaled."""
    return [Data(5 + i * NODES[:, None] / 50, RING, y=torch.tensor([i + 0.5])) for i in range(12)]


RUNS = {
    "words": ("dgsln", words, {"preset": "tuned", "context": 2, "k": 2}),
    "prices": ("gcn", prices, {}),
    "graphs": ("gcn", graphs, {"norm": "batch"}),
}


def train(run, data=None, **options):
    name, make, settings = RUNS[run]
    data, settings = make() if data is None else data, settings | options
    return gm.fit(name, data, 0, "cpu", epochs=5, hidden=2, **settings)


class Interrupt(Callback):
    def on_epoch(self, trainer):
        if len(trainer.history) == 3:
            raise KeyboardInterrupt


if __name__ == "__main__":
    from contextlib import suppress

    assert gm.training.result.VERSION == 1
    for run in RUNS:
        result = train(run)
        result.extras = {"predicted": result.predict()}
        result.save(FOLDER / f"{run}.pt")
        data = RUNS[run][1]()
        if run == "prices":
            data.name = "Cora"  # which picked a preset
        with suppress(KeyboardInterrupt):
            train(
                run, data, callbacks=[gm.Checkpoint(FOLDER / f"{run}.checkpoint", 0), Interrupt()]
            )
    train("prices", Data(**prices().to_dict(), name="Cora")).save(FOLDER / "prices-as-cora.pt")
    with suppress(KeyboardInterrupt):  # a node task has no use for `batch_size`
        checkpoint = gm.Checkpoint(FOLDER / "ignored.checkpoint", 0)
        train("prices", callbacks=[checkpoint, Interrupt()], batch_size=8)
