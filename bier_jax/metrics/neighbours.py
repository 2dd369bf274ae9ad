"""Exact nearest neighbours by cosine similarity."""

import numpy as np
from numpy.typing import ArrayLike

from bier_jax.errors import UserError
from bier_jax.metrics import threads
from bier_jax.metrics.inputs import as_vectors, check_same_width, normalised

_QUERY_BLOCK = 256
_GALLERY_BLOCK = 8192
# Squared lengths outside this range lose digits in float32.
_SAFE_SQUARES = (1e-24, 1e24)


def nearest(queries: ArrayLike, gallery: ArrayLike, k: int) -> tuple[np.ndarray, np.ndarray]:
    """The cosine similarities and gallery rows of each query's `k` best matches, best first.

    Both are (Q, k), with `k` clipped to the size of the gallery. The gallery is never copied whole.
    """
    if k < 1:
        raise UserError(f"The number of neighbours must be 1 or more, not {k}.")
    unit_queries = normalised(as_vectors(queries, "queries"), "queries")
    vectors = as_vectors(gallery, "gallery vectors")
    check_same_width(unit_queries, vectors)
    k = min(k, len(vectors))
    scores = np.empty((len(unit_queries), k), np.float32)
    indices = np.empty((len(unit_queries), k), np.int64)

    def search(start: int) -> None:
        rows = slice(start, start + _QUERY_BLOCK)
        scores[rows], indices[rows] = _search(unit_queries[rows], vectors, k)

    threads.for_each(search, range(0, len(unit_queries), _QUERY_BLOCK))
    return np.clip(scores, -1, 1), indices


def _search(queries: np.ndarray, gallery: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
    starts = range(0, len(gallery), _GALLERY_BLOCK)
    block_scores, block_indices = {}, {}

    def search_block(start: int) -> None:
        cosines = _cosines(queries, gallery, start)
        columns = _best_columns(cosines, k)
        block_scores[start] = np.take_along_axis(cosines, columns, axis=1)
        block_indices[start] = columns + start

    threads.for_each(search_block, starts)
    scores = np.hstack([block_scores[start] for start in starts])
    indices = np.hstack([block_indices[start] for start in starts])
    best = np.argsort(-scores, axis=1, kind="stable")[:, :k]
    return np.take_along_axis(scores, best, axis=1), np.take_along_axis(indices, best, axis=1)


def _best_columns(scores: np.ndarray, k: int) -> np.ndarray:
    """The columns of each row's `k` highest scores, in ascending order of column."""
    k = min(k, scores.shape[1])
    return np.sort(np.argpartition(scores, -k, axis=1)[:, -k:], axis=1)


def _cosines(unit_queries: np.ndarray, gallery: np.ndarray, start: int) -> np.ndarray:
    with np.errstate(all="ignore"):
        block = gallery[start : start + _GALLERY_BLOCK].astype(np.float32, copy=False)
        squares = np.vecdot(block, block)
        scores = unit_queries @ block.T
        scores /= np.sqrt(squares)
    unsafe = np.flatnonzero(~((squares > _SAFE_SQUARES[0]) & (squares < _SAFE_SQUARES[1])))
    scores[:, unsafe] = unit_queries @ normalised(gallery, "gallery vectors", rows=unsafe + start).T
    return scores
