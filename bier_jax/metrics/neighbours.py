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
_SPARE_CANDIDATES = 16
_CANDIDATES_IN_MEMORY = 1 << 22
_RESCORED_ELEMENTS = 1 << 17
# More than a float32 product of unit vectors is off by.
_ROUNDING = 1e-5


def nearest(queries: ArrayLike, gallery: ArrayLike, k: int) -> tuple[np.ndarray, np.ndarray]:
    """The cosine similarities and gallery rows of each query's `k` best matches, best first.

    Both are (Q, k), with `k` clipped to the size of the gallery. Equal scores come lowest row
    first, whatever `k` is. The gallery is never copied whole.
    """
    if k < 1:
        raise UserError(f"The number of neighbours must be 1 or more, not {k}.")
    unit_queries = normalised(as_vectors(queries, "queries"), "queries")
    vectors = as_vectors(gallery, "gallery vectors")
    check_same_width(unit_queries, vectors)
    k = min(k, len(vectors))
    scores = np.empty((len(unit_queries), k), np.float32)
    indices = np.empty((len(unit_queries), k), np.int64)

    def search(block: np.ndarray, wanted: int) -> None:
        rough, rows = _candidates(unit_queries[block], vectors, wanted)
        close = rough >= rough[:, [k - 1]] - _ROUNDING
        # Where even the last candidate may tie with the k-th, others may too.
        done = ~close[:, -1] | (wanted >= len(vectors))
        exact = _rescored(unit_queries[block], vectors, rows, chosen=close & done[:, None])
        best = np.lexsort((rows, -exact))[:, :k]
        scores[block] = np.take_along_axis(exact, best, axis=1)
        indices[block] = np.take_along_axis(rows, best, axis=1)
        search_all(block[~done], 16 * wanted)

    def search_all(pending: np.ndarray, wanted: int) -> None:
        step = min(_QUERY_BLOCK, 1 + _CANDIDATES_IN_MEMORY // wanted)
        blocks = [pending[start : start + step] for start in range(0, len(pending), step)]
        threads.for_each(lambda block: search(block, wanted), blocks)

    search_all(np.arange(len(unit_queries)), k + _SPARE_CANDIDATES)
    return np.clip(scores, -1, 1), indices


def _rescored(
    queries: np.ndarray, gallery: np.ndarray, rows: np.ndarray, *, chosen: np.ndarray
) -> np.ndarray:
    """The cosines of the chosen candidates. A matrix product rounds equal columns differently."""
    scores = np.full(rows.shape, -np.inf, np.float32)
    pairs, step = np.argwhere(chosen), 1 + _RESCORED_ELEMENTS // gallery.shape[1]
    for start in range(0, len(pairs), step):
        query, place = pairs[start : start + step].T
        found = normalised(gallery, "gallery vectors", rows=rows[query, place])
        cosines = np.einsum("nd,nd->n", queries[query], found, dtype=np.float64)
        scores[query, place] = cosines.round(9)
    return scores


def _candidates(queries: np.ndarray, gallery: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
    starts = range(0, len(gallery), _GALLERY_BLOCK)
    block_scores, block_indices = {}, {}

    def search_block(start: int) -> None:
        cosines = _cosines(queries, gallery, start)
        columns = np.argpartition(cosines, -min(k, cosines.shape[1]), axis=1)[:, -k:]
        block_scores[start] = np.take_along_axis(cosines, columns, axis=1)
        block_indices[start] = columns + start

    threads.for_each(search_block, starts)
    scores = np.hstack([block_scores[start] for start in starts])
    indices = np.hstack([block_indices[start] for start in starts])
    best = np.argsort(-scores, axis=1)[:, :k]
    return np.take_along_axis(scores, best, axis=1), np.take_along_axis(indices, best, axis=1)


def _cosines(unit_queries: np.ndarray, gallery: np.ndarray, start: int) -> np.ndarray:
    with np.errstate(all="ignore"):
        block = gallery[start : start + _GALLERY_BLOCK].astype(np.float32, copy=False)
        squares = np.vecdot(block, block)
        scores = unit_queries @ block.T
        scores /= np.sqrt(squares)
    unsafe = np.flatnonzero(~((squares > _SAFE_SQUARES[0]) & (squares < _SAFE_SQUARES[1])))
    scores[:, unsafe] = unit_queries @ normalised(gallery, "gallery vectors", rows=unsafe + start).T
    return scores
