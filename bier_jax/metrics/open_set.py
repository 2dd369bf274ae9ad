"""Scores for each query, when some show a gallery's classes and the others are unknown."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from bier_jax.metrics.embeddings import Embeddings
from bier_jax.metrics.neighbours import nearest
from bier_jax.metrics.retrieval import each_query

# Fewer values say too little of the noise, so very few classes are each cut into parts.
_LEAST_MERITS = 5
NAMES = {
    "new_map@r": "MAP@R on new classes",
    "known_map@r": "on known classes",
    "auroc": "AUROC of known against unknown",
}


class OpenSetScores(NamedTuple):
    """One value for each query, or NaN where there is none."""

    labels: np.ndarray
    is_known: np.ndarray
    ranking: np.ndarray  # AP@R: in the gallery if it is known, and else among the other queries.
    telling: np.ndarray  # The share of the other kind that its top score is on the right side of.


def open_set_scores(queries: Embeddings, gallery: Embeddings) -> OpenSetScores:
    labels = np.asarray(queries.labels)
    is_known = np.isin(labels, np.asarray(gallery.labels))
    ranking, telling = np.full((2, len(labels)), np.nan)
    if is_known.any():
        ranking[is_known] = each_query(queries.take(is_known), gallery)["map@r"]
    if not is_known.all():
        ranking[~is_known] = each_query(queries)["map@r"][~is_known]
    if is_known.any() and not is_known.all():
        top = nearest(queries.vectors, gallery.vectors, 1)[0][:, 0]
        telling[is_known] = _share_below(top[is_known], top[~is_known])
        telling[~is_known] = 1 - _share_below(top[~is_known], top[is_known])
    return OpenSetScores(labels, is_known, ranking, telling)


def summary(folds: Sequence[OpenSetScores]) -> dict[str, Any]:
    """The figures that can be had, and each class's `merits`: the mean of all its scores."""
    labels, is_known, ranking, telling = map(np.concatenate, zip(*folds, strict=True))
    scores = dict(zip(NAMES, (ranking[~is_known], ranking[is_known], telling), strict=True))
    figures = {key: float(np.nanmean(v)) for key, v in scores.items() if not np.isnan(v).all()}
    both = np.concatenate([ranking, telling])
    names, classes = np.unique(labels, return_inverse=True)
    parts = -(-_LEAST_MERITS // len(names))
    units = np.tile(classes * parts + np.arange(len(labels)) % parts, 2)
    units = np.unique(units[~np.isnan(both)], return_inverse=True)[1]
    merits = np.bincount(units, both[~np.isnan(both)]) / np.bincount(units)
    return figures | {"merits": merits.tolist()}


def _share_below(scores: np.ndarray, others: np.ndarray) -> np.ndarray:
    """A tie counts half. The mean over known queries is the area under the ROC curve."""
    ordered = np.sort(others)
    below, not_above = ordered.searchsorted(scores, "left"), ordered.searchsorted(scores, "right")
    return (below + not_above) / (2 * len(others))
