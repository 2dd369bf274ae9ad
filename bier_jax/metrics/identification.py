"""How many queries get their own label, at a threshold that few unknown ones would pass."""

import math
from collections.abc import Iterator

import numpy as np

from bier_jax.metrics.task import Task

RATES = {"identified@1%": 0.01, "identified@5%": 0.05}
MOST_QUERIES = 10_000
_SCORES_AT_ONCE = 1 << 24


def blocks_of_scores(
    queries: np.ndarray, gallery: np.ndarray
) -> Iterator[tuple[slice, np.ndarray]]:
    """Runs of queries, each with its products with the whole gallery."""
    step = max(64, _SCORES_AT_ONCE // len(gallery))
    for start in range(0, len(queries), step):
        block = slice(start, start + step)
        yield block, queries[block] @ gallery.T


def identified(task: Task) -> dict[str, float | None]:
    """The share for each of `RATES`, or None if there are too few queries to measure that rate.

    Each query also plays an unknown one, with its own class left out of the gallery.
    """
    # Queries lie in order of class, so even steps reach all kinds of class.
    count = min(len(task.queries), MOST_QUERIES)
    chosen = np.arange(count) * len(task.queries) // count
    own, other = np.empty((2, len(chosen)), np.float32)
    copies = np.flatnonzero(task.originals != np.arange(len(task.gallery)))
    for block, scores in blocks_of_scores(task.queries[chosen], task.gallery):
        scores[:, copies] = scores[:, task.originals[copies]]
        for at, (row, query) in enumerate(zip(scores, chosen[block], strict=True), block.start):
            row[slice(*task.kin_spans[:, query])] = -np.inf
            its_class = row[slice(*task.class_spans[:, query])]
            own[at] = its_class.max(initial=-np.inf)
            its_class[:] = -np.inf
            other[at] = row.max()
    known, descending = task.matches[chosen] > 0, np.sort(other)[::-1]

    def share(rate: float) -> float | None:
        if not (accepted := math.floor(rate * len(chosen))) or not known.any():
            return None
        return float(np.mean(own[known] > np.maximum(other[known], descending[accepted])))

    return {key: share(rate) for key, rate in RATES.items()}
