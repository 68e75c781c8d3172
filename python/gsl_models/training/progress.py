"""A progress bar on standard error."""

from tqdm import tqdm

from .loop import Callback, Trainer


class ProgressBar(Callback):
    """Shows the epochs, the training loss and the validation score."""

    def __init__(self, label: str = "") -> None:
        self.label = label
        self.bar: tqdm | None = None

    def on_start(self, trainer: Trainer) -> None:
        done, total = len(trainer.history), trainer.settings.epochs
        # disable=None keeps the bar out of a redirected log.
        self.bar = tqdm(None, self.label, total, False, initial=done, unit="epoch", disable=None)

    def on_epoch(self, trainer: Trainer) -> None:
        if self.bar is not None:
            record = trainer.history[-1]
            part = "val" if len(trainer.task.split.val) else "train"
            figures = f"loss {record['train_loss']:.3f}, {part} {100 * record['val_score']:.1f}"
            self.bar.set_postfix_str(figures, refresh=False)
            self.bar.update()

    def on_end(self, trainer: Trainer) -> None:
        if self.bar is not None:
            self.bar.close()
