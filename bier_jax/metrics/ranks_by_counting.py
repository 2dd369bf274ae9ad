"""Ranks for small classes: count the vectors of other classes that beat each match.

Counts add up tile by tile, so one matrix product serves both its rows and its columns as queries.
That halves the products, which are most of the cost.
"""

import threading
from collections.abc import Callable

import numpy as np

from bier_jax.metrics import threads
from bier_jax.metrics.task import Task

# Counts are summed in bytes, eight to a word: a tile is a multiple of 8 and at most 8 * 255 wide.
_TILE = 1024


def countable_queries(task: Task, queries: np.ndarray) -> np.ndarray:
    """Those of `queries`, in whole classes, that counting ranks exactly and faster than sorting."""
    if not task.leave_one_out:
        return queries[:0]
    classes = task.gallery_classes
    # Each match costs one pass over the scores; wider vectors save more by symmetry.
    max_matches = 28 + task.gallery.shape[1] // 20
    queries_in_class = np.bincount(classes[queries], minlength=classes[-1] + 1)[classes]
    sizes = np.bincount(classes)[classes]
    countable = (sizes <= max_matches + 1) & (queries_in_class == sizes)
    # Matches are scored apart from the tiles, so they would not tie with a copy in another class.
    shared_vectors = task.originals[classes[task.originals] != classes]
    countable &= ~np.isin(classes, classes[np.isin(task.originals, shared_vectors)])
    return np.flatnonzero(countable)


def ranks_by_counting(
    task: Task, queries: np.ndarray, record: Callable[[np.ndarray, np.ndarray], None]
) -> None:
    others = np.setdiff1d(np.arange(len(task.gallery)), queries, assume_unique=True)
    query_blocks = _blocks(queries)
    blocks = query_blocks + _blocks(others)
    vectors = [_rows(task.gallery, block) for block in blocks]
    classes = [task.gallery_classes[block] for block in blocks]
    match_scores = _match_scores(task, queries)
    thresholds = [
        np.ascontiguousarray(match_scores[start : start + _TILE, : task.matches[block].max()].T)
        for start, block in zip(range(0, len(queries), _TILE), query_blocks, strict=True)
    ]
    beaten = [np.zeros(block.shape, np.int64) for block in thresholds]
    lock = threading.Lock()

    def add(block: int, counts: np.ndarray) -> None:
        with lock:
            beaten[block] += counts

    @np.errstate()
    def count_row_of_tiles(i: int) -> None:
        # NumPy copies rows shorter than its buffer before comparing. `errstate` restores the size.
        np.setbufsize(512)
        for j in range(i, len(blocks)):
            scores = vectors[i] @ vectors[j].T
            if j < len(query_blocks) and classes[j][0] <= classes[i][-1]:
                scores[classes[i][:, None] == classes[j]] = -np.inf
            add(i, _count_along_rows(scores, thresholds[i]))
            if i < j < len(query_blocks):
                add(j, _count_along_columns(scores, thresholds[j]))

    threads.for_each(count_row_of_tiles, range(len(query_blocks)))
    for block, counts in zip(query_blocks, beaten, strict=True):
        record(block, counts.T + np.arange(1, len(counts) + 1))


def _blocks(rows: np.ndarray) -> list[np.ndarray]:
    return [rows[start : start + _TILE] for start in range(0, len(rows), _TILE)]


def _rows(vectors: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """`vectors[rows]` for ascending rows, as a view where they have no gaps."""
    return vectors[rows[0] : rows[-1] + 1] if rows[-1] - rows[0] < len(rows) else vectors[rows]


def _match_scores(task: Task, queries: np.ndarray) -> np.ndarray:
    """Each query's scores with its matches, descending and padded with minus infinity."""
    starts, stops = task.class_spans[:, queries]
    kin_starts, kin_stops = (task.kin_spans[:, queries] - starts)[..., None]
    sizes = stops - starts
    result = np.full((len(queries), sizes.max()), -np.inf, np.float32)
    for size in np.unique(sizes):
        same_size, places = sizes == size, np.arange(size)
        members = _rows(task.gallery, queries[same_size]).reshape(-1, size, task.gallery.shape[1])
        scores = (members @ members.mT).reshape(-1, size)
        scores[(kin_starts[same_size] <= places) & (places < kin_stops[same_size])] = -np.inf
        result[same_size, :size] = np.sort(scores)[:, ::-1]
    return result


def _count_along_rows(scores: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
    """How many scores in row `i` reach `thresholds[m, i]`, for every `m` and `i`."""
    rows, columns = scores.shape
    reached = np.zeros((rows, columns + -columns % 8), bool)
    sums = np.empty(thresholds.shape, np.uint64)
    for threshold, packed_sums in zip(thresholds, sums, strict=True):
        np.greater_equal(scores, threshold[:, None], out=reached[:, :columns])
        np.einsum("ij->i", reached.view(np.uint64), out=packed_sums)
    return sums.view(np.uint8).reshape(*thresholds.shape, 8).sum(axis=2, dtype=np.int64)


def _count_along_columns(scores: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
    """How many scores in column `j` of a full-height tile reach `thresholds[m, j]`."""
    reached = np.empty(scores.shape, bool)
    eighths = reached.view(np.uint8).reshape(-1, 8 * scores.shape[1])
    sums = np.empty((len(thresholds), eighths.shape[1]), np.uint8)
    for threshold, partial_sums in zip(thresholds, sums, strict=True):
        np.greater_equal(scores, threshold, out=reached)
        np.add.reduce(eighths, axis=0, out=partial_sums)
    return sums.reshape(len(thresholds), 8, -1).sum(axis=1, dtype=np.int64)
