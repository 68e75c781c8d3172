"""Word vectors, from a GloVe-format file or from a Hugging Face model's embedding table."""

import os
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

DEFAULT_VECTORS = "sentence-transformers/all-MiniLM-L6-v2"
TABLE_RMS = 0.4
"""A model's table is scaled to this root mean square. Its own scale is arbitrary, as a layer norm
follows it, and too small to drive an LSTM; IDGL's smoothness weights assume GloVe's."""


def word_vectors(words: Sequence[str], source: str | os.PathLike[str]) -> Tensor:
    """`[len(words), d]`. `source` is a file, or the name or folder of a Hugging Face model."""
    path = Path(source).expanduser()
    if path.is_file():
        return _from_file(words, path)
    if path.is_dir():
        return _from_model(words, str(path))
    if isinstance(source, os.PathLike) or path.suffix.lower() in (".txt", ".vec"):
        raise FileNotFoundError(f"there is no file of word vectors at {path}")
    return _from_model(words, source)


def _from_file(words: Sequence[str], path: Path) -> Tensor:
    """A line holds a word and its numbers. Words that the file lacks get small random vectors."""
    wanted, found, width = set(words), {}, 0
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        for number, line in enumerate(file, 1):
            first = line.split(None, 1)
            if not first or (width and first[0].lower() not in wanted):
                continue
            word, *rest = line.split()
            if not width and len(rest) == 1 and word.isdecimal() and rest[0].isdecimal():
                continue  # word2vec's and fastText's header: the counts of words and columns
            width = width or len(rest)
            if len(rest) > width:
                continue  # a phrase that starts with the word
            try:
                vector = torch.tensor([float(value) for value in rest])
            except ValueError:
                vector = torch.empty(0)
            if len(vector) != width or not width or not vector.isfinite().all():
                raise ValueError(
                    f"{path}, line {number}: expected a word and then its vector, as finite "
                    "numbers separated by spaces, as many on each line"
                )
            if word.lower() in wanted and (word in wanted or word.lower() not in found):
                found[word.lower()] = vector  # in a cased file, the lower-case entry wins
    if not found:
        raise ValueError(f"{path} has a vector for none of the {len(words)} words")
    noise = torch.rand(len(words), width, generator=torch.Generator().manual_seed(0))
    return torch.stack([found.get(w, 0.16 * u - 0.08) for w, u in zip(words, noise, strict=True)])


def _from_model(words: Sequence[str], name: str) -> Tensor:
    """A word's vector is the mean of the rows of its pieces."""
    try:
        from transformers import AutoModel, AutoTokenizer
    except ImportError as error:
        raise OSError(
            f"word vectors from {name} need `pip install transformers`; "
            "a GloVe-format file does not"
        ) from error
    with torch.random.fork_rng([]):
        table = AutoModel.from_pretrained(name).get_input_embeddings().weight.detach().float()
    pieces = AutoTokenizer.from_pretrained(name)(list(words), add_special_tokens=False).input_ids
    ids = torch.tensor([piece for word in pieces for piece in word], dtype=torch.int64)
    sizes = torch.tensor([len(word) for word in pieces])
    vectors = torch.nn.functional.embedding_bag(ids, table, sizes.cumsum(0) - sizes)
    return vectors * (TABLE_RMS / table.square().mean().sqrt())
