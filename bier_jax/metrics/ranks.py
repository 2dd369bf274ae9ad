"""Where each query's matches come in its ranking of the gallery.

There are three ways to the same ranks: `ranks_by_sorting` serves every case on the CPU,
`ranks_by_counting` is twice as fast for small classes, and `ranks_on_device` uses an accelerator.
Each calls `record(queries, ranks)` for one block of queries at a time, from any thread. Row `i` of
`ranks` starts with the ascending ranks, from 1, of query `i`'s matches; the rest is positive
padding. A match ranks behind every vector of another class that it ties with, so its rank is the
number of those that reach its score plus its place among the matches.
"""

from collections.abc import Callable

import numpy as np

from bier_jax import host
from bier_jax.metrics.ranks_by_counting import countable_queries, ranks_by_counting
from bier_jax.metrics.ranks_by_sorting import ranks_by_sorting
from bier_jax.metrics.task import Task

# Below this, the host has finished before an accelerator's program is compiled.
_MIN_PAIRS_FOR_DEVICE = 200_000_000
_MIN_QUERIES_FOR_COUNTING = 512


def rank_matches(
    task: Task, queries: np.ndarray, record: Callable[[np.ndarray, np.ndarray], None]
) -> None:
    """Records the ranks for `queries`: ascending rows of `task.queries` that have a match."""
    pairs = len(queries) * len(task.gallery)
    if pairs and _use_device(pairs):
        from bier_jax.metrics.ranks_on_device import ranks_on_device

        ranks_on_device(task, queries, record)
        return
    countable = countable_queries(task, queries)
    if len(countable) >= _MIN_QUERIES_FOR_COUNTING:
        ranks_by_counting(task, countable, record)
        queries = np.setdiff1d(queries, countable, assume_unique=True)
    if len(queries):
        ranks_by_sorting(task, queries, record)


def _use_device(pairs: int) -> bool:
    if pairs < _MIN_PAIRS_FOR_DEVICE or not host.has_accelerator_plugin():
        return False
    import jax

    return jax.default_backend() != "cpu"
