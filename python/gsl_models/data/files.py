"""Writing files so that no failure, and no slip in a path, loses an earlier one."""

import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, BinaryIO

from filelock import FileLock

_DRAFT, _LOCK = ".gslk-draft-", ".lock"


def check_outputs(paths: Iterable[Path], overwrite: bool, inputs: Iterable[Any] = ()) -> None:
    """Refuses to write where that cannot work, or would destroy something.

    Args:
        paths: The files to be written.
        overwrite: Whether a file that exists may be replaced.
        inputs: Files that may never be replaced, by any name. What is no path is passed over.
    """
    kept = [given for given in inputs if isinstance(given, (str, os.PathLike))]
    paths = [path.resolve() for path in paths]  # absent/../table.csv is table.csv
    for path in paths:
        folder = next(parent for parent in path.parents if parent.exists())
        if path.exists() and not path.is_file():
            raise IsADirectoryError(f"{path} is a folder or a device, where a file is to go")
        if not folder.is_dir() or not os.access(folder, os.W_OK):
            raise NotADirectoryError(f"{folder} is not a folder that can be written to")
        if path.exists() and any(os.path.exists(given) and path.samefile(given) for given in kept):
            raise FileExistsError(
                f"{path} is an input, and would be replaced: choose another --out"
            )
    for path in paths:
        if path.exists() and not overwrite:
            raise FileExistsError(f"{path} exists: choose another --out, or pass --overwrite")


@contextmanager
def draft_folder(folder: Path) -> Iterator[Path]:
    """A temporary folder inside `folder`, from which finished files can be moved into place.

    A draft is locked while its process lives, so those of killed runs can be told and cleared.
    """
    folder.mkdir(parents=True, exist_ok=True)
    for lock in folder.glob(f"{_DRAFT}*/{_LOCK}"):
        with suppress(OSError), FileLock(lock, timeout=0):  # a Timeout is an OSError
            shutil.rmtree(lock.parent, ignore_errors=True)
    try:
        with TemporaryDirectory(dir=folder, prefix=_DRAFT) as draft, FileLock(Path(draft, _LOCK)):
            yield Path(draft)
    except OSError as error:
        if error.errno is None:
            raise
        raise OSError(error.errno, error.strerror, str(folder)) from error  # the draft is gone


@contextmanager
def atomic_write(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """A binary file that replaces `path` only once the block has ended without an error."""
    path = Path(path).resolve()
    with draft_folder(path.parent) as draft:
        with open(draft / "file", "wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        (draft / "file").replace(path)
