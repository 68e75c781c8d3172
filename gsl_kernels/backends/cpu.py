from .chunked import describe, edge_pairs, edge_sum, select  # noqa: F401
