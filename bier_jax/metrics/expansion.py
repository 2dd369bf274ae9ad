"""Query expansion: a query moves towards its nearest neighbours, and is searched again.

Radenovic, Tolias and Chum, "Fine-tuning CNN image retrieval with no human annotation", 2018.
"""

import dataclasses

import numpy as np

from bier_jax.metrics.identification import blocks_of_scores
from bier_jax.metrics.inputs import normalised
from bier_jax.metrics.task import Task

NEIGHBOURS = 5
_POWER = 3


def expanded(
    queries: np.ndarray, gallery: np.ndarray, rows: np.ndarray, *, scores: np.ndarray
) -> np.ndarray:
    """q + sum of max(cosine, 0) ** 3 * neighbour, at unit length. `rows`, `scores`: (Q, n)."""
    total = normalised(queries, "queries")
    for column, weights in zip(rows.T, np.maximum(scores, 0).T ** _POWER, strict=True):
        total += weights[:, None] * normalised(gallery, "gallery vectors", rows=column)
    return normalised(total, "queries")


def reranked(task: Task) -> Task:
    """The task with its queries expanded. What a query may not find does not expand it."""
    count = min(NEIGHBOURS, len(task.gallery))
    rows = np.empty((len(task.queries), count), int)
    scores = np.empty(rows.shape, np.float32)
    gallery = normalised(task.gallery, "gallery vectors")
    for block, found in blocks_of_scores(normalised(task.queries, "queries"), gallery):
        for own, (start, stop) in zip(found, task.kin_spans[:, block].T, strict=True):
            own[start:stop] = -np.inf
        rows[block] = np.argpartition(found, -count, axis=1)[:, -count:]
        scores[block] = np.take_along_axis(found, rows[block], axis=1)
    queries = expanded(task.queries, gallery, rows, scores=scores)[np.argsort(task.query_rows)]
    searched = task.given_queries if task.given_gallery is None else task.given_gallery
    return dataclasses.replace(task, given_queries=queries, given_gallery=searched)
