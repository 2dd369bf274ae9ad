"""A FAISS index of a large gallery. What it learns is cached, and can be learnt again."""

import logging
import math
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from bier_jax import files
from bier_jax.metrics.inputs import normalised
from bier_jax.metrics.neighbours import nearest

log = logging.getLogger(__name__)

RECALL = 0.995  # Of the exact ten, for a sample of the gallery's own vectors.
_TRIED_QUERIES = 400
_TRAINED_PER_CELL = 40
_BLOCK = 65_536
# Eight bits a dimension can misorder close scores, so this many more are scored exactly.
_SPARE = 32


class _Learnt(NamedTuple):
    centres: np.ndarray
    keys: np.ndarray  # Sorted.
    cells: np.ndarray  # The cell of each key's vector.
    probes: int  # How many cells a search visits.
    size: int  # The gallery's when the centres and the probes were chosen.


class Approximate:
    """An inverted file of 8-bit codes, whose candidates are scored on the vectors themselves."""

    def __init__(self, vectors: np.ndarray, keys: np.ndarray, name: str) -> None:
        import faiss

        self._vectors, (count, width) = vectors, vectors.shape
        path = files.cache_dir("galleries") / f"{name}-{width}.npz"
        learnt = files.read_cached(path, _load)
        if (
            learnt is None
            or 2 * np.isin(keys, learnt.keys).sum() < count
            or count > 2 * learnt.size
        ):
            learnt = None
            log.info("Building a search index of %d vectors; it is kept in %s.", count, path)
        centres = learnt.centres if learnt else self._centres(faiss)
        quantizer = faiss.IndexFlatIP(width)
        quantizer.add(centres)
        cells = np.full(count, -1, np.int64)
        if learnt:
            at = np.searchsorted(learnt.keys, keys).clip(max=len(learnt.keys) - 1)
            cells = np.where(learnt.keys[at] == keys, learnt.cells[at], cells)
        new = np.flatnonzero(cells < 0)
        for start in range(0, len(new), _BLOCK // 16):
            rows = new[start : start + _BLOCK // 16]
            cells[rows] = (vectors[rows] @ centres.T).argmax(axis=1)

        kind, metric = faiss.ScalarQuantizer.QT_8bit, faiss.METRIC_INNER_PRODUCT
        self._index = faiss.IndexIVFScalarQuantizer(quantizer, width, len(centres), kind, metric)
        self._index.train(self._unit(self._sample(_BLOCK // 4)))
        for start in range(0, count, _BLOCK):
            block = self._unit(np.arange(start, min(start + _BLOCK, count)))
            places = faiss.swig_ptr(cells[start : start + _BLOCK])
            self._index.add_core(len(block), faiss.swig_ptr(block), None, places)
        self._index.nprobe = probes = learnt.probes if learnt else self._probes(centres, cells)
        if len(new):
            order = np.argsort(keys)
            size = learnt.size if learnt else count
            kept = _Learnt(centres, keys[order], cells[order].astype(np.int32), probes, size)
            with files.atomic(path) as partial:
                np.savez(partial, **kept._asdict())

    def nearest(self, query: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray] | None:
        """The scores and rows of a unit vector's `k` nearest, unless its cells hold too few."""
        rows = np.sort(self._index.search(query[None], k + _SPARE)[1][0])
        if len(rows := rows[rows >= 0]) < k:
            return None
        scores, places = nearest(query[None], self._vectors[rows], k)
        return scores[0], rows[places[0]]

    def _sample(self, count: int) -> np.ndarray:
        return np.random.default_rng(count).permutation(len(self._vectors))[:count]

    def _unit(self, rows: np.ndarray) -> np.ndarray:
        return normalised(self._vectors, "gallery vectors", rows=rows)

    def _centres(self, faiss: Any) -> np.ndarray:
        count, width = self._vectors.shape
        cells = max(1, min(round(2 * math.sqrt(count)), count // _TRAINED_PER_CELL))
        means = faiss.Kmeans(width, cells, niter=8, spherical=True, min_points_per_centroid=1)
        means.train(self._unit(self._sample(_TRAINED_PER_CELL * cells)))
        return means.centroids

    def _probes(self, centres: np.ndarray, cells: np.ndarray) -> int:
        """The fewest cells that hold `RECALL` of the neighbours. A vector is not its own."""
        queries = self._unit(self._sample(_TRIED_QUERIES))
        neighbours = nearest(queries, self._vectors, 11)[1][:, 1:]
        ranks = np.argsort(np.argsort(-queries @ centres.T, axis=1), axis=1)
        needed = np.take_along_axis(ranks, cells[neighbours], axis=1) + 1
        return int(np.quantile(needed, RECALL, method="higher"))


def _load(path: Path) -> _Learnt:
    with path.open("rb") as file, np.load(file) as stored:
        learnt = _Learnt(**stored)
    return learnt._replace(probes=int(learnt.probes), size=int(learnt.size))
