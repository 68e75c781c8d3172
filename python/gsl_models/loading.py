"""`load`: a saved model as a `Result`, or as a `TableResult` if it was trained on a table."""

import os
from pathlib import Path

import torch

from .tables import TableResult
from .training.result import MODEL_FILE, Result, read_result


def load(path: str | os.PathLike[str], device: str | torch.device | None = "cpu") -> Result:
    """Opens a saved model. No code in the file can run.

    Args:
        path: A file that `Result.save` wrote, or the folder of `gslk fit`.
        device: Where to put the model; None for a CUDA device if there is one.

    Returns:
        The result that was saved: a `TableResult` if it came from `fit_table`.

    Examples:
        >>> import tempfile
        >>> import torch, gsl_models as gm
        >>> from torch_geometric.data import Data
        >>> y = torch.arange(40) % 2
        >>> data = Data(x=torch.randn(40, 4) + 6 * y[:, None], y=y)
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     gm.fit("gcn", data, epochs=2).save(f"{folder}/model.pt")
        ...     result = gm.load(f"{folder}/model.pt")
        >>> result.predict().shape
        torch.Size([40, 2])
    """
    result = read_result(Path(path, MODEL_FILE) if os.path.isdir(path) else path, device)
    return TableResult(**vars(result)) if "table" in result.extras else result
