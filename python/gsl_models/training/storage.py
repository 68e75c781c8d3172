"""Versioned files of tensors and plain values, from which no code can run."""

import os
import pickle
import zipfile
from collections import OrderedDict
from io import BytesIO
from typing import Any

import torch
from torch import Tensor

from ..data.files import atomic_write
from ..nn import Scaler

_UNREADABLE = (
    *(pickle.UnpicklingError, zipfile.BadZipFile),
    *(RuntimeError, EOFError, OSError, LookupError, ValueError),
)


def _check_plain(value: Any) -> None:
    """Refuses what `read_file` could not open."""
    if type(value) in (dict, OrderedDict, list, tuple):
        for item in value.items() if isinstance(value, dict) else value:
            _check_plain(item)
    elif type(value) not in (type(None), bool, int, float, str, Tensor, torch.nn.Parameter):
        raise TypeError(f"only tensors and plain values can be saved, got {type(value).__name__}")


def write_file(
    path: str | os.PathLike[str], kind: str, version: int, content: dict[str, Any]
) -> None:
    """Saves `content` with its `kind` and `version`. A failure leaves any earlier file whole."""
    _check_plain(content)
    buffer = BytesIO()  # torch's own writer reports a full disk as an obscure RuntimeError
    torch.save({"format": kind, "version": version, **content}, buffer)
    with atomic_write(path) as file:
        file.write(buffer.getbuffer())


def read_file(path: str | os.PathLike[str], kind: str, version: int, noun: str) -> dict[str, Any]:
    """The content of a file of this `kind` and at most this `version`. Errors call it `noun`."""
    with open(path, "rb") as file:
        try:
            # torch.load skips the checksums, and would return damaged weights as they are.
            if damaged := zipfile.ZipFile(file).testzip():
                raise zipfile.BadZipFile(f"bad checksum in {damaged}")
            file.seek(0)
            content = torch.load(file, map_location="cpu", weights_only=True)
        except _UNREADABLE as error:
            raise ValueError(f"{path} is not a {noun}, or is damaged") from error
    if not isinstance(content, dict) or content.get("format") != kind:
        raise ValueError(f"{path} is not a {noun}")
    if content["version"] > version:
        raise ValueError(
            f"{path} has format version {content['version']}, and this release reads up to "
            f"{version}: upgrade gsl-kernels"
        )
    return content


def upgrade_weights(weights: dict[str, Tensor]) -> None:
    """Brings a model's `state_dict` from format version 1 to 2, in place.

    Version 1 kept the features' statistics as float32 buffers, and did not scale targets.
    """
    parts = [weights.pop(f"scaler.{name}") for name in ("_extra_state", "shift", "factor")]
    weights["scaler._extra_state"] = torch.cat([part.double().flatten() for part in parts])
    weights["target_scaler._extra_state"] = Scaler().get_extra_state()
