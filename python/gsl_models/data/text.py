"""Documents as graphs with a node for each token and no edges."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .graphs import GraphSet
from .vectors import DEFAULT_VECTORS, word_vectors

MAX_TOKENS = 1000
UNKNOWN = "<unk>"
"""Word 0. No token equals it, as a token is all letters and digits or has none."""
_TOKEN = re.compile(r"\w+|[^\w\s]+")


def tokenize(text: str, limit: int = MAX_TOKENS) -> list[str]:
    """The first runs of word characters or of punctuation, in lower case."""
    if not isinstance(text, str):
        raise TypeError(f"texts must hold strings, got {type(text).__name__}")
    return [match[0] for match in islice(_TOKEN.finditer(text.lower()), limit)]


def vocabulary(
    texts: Iterable[str],
    vectors: str | os.PathLike[str] = DEFAULT_VECTORS,
    size: int = 10_000,
    min_count: int = 10,
) -> dict[str, Any]:
    """The commonest words of the training texts, and their vectors.

    Args:
        texts: The training texts only.
        vectors: A GloVe-format file, or the name or folder of a Hugging Face model.
        size: The most words to keep.
        min_count: Rarer words are left out. All those share word 0, whose vector is zero.

    Returns:
        A dict of the list `"words"`, and of `"vectors"`, `[words, width]`.

    Examples:
        >>> import pathlib, tempfile, gsl_models as gm
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     glove = pathlib.Path(folder, "glove.txt")
        ...     _ = glove.write_text("cat 0.5 -1.0")
        ...     gm.vocabulary(["Cat, cat dog"], glove, min_count=2)["words"]
        ['<unk>', 'cat']
    """
    counts = Counter(token for text in _checked(texts) for token in tokenize(text))
    words = [word for word, count in counts.most_common(size) if count >= min_count]
    if not words:
        raise ValueError(f"no word occurs {min_count} times in the texts: lower min_count")
    table = torch.nn.functional.pad(word_vectors(words, vectors), (0, 0, 1, 0))
    return {"words": [UNKNOWN, *words], "vectors": table}


def documents(
    texts: Iterable[str], vocabulary: Mapping[str, Any], y: Tensor | Sequence[float] | None = None
) -> GraphSet:
    """Turns texts into a data set for `fit` or `predict`: a graph for each, a node for each token.

    Args:
        texts: Only the first 1,000 tokens of each are read. An empty one is one unknown word.
        vocabulary: What `vocabulary` returned, which a model keeps as `model.shape.extras`.
        y: A class or a target for each text.

    Returns:
        Graphs with no edges, whose `x` holds token ids.

    Examples:
        >>> import torch, gsl_models as gm
        >>> words = {"words": ["<unk>", "cat", "dog"], "vectors": torch.randn(3, 4)}
        >>> gm.documents(["The cat", "dog"], words, y=[0, 1]).x
        tensor([0, 1, 2])
    """
    index = {word: i for i, word in enumerate(vocabulary["words"])}
    ids = [np.array([index.get(t, 0) for t in tokenize(text)] or [0]) for text in _checked(texts)]
    if not ids:
        raise ValueError("texts is empty")
    ptr = torch.tensor([0, *map(len, ids)]).cumsum(0)
    return GraphSet(
        torch.from_numpy(np.concatenate(ids)).long(),
        ptr,
        torch.empty((2, 0), dtype=torch.int64),
        torch.zeros_like(ptr),
        y=None if y is None else torch.as_tensor(y),
        extras={name: vocabulary[name] for name in ("words", "vectors")},
    )


def _checked(texts: Iterable[str]) -> Iterable[str]:
    if isinstance(texts, str):
        raise TypeError("texts must be a list of strings, got one string")
    return texts
