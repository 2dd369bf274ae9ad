"""A gallery in use: search and identification, on its file as it was when it was read."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from bier_jax.data.records import file_stamp
from bier_jax.errors import UserError
from bier_jax.files import PathLike, is_remote
from bier_jax.gallery.calibration import Calibration, calibrate
from bier_jax.gallery.contents import Contents, Match
from bier_jax.gallery.model_choice import ModelChoice, another_model
from bier_jax.gallery.search import Hits, Searcher
from bier_jax.gallery.store import is_store, opened
from bier_jax.metrics.embeddings import Embeddings, load_embeddings
from bier_jax.metrics.inputs import as_vectors, check_same_width, normalised
from bier_jax.metrics.scoring import first_learners

if TYPE_CHECKING:
    from bier_jax.embedder import Embedder


class Gallery:
    """`bier_jax.open_gallery` makes one. It only reads, and several threads may use it at once."""

    def __init__(self, file: "Gallery | Embeddings | PathLike", model: ModelChoice) -> None:
        self._file: str | None = None
        self._stamp, store = "", None
        if isinstance(file, Gallery):
            self._file, self._stamp, contents = file._file, file._stamp, file._contents
        elif isinstance(file, Embeddings):
            contents = Contents.of_embeddings(file)
        else:
            self._file = _absolute(file)
            self._stamp = file_stamp(self._file)  # Before reading, so that no change is missed.
            if is_store(file):
                with opened(file) as store:
                    contents = Contents.of_store(store)
            else:
                contents = Contents.of_embeddings(load_embeddings(file))
        name = self._file or "The gallery"
        self.embedder = model.open(name, store)
        found = _under(self.embedder, contents.embeddings, name)
        self._contents: Contents = dataclasses.replace(contents, embeddings=found)
        self._searcher = Searcher(self._contents)
        self.vectors, self.labels = found.vectors, found.labels
        self.paths, self.groups = found.paths, found.groups

    def __len__(self) -> int:
        return len(self.vectors)

    def refreshed(self) -> "Gallery":
        """Itself if its file is unchanged, and otherwise the file as it is now."""
        if self._file is None or file_stamp(self._file) == self._stamp:
            return self
        return Gallery(self._file, ModelChoice.of(self.embedder))

    @functools.cached_property
    def columns(self) -> dict[str, list[str]]:
        """Each column that `where` takes, with its values."""
        return {name: sorted(found.values[1:]) for name, found in self._contents.columns.items()}

    @property
    def lowest_false_accept(self) -> float | None:
        """The lowest rate that `identify` takes, or None if it takes none."""
        with contextlib.suppress(UserError):
            return self._calibration.lowest_rate
        return None

    def entry(self, id: int) -> Match | None:
        row = self._row(id)
        return None if row is None else self._contents.match(row)

    def vector(self, id: int) -> np.ndarray:
        if (row := self._row(id)) is None:
            raise UserError(f"The gallery has no image with the id {id}.")
        return self.vectors[row]

    def search(self, images: Any, k: int = 5, **options: Any) -> list[list[Match]]:
        """Each image's `k` nearest, best first. `options` are those of `search_vectors`."""
        return self.search_vectors(self.embedder.embed(images), k, **options)

    def identify(self, images: Any, **options: Any) -> list[dict[str, Any]]:
        """Each image's `label`, `confidence` and `matches`, as `identify_vectors` gives them."""
        return self.identify_vectors(self.embedder.embed(images), **options)

    def search_vectors(
        self,
        vectors: Any,
        k: int = 5,
        *,
        where: Mapping[str, object] | None = None,
        per_label: int | None = None,
        rerank: bool = False,
    ) -> list[list[Match]]:
        """Each vector's `k` nearest, best first.

        Args:
            vectors: (N, width), from the gallery's model.
            k: how many matches to give.
            where: the value that a match must have in each of these columns.
            per_label: the most matches of one label.
            rerank: whether to expand each query with its nearest neighbours first.
        """
        if per_label is not None and per_label < 1:
            raise UserError(f"The matches per label must be 1 or more, not {per_label}.")
        if per_label and self.labels is None and len(self):
            raise UserError("The gallery has no labels, so it has no matches per label.")
        rows = self._contents.rows_where(where) if where else None
        found = self._hits(vectors, k, rows=rows, per_label=per_label, rerank=rerank)
        return list(map(self._matches, found))

    def identify_vectors(
        self, vectors: Any, *, false_accept: float = 0.01, k: int = 5
    ) -> list[dict[str, Any]]:
        """Each vector's `label` (None for an unknown), `confidence` and `k` best `matches`.

        The confidence is the share of unknown photos that score below the best labelled match.
        Its label is given if that is at least `1 - false_accept`.
        """
        self._calibration.check(false_accept)
        labels, found = self._contents.labels, self._hits(vectors, k)

        def verdict(at: int, hits: Hits) -> dict[str, Any]:
            best = hits
            if not labels.codes[hits.rows].any():
                (best,) = self._hits(np.atleast_2d(vectors)[at], 2, per_label=1)
            first = np.flatnonzero(labels.codes[best.rows])[:1]
            (share,) = self._calibration.false_accepts(best.scores[first]).tolist()
            label = labels.at(best.rows[first[0]]) if share <= false_accept else None
            return {"label": label, "confidence": 1 - share, "matches": self._matches(hits)}

        return [verdict(at, hits) for at, hits in enumerate(found)]

    @functools.cached_property
    def _calibration(self) -> Calibration:
        return calibrate(self._contents, self._searcher, self.embedder.model)

    def _hits(self, vectors: Any, k: int, **options: Any) -> list[Hits]:
        if k < 1:
            raise UserError(f"The number of neighbours must be 1 or more, not {k}.")
        if not len(vectors):
            return []
        queries = normalised(as_vectors(np.atleast_2d(vectors), "queries"), "queries")
        check_same_width(queries, self.vectors)
        return self._searcher.search(queries, k, **options)

    def _matches(self, hits: Hits) -> list[Match]:
        return list(map(self._contents.match, hits.rows.tolist(), hits.scores.tolist()))

    def _row(self, id: int) -> int | None:
        ids = self._contents.ids
        if not (len(ids) and 0 <= id <= int(ids[-1])):
            return None
        row = int(np.searchsorted(ids, id))
        return row if ids[row] == id else None


def _absolute(file: PathLike) -> str:
    return os.fspath(file) if is_remote(file) else os.path.abspath(os.path.expanduser(file))


def _under(embedder: "Embedder", found: Embeddings, name: str) -> Embeddings:
    """The vectors, cut to the model's learners. Another model's are refused."""
    whole, _, learners = embedder.model_id.partition("+")
    if learners and (found.model_id or "").partition("+")[0] == whole:
        found = first_learners(found, int(learners))
    if found.model_id and found.model_id not in embedder.model_ids:
        raise another_model(name, found.model_id, embedder)
    return found
