"""Checks and normalises the vectors that users hand in."""

import numpy as np
from numpy.typing import ArrayLike

from bier_jax.errors import UserError
from bier_jax.metrics import threads

_CACHED_ELEMENTS = 1 << 18


def as_vectors(values: ArrayLike, name: str) -> np.ndarray:
    """`values` as an (N, D) array of real numbers, without a copy where it is one already."""
    try:
        vectors = np.asarray(values)
    except ValueError as error:
        raise UserError(f"The {name} must all have the same width.") from error
    if not np.can_cast(vectors.dtype, np.float64, casting="same_kind"):
        raise UserError(f"The {name} must be real numbers, not {vectors.dtype}.")
    if vectors.ndim != 2 or vectors.size == 0:
        raise UserError(
            f"The {name} must be a matrix with one vector a row, but have shape {vectors.shape}."
        )
    return vectors


def check_same_width(queries: np.ndarray, gallery: np.ndarray) -> None:
    if queries.shape[1] != gallery.shape[1]:
        raise UserError(
            f"The queries have width {queries.shape[1]} and the gallery has width "
            f"{gallery.shape[1]}. Embed both with the same model and number of learners."
        )


def normalised(
    vectors: np.ndarray, name: str, *, rows: np.ndarray | None = None, length: float = 1.0
) -> np.ndarray:
    """A float32 copy of `vectors[rows]` with every vector scaled to `length`; zeros stay zero."""
    rows = np.arange(len(vectors)) if rows is None else rows
    result = np.empty((len(rows), vectors.shape[1]), np.float32)
    working_type = np.float32 if vectors.itemsize <= 4 else np.float64
    step = max(1, _CACHED_ELEMENTS // vectors.shape[1])

    def scale_chunk(start: int) -> None:
        chunk = vectors[rows[start : start + step]].astype(working_type, copy=False)
        peaks = np.abs(chunk).max(axis=1, keepdims=True)
        if not np.isfinite(peaks).all():
            raise non_finite(vectors, name)
        # Dividing by the peak first keeps the squares from overflowing or vanishing.
        chunk /= np.where(peaks > 0, peaks, 1)
        squares = np.einsum("nd,nd->n", chunk, chunk).astype(np.float64)
        chunk *= (length / np.sqrt(np.maximum(squares, 1))).astype(working_type)[:, None]
        # Adding zero turns -0.0 into 0.0, so that equal vectors have equal bytes.
        np.add(chunk, 0, out=result[start : start + step])

    threads.for_each(scale_chunk, range(0, len(rows), step))
    return result


def first_copies(vectors: np.ndarray) -> np.ndarray:
    """For each row of a contiguous array, the first row with the same bytes."""
    as_bytes = vectors.view(f"V{vectors[0].nbytes}").ravel()
    order = np.argsort(as_bytes, kind="stable")
    # Copies are now neighbours, and two entries are enough to rule out most of the rest.
    heads = vectors[order, :2]
    suspects = order[1:][(heads[1:] == heads[:-1]).all(axis=1)]
    first = np.arange(len(vectors))
    first[suspects] = order[np.searchsorted(as_bytes, as_bytes[suspects], sorter=order)]
    return first


def non_finite(vectors: np.ndarray, name: str) -> UserError:
    bad = ~np.isfinite(vectors).all(axis=1)
    return UserError(
        f"{bad.sum()} of the {len(vectors)} {name} are not finite (NaN or infinity), the first in "
        f"row {bad.argmax()}. Check the model that made them, or leave them out."
    )
