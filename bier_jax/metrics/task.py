"""Labelled queries and their gallery, arranged so that every class is one run of rows."""

import dataclasses
import math

import numpy as np
from numpy.typing import ArrayLike

from bier_jax.errors import UserError
from bier_jax.metrics.inputs import as_vectors, check_same_width, normalised
from bier_jax.metrics.labels import as_labels, joined


@dataclasses.dataclass(frozen=True)
class Task:
    """Vectors of one common length below 1, sorted by class, the smallest classes first."""

    queries: np.ndarray
    gallery: np.ndarray
    query_classes: np.ndarray
    gallery_classes: np.ndarray
    query_rows: np.ndarray
    gallery_rows: np.ndarray
    """Where each query and each gallery vector stood in the caller's arrays."""
    matches: np.ndarray
    """How many gallery vectors other than the query itself are in each query's class."""
    originals: np.ndarray
    """For each gallery row, the first row that holds the same vector. A matrix product may round
    two equal columns differently, so copies take the original's score and tie with it exactly."""

    @property
    def leave_one_out(self) -> bool:
        """Whether the queries are searched among themselves."""
        return self.queries is self.gallery

    def class_span(self, queries: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The start and stop of the gallery rows in the class of each of `queries`."""
        starts = np.searchsorted(self.gallery_classes, self.query_classes[queries])
        return starts, starts + self.matches[queries] + self.leave_one_out


def make_task(
    embeddings: ArrayLike,
    labels: ArrayLike | None,
    gallery: ArrayLike | None = None,
    gallery_labels: ArrayLike | None = None,
) -> Task:
    """Checks and arranges the input. Without a gallery, each vector is a query for all others."""
    queries = as_vectors(embeddings, "embeddings")
    labels = as_labels(labels, len(queries), "labels")
    if gallery is not None:
        gallery = as_vectors(gallery, "gallery vectors")
        check_same_width(queries, gallery)
        labels = joined([labels, as_labels(gallery_labels, len(gallery), "gallery labels")])
    elif gallery_labels is not None:
        raise UserError("There are gallery labels but no gallery. Give both or neither.")

    in_gallery = slice(0 if gallery is None else len(queries), None)
    classes, sizes = _classes_by_size(labels, in_gallery)
    queries, query_classes, query_rows = _arranged(queries, classes[: len(queries)], "embeddings")
    if gallery is None:
        searched, gallery_classes, gallery_rows = queries, query_classes, query_rows
    else:
        searched, gallery_classes, gallery_rows = _arranged(
            gallery, classes[in_gallery], "gallery vectors"
        )

    matches = sizes[query_classes] - (gallery is None)
    if not matches.any():
        cause = "every class has one vector" if gallery is None else "the gallery has other labels"
        raise UserError(
            f"No query has a match, because {cause}. Scoring needs at least one class with both "
            "a query and another image to find."
        )
    return Task(
        queries,
        searched,
        query_classes,
        gallery_classes,
        query_rows,
        gallery_rows,
        matches,
        _originals(searched),
    )


def _classes_by_size(labels: np.ndarray, in_gallery: slice) -> tuple[np.ndarray, np.ndarray]:
    """Numbers the classes by their size in the gallery; also returns those sizes."""
    names, classes = np.unique(labels, return_inverse=True)
    sizes = np.bincount(classes[in_gallery], minlength=len(names))
    by_size = np.argsort(sizes, kind="stable")
    return np.argsort(by_size).astype(np.int32)[classes], sizes[by_size]


def _arranged(
    vectors: np.ndarray, classes: np.ndarray, name: str
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    rows = np.argsort(classes, kind="stable")
    # Any common length ranks alike. This one turns the entries of binary codes into powers of
    # two, so that their many ties survive rounding.
    length, _ = math.frexp(math.sqrt(vectors.shape[1]))
    return normalised(vectors, name, rows=rows, length=length), classes[rows], rows


def _originals(vectors: np.ndarray) -> np.ndarray:
    as_bytes = vectors.view(f"V{vectors[0].nbytes}").ravel()
    order = np.argsort(as_bytes, kind="stable")
    # Copies are now neighbours, and two entries are enough to rule out most of the rest.
    heads = vectors[order, :2]
    suspects = order[1:][(heads[1:] == heads[:-1]).all(axis=1)]
    originals = np.arange(len(vectors))
    originals[suspects] = order[np.searchsorted(as_bytes, as_bytes[suspects], sorter=order)]
    return originals
