"""Ranks from sorted rows of scores, at a cost that does not depend on the size of the classes."""

import math
from collections.abc import Callable

import numpy as np

from bier_jax.metrics import threads
from bier_jax.metrics.task import Task

_MAX_STRIP_ROWS = 256
_MIN_STRIP_ROWS = 32
_SCORES_IN_MEMORY = 1 << 26
_SCORES_IN_CACHE = 1 << 17
_LAST_EVEN_KEY = 2**31 - 2


def ranks_by_sorting(
    task: Task, queries: np.ndarray, record: Callable[[np.ndarray, np.ndarray], None]
) -> None:
    size = len(task.gallery)
    rows_at_once = min(_SCORES_IN_MEMORY // size, len(queries))
    rows_per_worker = math.ceil(rows_at_once / threads.worker_count())
    strip_rows = min(max(rows_per_worker, _MIN_STRIP_ROWS), _MAX_STRIP_ROWS)
    cached_rows = max(1, _SCORES_IN_CACHE // size)
    copies = np.flatnonzero(task.originals != np.arange(size))
    originals, vectors = task.originals[copies], task.queries

    def rank_strip(start: int) -> None:
        strip = queries[start : start + strip_rows]
        strip_scores = vectors[strip] @ task.gallery.T
        for first in range(0, len(strip), cached_rows):
            rows = slice(first, first + cached_rows)
            scores = strip_scores[rows]
            scores[:, copies] = scores[:, originals]
            record(strip[rows], _ranks(task, strip[rows], scores))

    threads.for_each(rank_strip, range(0, len(queries), strip_rows))


def _ranks(task: Task, queries: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Overwrites `scores`. Sorting keys that carry a flag is far faster than an argsort."""
    keys = _even_keys(scores)
    starts, stops = task.class_spans[:, queries]
    span = slice(starts[0], stops[-1])
    # Matches become odd, and fall behind whatever they tied with.
    keys[:, span] += task.gallery_classes[span] == task.query_classes[queries, None]
    for row, (start, stop) in enumerate(task.kin_spans[:, queries].T.tolist()):
        keys[row, start:stop] = _LAST_EVEN_KEY
    keys.sort(axis=1)
    positions = np.flatnonzero((keys.astype(np.uint8) & 1).view(bool))

    matches = task.matches[queries, None]
    row_starts = np.arange(len(queries))[:, None] * keys.shape[1]
    ranks = np.repeat(row_starts, matches.max(), axis=1)
    ranks[np.arange(matches.max()) < matches] = positions
    ranks -= row_starts - 1
    return ranks


def _even_keys(scores: np.ndarray) -> np.ndarray:
    """Turns float32 scores, in place and without loss, into even integers in the reverse order.

    A float of magnitude below 2 leaves its top exponent bit unused, which frees the lowest bit.
    """
    keys = scores.view(np.int32)
    signs = keys >> 31
    keys <<= 1
    keys ^= signs
    return np.subtract(signs, keys, out=keys)
