"""The `Graph` interface and `evaluate`. They check arguments, and each kind does the work."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from math import prod
from typing import Any, ClassVar

import torch
from torch import Tensor

from .. import backends
from ..backends.contracts import heads
from ..backends.dtypes import accumulator, cast
from ..backends.pages import on_huge_pages
from ..primitives import checks
from ..primitives.checks import FLOATS, INTEGERS
from ..primitives.indices import checked_index
from ..primitives.sparse import as_sparse, check_sparse, is_sparse
from .passes import Answer, Signal, complete

Factor = Tensor | float | None


def check_edges(count: int, max_edges: int | None) -> None:
    if max_edges is not None and count > max_edges:
        raise ValueError(
            f"the graph has {count} edges, more than max_edges={max_edges}: raise the limit, "
            "or keep fewer with topk(k) or a higher threshold"
        )


def _limit(max_edges: int | None) -> int | None:
    return None if max_edges is None else checks.check_count("max_edges", max_edges, 0)


def _copy(x: Tensor) -> Tensor:
    return on_huge_pages(x.new_empty(x.shape)).copy_(x)


class Graph(ABC):
    """A weighted n×m matrix A whose row i lists the neighbours that node i aggregates.

    It holds no padding, duplicate edges add up, and every method is differentiable in the
    weights. A graph never changes: it shares no memory with the tensors that it takes or gives.
    `threshold_graph`, `topk_graph`, the methods of `TopK` and `from_edge_index` make one.

    Attributes:
        shape: `(n, m)`.
        backend: The back end of its kernels.

    Examples:
        >>> import torch, gsl_kernels as gk
        >>> z, x = torch.randn(100, 16), torch.randn(100, 8)
        >>> graph = gk.threshold_graph(z, z, 0.2)
        >>> (graph.scale(1 / graph.degree()) @ x).shape  # the weighted mean of the neighbours
        torch.Size([100, 8])
    """

    shape: tuple[int, int]
    backend: str
    _of_edges: ClassVar[Callable[..., Graph]]
    """The kind that holds a list of edges. It registers itself here."""

    @staticmethod
    def from_edge_index(
        edge_index: Tensor,
        edge_weight: Tensor | None = None,
        num_nodes: int | tuple[int, int] | None = None,
        *,
        backend: str = "auto",
    ) -> Graph:
        """The graph of a PyG edge list.

        Args:
            edge_index: `[2, edges]`. Row 0 holds the neighbours, row 1 the nodes that they reach.
            edge_weight: `[edges]`; ones by default.
            num_nodes: n, or `(n, m)` for n rows and m columns. By default it is one more than
                the largest index.
            backend: As in `topk`.

        Returns:
            A stored n×m graph.

        Examples:
            >>> import torch, gsl_kernels as gk
            >>> edges = torch.tensor([[0, 1, 0], [0, 0, 1]])
            >>> graph = gk.Graph.from_edge_index(edges, torch.tensor([1.0, 2.0, 3.0]))
            >>> graph.to_dense()
            tensor([[1., 2.],
                    [3., 0.]])
        """
        checks.check_edge_index(edge_index)
        checks.check_choice("backend", backend, backends.NAMES)
        if num_nodes is None:
            num_nodes = max(int(edge_index.max()) + 1, 0) if edge_index.numel() else 0
        sizes = num_nodes if isinstance(num_nodes, (tuple, list)) else (num_nodes, num_nodes)
        if len(sizes) != 2:
            raise ValueError(f"num_nodes must be an integer or a pair, got {num_nodes}")
        n, m = (checks.check_count("num_nodes", size, 0) for size in sizes)
        if edge_weight is None:
            edge_weight = torch.ones(edge_index.shape[1], device=edge_index.device)
        checks.check_vector(
            "edge_weight", edge_weight, FLOATS, edge_index.device, edge_index.shape[1]
        )
        if sizes is not num_nodes:  # square, so one check serves both ends
            col, row = checked_index(edge_index, "edge_index", 0, n, False).unbind()
        else:
            row = checked_index(edge_index[1], "edge_index", 0, n, False)
            col = checked_index(edge_index[0], "edge_index", 0, m, False)
        weight = cast(edge_weight, accumulator(edge_weight.dtype)).clone()
        return Graph._of_edges(row, col, weight, (n, m), 2, backend)

    @property
    def device(self) -> torch.device:
        """Where the weights are."""
        return self._like().device

    @property
    def dtype(self) -> torch.dtype:
        """That of the weights: float32 or float64."""
        return self._like().dtype

    @property
    @abstractmethod
    def T(self) -> Graph:
        """The m×n transpose.

        Examples:
            >>> import torch, gsl_kernels as gk
            >>> edges = torch.tensor([[0, 1, 0], [0, 0, 1]])
            >>> graph = gk.Graph.from_edge_index(edges, torch.tensor([1.0, 2.0, 3.0]))
            >>> graph.T.to_dense()
            tensor([[1., 3.],
                    [2., 0.]])
        """

    def __matmul__(self, x: Tensor) -> Tensor:
        """`A @ x`: the weighted sum of each node's neighbours.

        Args:
            x: `[m]`, `[m, d]`, or `[..., m / blocks, d]` if leading dimensions made the blocks.

        Returns:
            The shape and dtype of `x`, with n in place of m.

        Examples:
            >>> import torch, gsl_kernels as gk
            >>> edges = torch.tensor([[0, 1, 0], [0, 0, 1]])
            >>> graph = gk.Graph.from_edge_index(edges, torch.tensor([1.0, 2.0, 3.0]))
            >>> graph @ torch.tensor([1.0, 10.0])
            tensor([21.,  3.])
        """
        return _like_factor(complete([self._multiply(self._matrix(x))])[0], x)

    def __add__(self, other: Graph) -> Graph:
        """The sum of two n×m graphs of any kinds.

        Examples:
            >>> import torch, gsl_kernels as gk
            >>> edges = torch.tensor([[0, 1, 0], [0, 0, 1]])
            >>> graph = gk.Graph.from_edge_index(edges, torch.tensor([1.0, 2.0, 3.0]))
            >>> (graph + graph.T).to_dense()
            tensor([[2., 5.],
                    [5., 0.]])
        """
        self._check_other(other)
        return self._add(other)

    def __mul__(self, factor: Tensor | float) -> Graph:
        """The graph times a number, from either side. A tensor of one number may be learnable.

        Examples:
            >>> import torch, gsl_kernels as gk
            >>> edges = torch.tensor([[0, 1, 0], [0, 0, 1]])
            >>> graph = gk.Graph.from_edge_index(edges, torch.tensor([1.0, 2.0, 3.0]))
            >>> (2 * graph).to_dense()
            tensor([[2., 4.],
                    [6., 0.]])
        """
        if isinstance(factor, Tensor) and factor.numel() != 1:
            raise ValueError("factor must be one number: use scale(rows, cols) for vectors")
        if not isinstance(factor, Tensor):
            checks.check_number("factor", factor)
        return self._scale(self._factor("factor", factor, 0), None)

    __rmul__ = __mul__

    def softmax(self) -> Graph:
        """The graph whose rows are the softmax of their entries. An empty row stays empty.

        Examples:
            >>> import torch, gsl_kernels as gk
            >>> edges = torch.tensor([[0, 1, 0], [0, 0, 1]])
            >>> graph = gk.Graph.from_edge_index(edges, torch.tensor([1.0, 2.0, 3.0]))
            >>> graph.softmax().to_dense()
            tensor([[0.2689, 0.7311],
                    [1.0000, 0.0000]])
        """
        return self._softmax()

    def to(self, *args: Any, **kwargs: Any) -> Graph:
        """The graph on another device or with another dtype, from the arguments of `Tensor.to`.

        Half precision gives float32, the narrowest that a graph holds. On another kind of device,
        the back end is "auto".

        Examples:
            >>> import torch, gsl_kernels as gk
            >>> edges = torch.tensor([[0, 1, 0], [0, 0, 1]])
            >>> graph = gk.Graph.from_edge_index(edges, torch.tensor([1.0, 2.0, 3.0]))
            >>> graph.to("cpu", torch.float64).dtype
            torch.float64
        """
        like = self._like().new_empty(0).to(*args, **kwargs)
        if like.dtype not in FLOATS:
            raise TypeError(f"dtype must be one of {FLOATS}, got {like.dtype}")
        like = like.to(accumulator(like.dtype))
        if (like.dtype, like.device) == (self.dtype, self.device):
            return self
        return self._to(like, self.backend if like.device.type == self.device.type else "auto")

    def scale(
        self, rows: Tensor | float | None = None, cols: Tensor | float | None = None
    ) -> Graph:
        """The graph `diag(rows) · A · diag(cols)`.

        Args:
            rows: `[n]`, or one number for all rows.
            cols: `[m]`, or one number for all columns.

        Examples:
            >>> import torch, gsl_kernels as gk
            >>> edges = torch.tensor([[0, 1, 0], [0, 0, 1]])
            >>> graph = gk.Graph.from_edge_index(edges, torch.tensor([1.0, 2.0, 3.0]))
            >>> graph.scale(torch.tensor([2.0, 1.0])).to_dense()
            tensor([[2., 4.],
                    [3., 0.]])
        """
        return self._scale(self._factor("rows", rows, 0), self._factor("cols", cols, 1))

    def dropout(self, p: float, seed: int | None = None) -> Graph:
        """The graph with each entry dropped with chance `p`, and the others divided by `1 - p`.

        Args:
            p: From 0 to 1.
            seed: Equal seeds drop equal entries. By default torch's generator supplies it.

        Examples:
            >>> import torch, gsl_kernels as gk
            >>> edges = torch.tensor([[0, 1, 0], [0, 0, 1]])
            >>> graph = gk.Graph.from_edge_index(edges, torch.tensor([1.0, 2.0, 3.0]))
            >>> graph.dropout(0.5, seed=0).to_dense()
            tensor([[0., 4.],
                    [0., 0.]])
        """
        checks.check_fraction("p", p)
        if seed is not None:
            seed = checks.check_count("seed", seed, -(2**63))
        if p == 0:
            return self
        return self._dropout(p, int(torch.randint(2**62, ())) if seed is None else seed)

    def subgraph(self, nodes: Tensor) -> Graph:
        """The s×s graph `A[nodes][:, nodes]`, of a square A.

        Args:
            nodes: s distinct indices in any order, or a boolean mask `[n]`.

        Examples:
            >>> import torch, gsl_kernels as gk
            >>> edges = torch.tensor([[0, 1, 0], [0, 0, 1]])
            >>> graph = gk.Graph.from_edge_index(edges, torch.tensor([1.0, 2.0, 3.0]))
            >>> graph.subgraph(torch.tensor([1, 0])).to_dense()
            tensor([[0., 3.],
                    [2., 1.]])
        """
        self._check_square("subgraph")
        nodes = self._row_indices("nodes", nodes)
        return self._take(nodes, nodes)

    def take_rows(self, rows: Tensor) -> Graph:
        """The s×m graph `A[rows]`. Its products and sums skip the work of the other rows.

        Args:
            rows: s distinct indices in any order, or a boolean mask `[n]`.

        Examples:
            >>> import torch, gsl_kernels as gk
            >>> edges = torch.tensor([[0, 1, 0], [0, 0, 1]])
            >>> graph = gk.Graph.from_edge_index(edges, torch.tensor([1.0, 2.0, 3.0]))
            >>> graph.take_rows(torch.tensor([1])).to_dense()
            tensor([[3., 0.]])
        """
        return self._take(self._row_indices("rows", rows), None)

    def cached(self) -> Graph:
        """The same graph, made quicker for several passes at the cost of at most 2²⁴ numbers.

        An implicit graph computes its scores now, if they fit and have 32 features or more in all
        heads (for sparse features, about 128 entries a key). Later passes read them, with the same
        results to the bit, and the backward pass differentiates them once for all. A stored graph
        of constant weights that fill a third of its blocks also keeps them as a matrix, for its
        products on a CPU. Any other graph stays as it is.

        Examples:
            >>> import torch, gsl_kernels as gk
            >>> z, x = torch.randn(300, 64), torch.randn(300, 8)
            >>> graph = gk.threshold_graph(z, z, 0.0).cached()
            >>> (graph @ (graph @ x).relu()).shape
            torch.Size([300, 8])
        """
        return self._cached()

    def degree(self) -> Tensor:
        """`[n]`: `Σ_j A_ij` for each row.

        Examples:
            >>> import torch, gsl_kernels as gk
            >>> edges = torch.tensor([[0, 1, 0], [0, 0, 1]])
            >>> graph = gk.Graph.from_edge_index(edges, torch.tensor([1.0, 2.0, 3.0]))
            >>> graph.degree()
            tensor([3., 3.])
        """
        return complete([self._degree()])[0]

    def squared_norm(self) -> Tensor:
        """`[n]`: `Σ_j A_ij²` for each row.

        Examples:
            >>> import torch, gsl_kernels as gk
            >>> edges = torch.tensor([[0, 1, 0], [0, 0, 1]])
            >>> graph = gk.Graph.from_edge_index(edges, torch.tensor([1.0, 2.0, 3.0]))
            >>> graph.squared_norm()
            tensor([5., 9.])
        """
        return complete([self._squared_norm()])[0]

    def smoothness(self, x: Tensor) -> Tensor:
        """`[n]`: `½ Σ_j A_ij ‖x_i - x_j‖²` for each row of a square A.

        Args:
            x: `[n, d]`, dense or sparse.

        Examples:
            >>> import torch, gsl_kernels as gk
            >>> edges = torch.tensor([[0, 1, 0], [0, 0, 1]])
            >>> graph = gk.Graph.from_edge_index(edges, torch.tensor([1.0, 2.0, 3.0]))
            >>> graph.smoothness(torch.tensor([[0.0], [2.0]]))
            tensor([4., 6.])
        """
        return complete([self._smoothness(self._signal(x))])[0]

    def squared_distance(self, other: Graph) -> Tensor:
        """`[n]`: `Σ_j (A_ij - B_ij)²` for each row, where B is the n×m graph `other`.

        Examples:
            >>> import torch, gsl_kernels as gk
            >>> edges = torch.tensor([[0, 1, 0], [0, 0, 1]])
            >>> graph = gk.Graph.from_edge_index(edges, torch.tensor([1.0, 2.0, 3.0]))
            >>> graph.squared_distance(graph.scale(0.0))
            tensor([5., 9.])
        """
        self._check_other(other)
        return complete([self._squared_distance(other)])[0]

    @property
    def lazy(self) -> Lazy:
        """The product and the four sums as requests, which `evaluate` answers together.

        Examples:
            >>> import torch, gsl_kernels as gk
            >>> edges = torch.tensor([[0, 1, 0], [0, 0, 1]])
            >>> graph = gk.Graph.from_edge_index(edges, torch.tensor([1.0, 2.0, 3.0]))
            >>> gk.evaluate(graph.lazy.degree(), graph.lazy.squared_norm())
            (tensor([3., 3.]), tensor([5., 9.]))
        """
        return Lazy(self)

    def topk(self, k: int) -> Graph:
        """The stored n×m graph of each row's `k` largest entries. Ties go to the lower column.

        Examples:
            >>> import torch, gsl_kernels as gk
            >>> edges = torch.tensor([[0, 1, 0], [0, 0, 1]])
            >>> graph = gk.Graph.from_edge_index(edges, torch.tensor([1.0, 2.0, 3.0]))
            >>> graph.topk(1).to_dense()
            tensor([[0., 2.],
                    [3., 0.]])
        """
        return self._topk(checks.check_count("k", k, 1))

    def to_edge_index(self, max_edges: int | None = None) -> tuple[Tensor, Tensor]:
        """The graph as PyG's edge list, with each entry once.

        Args:
            max_edges: More entries than this raise `ValueError`, before they are allocated. The
                default is no limit for a stored graph, and 2²⁵ for the other kinds.

        Returns:
            `edge_index`, `[2, edges]`, whose row 0 is the neighbour and row 1 the query; and
            `edge_weight`, `[edges]`.

        Examples:
            >>> import torch, gsl_kernels as gk
            >>> edges = torch.tensor([[0, 1, 0], [0, 0, 1]])
            >>> graph = gk.Graph.from_edge_index(edges, torch.tensor([1.0, 2.0, 3.0]))
            >>> graph.to_edge_index()
            (tensor([[0, 1, 0],
                    [0, 0, 1]]), tensor([1., 2., 3.]))
        """
        row, col, weight = self._entries(_limit(max_edges))
        index = on_huge_pages(row.new_empty(2, row.shape[0]))
        index[0], index[1] = col, row
        return index, _copy(weight)

    def to_dense(self) -> Tensor:
        """The `[n, m]` matrix, for small graphs.

        Examples:
            >>> import torch, gsl_kernels as gk
            >>> edges = torch.tensor([[0, 1, 0], [0, 0, 1]])
            >>> graph = gk.Graph.from_edge_index(edges, torch.tensor([1.0, 2.0, 3.0]))
            >>> graph.to_dense()
            tensor([[1., 2.],
                    [3., 0.]])
        """
        return self._dense()

    def to_scipy(self, max_edges: int | None = None) -> Any:
        """An n×m `scipy.sparse.csr_matrix` on the CPU, without gradients.

        Args:
            max_edges: As in `to_edge_index`.

        Examples:
            >>> import torch, gsl_kernels as gk
            >>> edges = torch.tensor([[0, 1, 0], [0, 0, 1]])
            >>> graph = gk.Graph.from_edge_index(edges, torch.tensor([1.0, 2.0, 3.0]))
            >>> graph.to_scipy().nnz
            3
        """
        from scipy.sparse import csr_matrix

        row, col, weight = (
            x.detach().cpu()
            for x in (self._addends() if max_edges is None else self._entries(_limit(max_edges)))
        )
        if bool((row[1:] < row[:-1]).any()):
            return csr_matrix((weight.numpy(), (row.numpy(), col.numpy())), shape=self.shape)
        ptr = torch.searchsorted(row.contiguous(), torch.arange(self.shape[0] + 1))
        matrix = csr_matrix(tuple(map(Tensor.numpy, (_copy(weight), _copy(col), ptr))), self.shape)
        matrix.sum_duplicates()
        return matrix

    def _widen(self, x: Tensor) -> Tensor:
        return cast(x, torch.float64) if self.dtype == torch.float64 else x

    def _matrix(self, x: Tensor) -> Tensor:
        """The `x` of `A @ x`, as `[m, d]`."""
        checks.check_tensor("x", x, FLOATS, self.device)
        (n, m), blocks = self.shape, max(heads(x), 1)
        matrix = x[:, None] if x.dim() == 1 else x
        if x.dim() == 0 or prod(matrix.shape[:-1]) != m or n % blocks:
            raise ValueError(f"x must have the graph's {m} columns as rows, got {list(x.shape)}")
        return self._widen(matrix.flatten(0, -2))

    def _signal(self, x: Tensor) -> Signal:
        """The `x` of `smoothness`, as `[n, d]`."""
        self._check_square("smoothness")
        checks.check_tensor("x", x, FLOATS, self.device, sparse=True)
        if is_sparse(x):
            check_sparse("x", x)
        else:
            checks.check_features("x", x)
        if prod(x.shape[:-1]) != self.shape[0]:
            raise ValueError(f"x must have the graph's {self.shape[0]} rows, got {list(x.shape)}")
        return Signal(as_sparse("x", x) if is_sparse(x) else self._widen(x.flatten(0, -2)))

    def _row_indices(self, name: str, rows: Tensor) -> Tensor:
        checks.check_vector(name, rows, (*INTEGERS, torch.bool), self.device)
        if rows.dtype != torch.bool:
            return checked_index(rows, name, 0, self.shape[0], True)
        checks.check_vector(name, rows, (torch.bool,), self.device, self.shape[0])
        return rows.nonzero().squeeze(1)

    def _factor(self, name: str, factor: Factor, axis: int) -> Factor:
        """A vector along `axis`, a tensor with no dimensions, or a float."""
        if factor is None:
            return None
        if not isinstance(factor, Tensor):
            checks.check_number(name, factor)
            return float(factor)
        checks.check_tensor(name, factor, FLOATS, self.device if factor.dim() else None)
        if factor.numel() == 1:
            return factor.reshape(())
        checks.check_vector(name, factor, FLOATS, self.device, self.shape[axis])
        return factor

    def _check_other(self, other: Graph) -> None:
        if not isinstance(other, Graph):
            raise TypeError(f"other must be a Graph, got {type(other).__name__}")
        if (other.shape, other.device) != (self.shape, self.device):
            raise ValueError(
                f"other must be a graph of shape {self.shape} on {self.device}, "
                f"got {other.shape} on {other.device}"
            )

    def _check_square(self, method: str) -> None:
        if self.shape[0] != self.shape[1]:
            raise ValueError(f"{method} needs a square graph, got shape {self.shape}")

    # What each kind implements, on checked arguments.

    @abstractmethod
    def _like(self) -> Tensor:
        """Any tensor with the graph's dtype and device."""

    @abstractmethod
    def _multiply(self, x: Tensor) -> Answer: ...

    @abstractmethod
    def _degree(self) -> Answer: ...

    @abstractmethod
    def _squared_norm(self) -> Answer: ...

    @abstractmethod
    def _smoothness(self, signal: Signal) -> Answer: ...

    @abstractmethod
    def _column_ranges(self) -> Tensor:
        """`[2, ranges]`: starts and stops, such that each row has all its entries within one."""

    def _squared_distance(self, other: Graph) -> Answer:
        return self._add(other._scale(-1.0, None))._squared_norm()

    def _cached(self) -> Graph:
        return self

    def _addends(self, max_edges: int | None = None) -> tuple[Tensor, Tensor, Tensor]:
        """`_entries`, except that an entry may come in several parts, and then has no limit."""
        return self._entries(max_edges)

    def _dense(self) -> Tensor:
        n, m = self.shape
        row, col, weight = self._addends(n * m)
        dense = on_huge_pages(weight.new_empty(n * m)).zero_()
        return dense.scatter_add_(0, row * m + col, weight).view(n, m)

    def _general(self) -> Graph:
        """The same graph as a kind that has the methods below, for a kind that lacks them."""
        raise NotImplementedError

    def _add(self, other: Graph) -> Graph:
        return self._general()._add(other)

    def _scale(self, rows: Factor, cols: Factor) -> Graph:
        return self._general()._scale(rows, cols)

    def _softmax(self) -> Graph:
        return self._general()._softmax()

    def _to(self, like: Tensor, backend: str) -> Graph:
        return self._general()._to(like, backend)

    def _dropout(self, p: float, seed: int) -> Graph:
        return self._general()._dropout(p, seed)

    def _take(self, rows: Tensor, cols: Tensor | None) -> Graph:
        """`A[rows][:, cols]`, where `cols` is `rows` itself, or None for all columns."""
        return self._general()._take(rows, cols)

    def _topk(self, k: int) -> Graph:
        return self._general()._topk(k)

    def _entries(self, max_edges: int | None) -> tuple[Tensor, Tensor, Tensor]:
        """The row, column and weight of each entry, once."""
        return self._general()._entries(max_edges)


def _like_factor(product: Tensor, x: Tensor) -> Tensor:
    """The matrix `A @ x` with the dtype and the leading dimensions of `x`."""
    product = cast(product, x.dtype)
    if x.dim() <= 2:  # no needless view, which would make in-place ops copy gradients
        return product if x.dim() == 2 else product.squeeze(1)
    return product.view(*x.shape[:-2], product.shape[0] // max(heads(x), 1), x.shape[-1])


@dataclass(eq=False, frozen=True)
class Request:
    """A result that `evaluate` will compute."""

    graph: Graph
    method: str
    args: tuple[Any, ...] = ()


@dataclass(eq=False, frozen=True)
class Lazy:
    """`graph.lazy`: the graph's methods of the same names, as requests for `evaluate`."""

    graph: Graph

    def __matmul__(self, x: Tensor) -> Request:
        return Request(self.graph, "_multiply", (x,))

    def degree(self) -> Request:
        return Request(self.graph, "_degree")

    def squared_norm(self) -> Request:
        return Request(self.graph, "_squared_norm")

    def smoothness(self, x: Tensor) -> Request:
        return Request(self.graph, "_smoothness", (x,))

    def squared_distance(self, other: Graph) -> Request:
        self.graph._check_other(other)
        return Request(self.graph, "_squared_distance", (other,))


def evaluate(*requests: Request) -> tuple[Tensor, ...]:
    """Several products and sums, on one graph or on many, for about the cost of one.

    Implicit graphs of one shape share a pass, forward and backward, in which each distinct
    matrix of scores or distances is computed once.

    Args:
        requests: Made with `graph.lazy`, on graphs of any kinds.

    Returns:
        For each request, what the graph's method of the same name returns.

    Examples:
        >>> import torch, gsl_kernels as gk
        >>> z, x = torch.randn(100, 16), torch.randn(100, 8)
        >>> graph = gk.threshold_graph(z, z, 0.2)
        >>> product, degree = gk.evaluate(graph.lazy @ x, graph.lazy.degree())
        >>> product.shape, degree.shape
        (torch.Size([100, 8]), torch.Size([100]))
    """
    answers = []
    signals: dict[Any, Signal] = {}
    for request in requests:
        if not isinstance(request, Request):
            found = type(request).__name__
            raise TypeError(f"evaluate takes requests from graph.lazy, got {found}")
        graph, args = request.graph, request.args
        if request.method == "_multiply":
            args = (graph._matrix(*args),)
        elif request.method == "_smoothness":
            same = id(args[0]), str(graph.shape), graph.dtype, graph.device
            if same not in signals:
                signals[same] = graph._signal(*args)
            args = (signals[same],)
        answers.append(getattr(graph, request.method)(*args))
    return tuple(
        _like_factor(result, *request.args) if request.method == "_multiply" else result
        for request, result in zip(requests, complete(answers), strict=True)
    )
