"""Labelled queries and their gallery, arranged so that every class is one run of rows."""

import dataclasses
import functools
import math

import numpy as np

from bier_jax.errors import UserError
from bier_jax.metrics.embeddings import Embeddings
from bier_jax.metrics.inputs import as_vectors, check_same_width, first_copies, normalised
from bier_jax.metrics.kinship import kinship
from bier_jax.metrics.labels import as_labels, joined


class NoMatch(UserError):
    """No query has anything of its class to find."""


@dataclasses.dataclass(frozen=True)
class Task:
    """Vectors of one common length below 1, sorted by class, the smallest classes first.

    A query's kin, which are the image itself and the rest of its class and group, are left out of
    its ranking. They are one run of rows within the class.
    """

    given_queries: np.ndarray
    given_gallery: np.ndarray | None
    query_classes: np.ndarray
    gallery_classes: np.ndarray
    query_rows: np.ndarray
    gallery_rows: np.ndarray
    """Where each query and each gallery vector stood in the caller's arrays."""
    class_spans: np.ndarray
    kin_spans: np.ndarray
    """(2, Q): the start and stop of the gallery rows of each query's class, and of its kin."""

    @functools.cached_property
    def queries(self) -> np.ndarray:
        return _arranged(self.given_queries, self.query_rows, "embeddings")

    @functools.cached_property
    def gallery(self) -> np.ndarray:
        if self.given_gallery is None:
            return self.queries
        return _arranged(self.given_gallery, self.gallery_rows, "gallery vectors")

    @functools.cached_property
    def originals(self) -> np.ndarray:
        """For each gallery row, the first that holds the same vector.

        A matrix product may round two equal columns differently, so copies take the original's
        score and tie with it exactly.
        """
        return first_copies(self.gallery)

    @functools.cached_property
    def matches(self) -> np.ndarray:
        """How many gallery vectors each query has to find."""
        return np.diff(self.class_spans - self.kin_spans, axis=0)[0]

    @property
    def leave_one_out(self) -> bool:
        """Whether the queries are searched among themselves."""
        return self.given_gallery is None

    def on_columns(self, columns: slice) -> "Task":
        """The same task for a part of each vector."""
        gallery = None if self.given_gallery is None else self.given_gallery[:, columns]
        queries = self.given_queries[:, columns]
        return dataclasses.replace(self, given_queries=queries, given_gallery=gallery)


def make_task(queries: Embeddings, gallery: Embeddings | None = None) -> Task:
    """Checks and arranges the input. Without a gallery, each vector is a query for all others."""
    sides = [_checked(queries, "embeddings", "labels")]
    if gallery is not None:
        sides.append(_checked(gallery, "gallery vectors", "gallery labels"))
        check_same_width(sides[0].vectors, sides[1].vectors)
    in_queries, in_gallery = slice(len(sides[0].vectors)), slice(-len(sides[-1].vectors), None)
    classes = _classes_by_size(joined([np.asarray(side.labels) for side in sides]), in_gallery)
    keys = classes.astype(np.int64) * len(classes) + kinship(sides, classes)
    query_rows, gallery_rows = (
        np.argsort(keys[s], kind="stable") for s in (in_queries, in_gallery)
    )

    def spans(values: np.ndarray) -> np.ndarray:
        searched, wanted = values[in_gallery][gallery_rows], values[query_rows]
        return np.searchsorted(searched, [wanted, wanted + 1])

    task = Task(
        given_queries=sides[0].vectors,
        given_gallery=None if gallery is None else sides[1].vectors,
        query_classes=classes[query_rows],
        gallery_classes=classes[in_gallery][gallery_rows],
        query_rows=query_rows,
        gallery_rows=gallery_rows,
        class_spans=spans(classes),
        kin_spans=spans(keys),
    )
    if not task.matches.any():
        if np.diff(task.class_spans, axis=0).max() > task.leave_one_out:
            raise NoMatch(
                "No query has a match, because the rest of its class is the same image or in its "
                "group. Add other images; or, if these are different images, give distinct paths."
            )
        cause = "every class has one vector" if gallery is None else "the gallery has other labels"
        raise NoMatch(
            f"No query has a match, because {cause}. Scoring needs at least one class with both "
            "a query and another image to find."
        )
    return task


def _checked(side: Embeddings, vectors_name: str, labels_name: str) -> Embeddings:
    vectors = as_vectors(side.vectors, vectors_name)
    labels = as_labels(side.labels, len(vectors), labels_name)
    return dataclasses.replace(side, vectors=vectors, labels=labels)


def _classes_by_size(labels: np.ndarray, in_gallery: slice) -> np.ndarray:
    """Numbers the classes by their size in the gallery."""
    names, classes = np.unique(labels, return_inverse=True)
    sizes = np.bincount(classes[in_gallery], minlength=len(names))
    return np.argsort(np.argsort(sizes, kind="stable")).astype(np.int32)[classes]


def _arranged(vectors: np.ndarray, rows: np.ndarray, name: str) -> np.ndarray:
    # Any common length ranks alike. This one turns the entries of binary codes into powers of
    # two, so that their many ties survive rounding.
    length, _ = math.frexp(math.sqrt(vectors.shape[1]))
    return normalised(vectors, name, rows=rows, length=length)
