"""One training loop for every model and task."""

from .checkpoint import Checkpoint
from .fitting import fit
from .loop import Callback, Trainer
from .result import Result
from .tasks import Batch, Task

__all__ = ["Batch", "Callback", "Checkpoint", "Result", "Task", "Trainer", "fit"]
