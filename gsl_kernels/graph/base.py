"""The `Graph` interface: its checks, and whatever follows from a few primitives."""

from __future__ import annotations

from abc import ABC, abstractmethod
from math import prod
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .. import backends
from ..backends.contracts import heads
from ..backends.csr import CSR
from ..backends.dtypes import accumulator, cast
from ..primitives import checks
from ..primitives.checks import FLOATS, INTEGERS
from ..primitives.indices import checked_index
from ..primitives.sparse import as_sparse, check_sparse, is_sparse

if TYPE_CHECKING:
    from .requests import Lazy
    from .stored import StoredGraph

Factor = Tensor | float | None


def check_edges(count: int, max_edges: int | None) -> None:
    if max_edges is not None and count > max_edges:
        raise ValueError(
            f"the graph has {count} edges, more than max_edges={max_edges}: raise the limit, "
            "or keep fewer with topk(k) or a higher threshold"
        )


class Graph(ABC):
    """A weighted n×m matrix A whose row i lists the neighbours that node i aggregates.

    It holds no padding, duplicate edges add up, and every method is differentiable in the
    weights. A graph never changes: it shares no memory with the tensors that it takes or gives.
    """

    shape: tuple[int, int]

    @staticmethod
    def from_edge_index(
        edge_index: Tensor,
        edge_weight: Tensor | None = None,
        num_nodes: int | tuple[int, int] | None = None,
        *,
        backend: str = "auto",
    ) -> Graph:
        """The graph of a PyG edge list: row 0 holds the neighbours, row 1 the nodes they reach.

        `edge_weight` defaults to ones. `num_nodes` is n, or `(n, m)` for n rows and m columns;
        by default it is one more than the largest index.
        """
        from .stored import StoredGraph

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
        row = checked_index(edge_index[1], "edge_index", 0, n, False)
        col = checked_index(edge_index[0], "edge_index", 0, m, False)
        weight = edge_weight.to(accumulator(edge_weight.dtype), copy=True)
        return StoredGraph(row, col, weight, (n, m), 2, backend)

    @property
    @abstractmethod
    def device(self) -> torch.device: ...

    @property
    @abstractmethod
    def dtype(self) -> torch.dtype:
        """float32 or float64."""

    @property
    @abstractmethod
    def T(self) -> Graph:
        """The transpose."""

    def __matmul__(self, x: Tensor) -> Tensor:
        """`A @ x` in the dtype of `x`, which is `[m]`, `[m, d]`, or `[..., m / blocks, d]`."""
        matrix, shape = self._factor_of_product(x)
        out = cast(self._multiply(matrix), x.dtype)
        return out if x.dim() == 2 else out.view(shape)  # a view makes in-place ops copy gradients

    def __add__(self, other: Graph) -> Graph:
        self._check_other(other)
        return self._add(other)

    def scale(
        self, rows: Tensor | float | None = None, cols: Tensor | float | None = None
    ) -> Graph:
        """`diag(rows) · A · diag(cols)`. Each factor is a vector, a single number, or None."""
        return self._scale(self._factor("rows", rows, 0), self._factor("cols", cols, 1))

    def dropout(self, p: float, seed: int | None = None) -> Graph:
        """Drops each entry with chance `p` and divides the others by `1 - p`.

        Equal seeds drop equal entries. Without one, torch's generator supplies it.
        """
        checks.check_fraction("p", p)
        if seed is not None:
            seed = checks.check_count("seed", seed, -(2**63))
        if p == 0:
            return self
        return self._dropout(p, int(torch.randint(2**62, ())) if seed is None else seed)

    def subgraph(self, nodes: Tensor) -> Graph:
        """`A[nodes][:, nodes]`, for distinct indices in any order or a boolean mask."""
        self._check_square("subgraph")
        checks.check_vector("nodes", nodes, (*INTEGERS, torch.bool), self.device)
        if nodes.dtype == torch.bool:
            checks.check_vector("nodes", nodes, (torch.bool,), self.device, self.shape[0])
            return self._subgraph(nodes.nonzero().squeeze(1))
        return self._subgraph(checked_index(nodes, "nodes", 0, self.shape[0], True))

    @abstractmethod
    def degree(self) -> Tensor:
        """`Σ_j A_ij` for each row."""

    @abstractmethod
    def squared_norm(self) -> Tensor:
        """`Σ_j A_ij²` for each row."""

    def smoothness(self, x: Tensor) -> Tensor:
        """`½ Σ_j A_ij ‖x_i - x_j‖²` for each row; `x` is `[n, d]`, dense or sparse."""
        return self._smoothness(self._signal(x))

    def squared_distance(self, other: Graph) -> Tensor:
        """`Σ_j (A_ij - B_ij)²` for each row."""
        return self._minus(other).squared_norm()

    @property
    def lazy(self) -> Lazy:
        """The product and the four sums above as requests, which `evaluate` answers together."""
        from .requests import Lazy

        return Lazy(self)

    def topk(self, k: int) -> Graph:
        """The graph of each row's `k` largest entries; ties go to the lower column."""
        return self._topk(checks.check_count("k", k, 1))

    def to_edge_index(self, max_edges: int | None = None) -> tuple[Tensor, Tensor]:
        """PyG's `edge_index` and `edge_weight`, each entry once: row 0 neighbour, row 1 query.

        Past `max_edges` entries it raises `ValueError`; an implicit graph does so before it
        allocates them. The default is 2²⁵ for an implicit graph, and no limit for a stored one.
        """
        if max_edges is not None:
            max_edges = checks.check_count("max_edges", max_edges, 0)
        graph = self._listed(max_edges)
        return torch.stack((graph.col, graph.row)), graph.weight.clone()

    def to_dense(self) -> Tensor:
        """The n×m matrix, for small graphs."""
        graph = self._listed(self.shape[0] * self.shape[1])
        return graph.weight.new_zeros(self.shape).index_put((graph.row, graph.col), graph.weight)

    def to_scipy(self, max_edges: int | None = None) -> Any:
        """A `scipy.sparse.csr_matrix` on the CPU, without gradients. See `to_edge_index`."""
        from scipy.sparse import csr_matrix

        index, weight = (x.detach().cpu().numpy() for x in self.to_edge_index(max_edges))
        return csr_matrix((weight, (index[1], index[0])), shape=self.shape)

    def _form(self) -> tuple[Any, ...]:
        """Equal for graphs that can share a pass. A traced size has no hash, but it has a name."""
        return *map(str, self.shape), self.dtype, self.device

    def _widen(self, x: Tensor) -> Tensor:
        return cast(x, torch.float64) if self.dtype == torch.float64 else x

    def _factor_of_product(self, x: Tensor) -> tuple[Tensor, tuple[int, ...]]:
        """`x` as a matrix, and the shape of `A @ x`."""
        checks.check_tensor("x", x, FLOATS, self.device)
        (n, m), blocks = self.shape, torch.sym_max(heads(x), 1)
        matrix = x[:, None] if x.dim() == 1 else x
        if x.dim() == 0 or prod(matrix.shape[:-1]) != m or n % blocks:
            raise ValueError(f"x must have the graph's {m} columns as rows, got {list(x.shape)}")
        shape = (n,) if x.dim() == 1 else (*x.shape[:-2], n // blocks, x.shape[-1])
        return self._widen(matrix.flatten(0, -2)), shape

    def _signal(self, x: Tensor) -> Tensor | CSR:
        """The argument of `smoothness` as a matrix."""
        self._check_square("smoothness")
        if is_sparse(x):
            check_sparse("x", x, self.device)
        else:
            checks.check_features("x", x)
            checks.check_tensor("x", x, FLOATS, self.device)
        if prod(x.shape[:-1]) != self.shape[0]:
            raise ValueError(f"x must have the graph's {self.shape[0]} rows, got {list(x.shape)}")
        return as_sparse("x", x) if is_sparse(x) else self._widen(x.flatten(0, -2))

    def _minus(self, other: Graph) -> Graph:
        self._check_other(other)
        return self + other.scale(-1.0)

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

    @abstractmethod
    def _multiply(self, x: Tensor) -> Tensor: ...

    @abstractmethod
    def _add(self, other: Graph) -> Graph: ...

    @abstractmethod
    def _scale(self, rows: Factor, cols: Factor) -> Graph: ...

    @abstractmethod
    def _dropout(self, p: float, seed: int) -> Graph: ...

    @abstractmethod
    def _subgraph(self, nodes: Tensor) -> Graph: ...

    @abstractmethod
    def _smoothness(self, x: Tensor | CSR) -> Tensor: ...

    @abstractmethod
    def _topk(self, k: int) -> Graph: ...

    @abstractmethod
    def _listed(self, max_edges: int | None) -> StoredGraph:
        """The same graph, stored with each entry once."""
