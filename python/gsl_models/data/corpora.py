"""20 Newsgroups and the movie reviews of Pang and Lee (MRD), from their archives or unpacked.

Each has one split for all seeds, since the vocabulary comes from its training part.
"""

import os
import tarfile
from pathlib import Path, PurePosixPath

import torch
from torch import Tensor

from .registry import Benchmark, register_dataset
from .splits import Split, random_split
from .text import documents, vocabulary
from .vectors import DEFAULT_VECTORS

_Corpus = tuple[list[str], Tensor, Split]


def _read(folder: Path, pattern: str, archive: str) -> dict[PurePosixPath, str]:
    """The texts of the files that match `pattern`, by sorted path."""
    files = {
        PurePosixPath(path.relative_to(folder).as_posix()): path.read_bytes()
        for path in folder.glob(pattern)
        if path.is_file()
    }
    packed = min(folder.glob(f"{archive}.tar*"), default=None)
    if not files and packed:
        try:
            with tarfile.open(packed) as tar:
                for member in tar:
                    path = PurePosixPath(member.name)
                    if path.match(pattern) and (file := tar.extractfile(member)):
                        files[path] = file.read()
        except (tarfile.TarError, EOFError) as error:
            raise ValueError(f"{packed} is not a tar archive, or is damaged") from error
    if not files:
        raise FileNotFoundError(f"{folder} must hold {archive}.tar.gz or .xz, or {pattern} from it")
    return {path: files[path].decode(errors="replace") for path in sorted(files)}


def _newsgroups(root: Path) -> _Corpus:
    posts = _read(root / "20news", "20news-bydate-t*/*/[0-9]*", "20news-bydate")
    groups = sorted({path.parent.name for path in posts})
    y = torch.tensor([groups.index(path.parent.name) for path in posts])
    tested = torch.tensor([path.parts[-3].endswith("test") for path in posts])
    split = random_split(y, 0.3, 0, 0, (~tested).nonzero().squeeze(1))
    return list(posts.values()), y, split._replace(test=tested.nonzero().squeeze(1))


def _reviews(root: Path) -> _Corpus:
    files = _read(root / "MRD", "scaledata/*/[rs]*.*", "scale_data")
    texts, ratings = list[str](), list[float]()
    for path in (path for path in files if path.name.startswith("subj.")):
        reviews = files[path].rstrip().split("\n")
        values = files.get(path.with_name(path.name.replace("subj", "rating", 1)), "").split()
        if len(reviews) != len(values):
            raise ValueError(f"{path} has {len(reviews)} reviews, but {len(values)} ratings")
        texts += reviews
        ratings += map(float, values)
    y = torch.tensor(ratings)
    return texts, y, random_split(y, 0.2, 0.2, 0)


_CORPORA = {"20News": _newsgroups, "MRD": _reviews}


def _corpus(name: str, root: Path, vectors: str | os.PathLike[str] = DEFAULT_VECTORS) -> Benchmark:
    texts, y, split = _CORPORA[name](root)
    words = vocabulary((texts[i] for i in split.train.tolist()), vectors)
    return Benchmark(name, documents(texts, words, y), lambda seed: split)


register_dataset(_corpus, *_CORPORA)
