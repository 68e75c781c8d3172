"""scikit-learn's `KNeighborsTransformer` on our search."""

from numbers import Integral
from typing import Any

import numpy as np
import torch
from scipy import sparse
from sklearn import neighbors
from sklearn.utils.validation import check_is_fitted, validate_data
from torch import Tensor

from ..ops.topk import TopK, topk
from ..primitives.checks import check_recall
from ..scores import Lowered, Score

_METRICS = {
    **dict.fromkeys(("euclidean", "l2"), "euclidean"),
    **dict.fromkeys(("manhattan", "cityblock", "l1"), "manhattan"),
    "sqeuclidean": "sqeuclidean",
    "cosine": "cosine",
}


class _Manhattan(Score):
    def lower(self, query: Tensor, key: Tensor) -> Lowered:
        return Lowered("l1", query, key, weight=query.new_full((self.dim,), -1))


class KNeighborsTransformer(neighbors.KNeighborsTransformer):
    """Turns rows into the sparse graph of their nearest fitted rows.

    It is scikit-learn's class, with the same arguments and `recall`. Euclidean, Manhattan and
    cosine distances use our kernels, on `torch.get_num_threads()` threads. Other metrics, and
    Manhattan on sparse rows, use scikit-learn's own search, which is exact.

    Args:
        recall: The share of the true neighbours that will do, as in `topk`. All by default.

    Examples:
        >>> import numpy as np
        >>> from gsl_kernels.integrations.sklearn import KNeighborsTransformer
        >>> x = np.array([[0.0], [1.0], [3.0]])
        >>> KNeighborsTransformer(n_neighbors=1, recall=0.99).fit_transform(x).toarray()
        array([[0., 1., 0.],
               [1., 0., 0.],
               [0., 2., 0.]])
    """

    def __init__(
        self,
        *,
        mode: str = "distance",
        n_neighbors: int = 5,
        algorithm: str = "auto",
        leaf_size: int = 30,
        metric: Any = "minkowski",
        p: float = 2,
        metric_params: dict[str, Any] | None = None,
        n_jobs: int | None = None,
        recall: float | None = None,
    ) -> None:
        super().__init__(
            mode=mode,
            n_neighbors=n_neighbors,
            algorithm=algorithm,
            leaf_size=leaf_size,
            metric=metric,
            p=p,
            metric_params=metric_params,
            n_jobs=n_jobs,
        )
        self.recall = recall

    def fit(self, X: Any, y: Any = None) -> "KNeighborsTransformer":
        """Keeps the rows of `X`, `[m, d]`: an array, a DataFrame or a SciPy sparse matrix."""
        check_recall(self.recall)
        algorithm: str = self.algorithm
        ours = self.metric in _METRICS or (self.metric == "minkowski" and self.p in (1, 2))
        try:  # scikit-learn would build a tree that is never used
            self.algorithm: str = "brute" if ours and algorithm == "auto" else algorithm
            return super().fit(X, y)
        finally:
            self.algorithm = algorithm

    def kneighbors(
        self, X: Any = None, n_neighbors: int | None = None, return_distance: bool = True
    ) -> Any:
        """The distances and indices of each row's neighbours, `[n, n_neighbors]`, nearest first.

        Without `X`, the fitted rows are searched for, and none is its own neighbour. If `X` is the
        fitted rows, each is its own first neighbour.
        """
        check_is_fitted(self)
        k = self.n_neighbors if n_neighbors is None else n_neighbors
        metric = None if self.effective_metric_params_ else _METRICS.get(self.effective_metric_)
        key = query = self._fit_X
        valid = isinstance(k, Integral) and 0 < int(k) <= self.n_samples_fit_ - (X is None)
        any_sparse = sparse.issparse(key) or sparse.issparse(X)
        if metric is None or not valid or (metric == "manhattan" and any_sparse):
            return super().kneighbors(X, n_neighbors, return_distance)  # or its error for a bad k
        if X is not None:
            query = validate_data(self, X, accept_sparse="csr", reset=False, order="C")
        own = X is None or _equal(query, key)
        with_self = own and X is not None
        search = _search_sparse if any_sparse else _search_dense
        distances, indices = np.empty((query.shape[0], 0)), np.empty((query.shape[0], 0), np.intp)
        if k > with_self:
            options = {"k": k - with_self, "exclude_self": own, "recall": self.recall}
            distances, indices = search(key if own else query, key, metric, options)
        if with_self:
            distances = np.pad(distances, ((0, 0), (1, 0)))
            indices = np.hstack([np.arange(len(indices))[:, None], indices])
        return (distances, indices) if return_distance else indices


def _equal(a: Any, b: Any) -> bool:
    if a is b or a.shape != b.shape or sparse.issparse(a) != sparse.issparse(b):
        return a is b
    return (a != b).nnz == 0 if sparse.issparse(a) else np.array_equal(a, b)


def _distances(top: TopK, metric: str) -> np.ndarray:
    """In the dtypes that scikit-learn gives."""
    if metric == "cosine":
        return (1 - top.values.numpy()).clip(0, 2)
    values = top.values.numpy().astype(np.float64)
    return np.sqrt(0 - values) if metric == "euclidean" else 0 - values


def _search_dense(
    query: Any, key: Any, metric: str, options: dict[str, Any]
) -> tuple[np.ndarray, np.ndarray]:
    dtype = np.float32 if query.dtype == key.dtype == np.float32 else np.float64
    keys = torch.from_numpy(np.require(key, dtype, ["C", "W"]))
    queries = keys if query is key else torch.from_numpy(np.require(query, dtype, ["C", "W"]))
    scores: dict[str, Any] = {"cosine": "cosine", "manhattan": _Manhattan(key.shape[1])}
    top = topk(queries, keys, score=scores.get(metric, "l2"), **options)
    return _distances(top, metric), top.indices.numpy()


def _search_sparse(
    query: Any, key: Any, metric: str, options: dict[str, Any]
) -> tuple[np.ndarray, np.ndarray]:
    query, key = (sparse.csr_array(x, dtype=np.float64) for x in (query, key))
    if metric == "cosine":
        top = topk(_as_tensor(query), _as_tensor(key), score="cosine", **options)
        return _distances(top, metric), top.indices.numpy()
    # Keys rank by q·k - ‖k‖²/2. That cancels for near rows, so distances come from differences.
    bias = torch.from_numpy(key.multiply(key).sum(1) / -2)
    indices = topk(_as_tensor(query), _as_tensor(key), attn_mask=bias, **options).indices.numpy()
    gaps = (query - key[column] for column in indices.T)
    squares = np.stack([gap.multiply(gap).sum(1) for gap in gaps], 1)
    order = squares.argsort(1, kind="stable")
    squares, indices = (np.take_along_axis(x, order, 1) for x in (squares, indices))
    return np.sqrt(squares) if metric == "euclidean" else squares, indices


def _as_tensor(x: sparse.csr_array) -> Tensor:
    entries = x.tocoo()
    places = torch.from_numpy(np.stack([entries.row, entries.col]))
    values = torch.tensor(entries.data)
    return torch.sparse_coo_tensor(places, values, x.shape, check_invariants=False).coalesce()
