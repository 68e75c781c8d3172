"""When cells are quicker than a plain search. Costs are cycles for each query, fitted to timings.

None of these numbers affects an exact result.
"""

from ..contracts import Selection

FEWEST_ROWS = {"approximate": (4096, 8192), "exact": (16384, 16384)}
"""The queries and keys below which making cells costs more than they can save."""
MOST_CONTRAST = {"approximate": 0.78, "exact": 0.45}
"""Above this ratio of the k-th neighbour's distance to a typical key's, the data is noise."""


def _kind(job: Selection) -> str:
    return "exact" if job.recall == 1 else "approximate"


def fewest_rows(job: Selection) -> tuple[int, int]:
    queries, keys = FEWEST_ROWS[_kind(job)]
    return queries, max(keys, 64 * job.k)


def most_contrast(job: Selection) -> float:
    return MOST_CONTRAST[_kind(job)]


def cell_size(job: Selection) -> int:
    """The keys in a cell, on average."""
    return max(144, 4 * job.k)


def serves(job: Selection) -> bool:
    """True if the job is of a kind and a size that cells may speed up."""
    if job.key.shape[-2] < FEWEST_ROWS["approximate"][1]:  # small calls must stay quick
        return False
    (n, dim), m, (queries, keys) = job.query.shape[-2:], job.key.shape[-2], fewest_rows(job)
    if n < queries or m < keys or job.mask is not None or job.key_bias is not None:
        return False
    narrowest = 16 if job.recall == 1 else 9  # below that, the k-d tree is quicker
    return job.pair in ("dot", "l2") and narrowest <= dim <= 16384 and job.k <= 512


def budget(job: Selection) -> float:
    """What a plan may cost, beyond filling its lists, and still beat the plain search."""
    plain = len(job.key) * (0.8 + job.key.shape[1] / 50) + 300 * job.k
    return 0.9 * plain - 8 * job.k * scored_pair(job)


def making_cells(job: Selection) -> float:
    """With the fewest visits that any data needs."""
    return 4000 + 40 * job.key.shape[1]


def join(job: Selection, listed: int, depth: int) -> float:
    """Trying the keys of a warm start, and those of `depth` partners."""
    fetching = 110 if job.key.nbytes > 24 << 20 else 10  # from memory, or from cache
    return (depth + 0.3) * listed * (scored_pair(job) + fetching)


def screened_pair(width: int) -> float:
    """Comparing two sketches."""
    return 1.8 + width / 22


def scored_pair(job: Selection) -> float:
    """Scoring a pair in full, and offering it to a list."""
    return 25 + job.key.shape[1] / 5 + job.k / 4
