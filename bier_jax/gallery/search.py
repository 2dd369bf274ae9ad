"""The nearest stored vectors of each query: among some rows, and with few of each label."""

import functools
import importlib.util
import logging
from typing import NamedTuple

import numpy as np

from bier_jax.data.tasks import repeats
from bier_jax.gallery.approximate import Approximate
from bier_jax.gallery.contents import Contents
from bier_jax.metrics import expansion
from bier_jax.metrics.neighbours import nearest

log = logging.getLogger(__name__)

EXACT_UP_TO = 100_000
_MOST_APPROXIMATE = 2048  # Further neighbours lie outside the cells that a search visits.
_ROWS_AT_ONCE = 4096
_SPARE_FACTOR = 32


class Hits(NamedTuple):
    """One query's, best first."""

    scores: np.ndarray
    rows: np.ndarray


class Searcher:
    def __init__(self, contents: Contents) -> None:
        self._contents, self._vectors = contents, contents.embeddings.vectors

    @functools.cached_property
    def approximate(self) -> Approximate | None:
        if len(self._vectors) <= EXACT_UP_TO or self._contents.keys is None:
            return None
        if not importlib.util.find_spec("faiss"):
            log.warning("A gallery this large is faster with: pip install 'bier_jax[faiss]'")
            return None
        return Approximate(self._vectors, self._contents.keys, self._contents.name)

    def search(
        self,
        queries: np.ndarray,
        k: int,
        *,
        rows: np.ndarray | None = None,
        per_label: int | None = None,
        rerank: bool = False,
    ) -> list[Hits]:
        """The `k` best of `rows` for each unit vector. Images with no label count as one label."""
        if not len(self._vectors if rows is None else rows):
            return [Hits(np.zeros(0), np.zeros(0, int))] * len(queries)
        if rerank:
            first = self._nearest(queries, expansion.NEIGHBOURS, rows)
            scores, neighbours = map(np.stack, zip(*first, strict=True))
            queries = expansion.expanded(queries, self._vectors, neighbours, scores=scores)
        if per_label is None:
            return self._nearest(queries, k, rows)
        codes = self._contents.labels.codes
        sizes = self._label_sizes if rows is None else np.bincount(codes[rows])
        k = min(k, int(np.minimum(sizes, per_label).sum()))
        found = self._nearest(queries, _SPARE_FACTOR * k, rows)
        return [
            self._few_of_each(query, hits, rows, k=k, per_label=per_label)
            for query, hits in zip(queries, found, strict=True)
        ]

    def _few_of_each(
        self, query: np.ndarray, hits: Hits, rows: np.ndarray | None, *, k: int, per_label: int
    ) -> Hits:
        """Where full labels crowd out the rest, the search goes on without them."""
        codes = self._contents.labels.codes
        while True:
            kept = np.flatnonzero(repeats(codes[hits.rows]) < per_label)[:k]
            hits = Hits(hits.scores[kept], hits.rows[kept])
            if len(kept) == k:
                return hits
            is_open = (np.bincount(codes[hits.rows], minlength=codes.max() + 1) < per_label)[codes]
            is_open[hits.rows] = False
            left = np.flatnonzero(is_open) if rows is None else rows[is_open[rows]]
            (more,) = self._exact(query[None], _SPARE_FACTOR * k, left)
            scores, found = map(np.concatenate, zip(hits, more, strict=True))
            order = np.argsort(-scores, kind="stable")
            hits = Hits(scores[order], found[order])

    @functools.cached_property
    def _label_sizes(self) -> np.ndarray:
        return np.bincount(self._contents.labels.codes)

    def _nearest(self, queries: np.ndarray, k: int, rows: np.ndarray | None) -> list[Hits]:
        if rows is None and k <= _MOST_APPROXIMATE and (index := self.approximate):
            found = [index.nearest(query, k) for query in queries]
            return [
                Hits(*hits) if hits else self._exact(query[None], k, None)[0]
                for query, hits in zip(queries, found, strict=True)
            ]
        return self._exact(queries, k, rows)

    def _exact(self, queries: np.ndarray, k: int, rows: np.ndarray | None) -> list[Hits]:
        if rows is None:
            return list(map(Hits, *nearest(queries, self._vectors, k)))
        scores, found = np.zeros((len(queries), 0), np.float32), np.zeros((len(queries), 0), int)
        for start in range(0, len(rows), _ROWS_AT_ONCE):
            part = rows[start : start + _ROWS_AT_ONCE]
            more, places = nearest(queries, self._vectors[part], k)
            scores, found = np.hstack([scores, more]), np.hstack([found, part[places]])
            best = np.argsort(-scores, axis=1, kind="stable")[:, :k]
            scores, found = (np.take_along_axis(side, best, axis=1) for side in (scores, found))
        return list(map(Hits, scores, found))
