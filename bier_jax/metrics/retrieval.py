"""Exact retrieval metrics by cosine similarity, in memory linear in the number of vectors."""

import contextlib
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from bier_jax.errors import UserError
from bier_jax.metrics.embeddings import Embeddings
from bier_jax.metrics.ranks import rank_matches
from bier_jax.metrics.task import NoMatch, Task, make_task

_MAX_CLASSES_FOR_KMEANS_PLUS_PLUS = 1000
_KS = (1, 2, 4, 8, 16, 32)


class QueryScores(NamedTuple):
    """One value for each query."""

    first_rank: np.ndarray
    average_precision_at_r: np.ndarray
    r_precision: np.ndarray
    average_precision: np.ndarray


def retrieval_metrics(
    embeddings: ArrayLike,
    labels: ArrayLike | None,
    *,
    gallery: ArrayLike | None = None,
    gallery_labels: ArrayLike | None = None,
    groups: ArrayLike | None = None,
    gallery_groups: ArrayLike | None = None,
    ks: Sequence[int] = _KS,
    nmi: bool = False,
    share: tuple[int, int] = (0, 1),
    gather: Callable[[np.ndarray], ArrayLike] | None = None,
) -> dict[str, float | int]:
    """Scores how well each vector finds the others of its class.

    Ranking is by cosine similarity in float32. A match ranks behind every vector of another class
    that it ties with, so a collapsed model scores badly. A zero vector has similarity 0 to all.
    A query that is plainly a row of the gallery does not find itself.

    >>> retrieval_metrics([[1, 0], [1, 0.1], [0, 1]], ["cat", "cat", "dog"])["recall@1"]
    1.0

    Args:
        embeddings: (N, D) queries.
        labels: N integers or strings.
        gallery: (G, D) vectors to search. Without them, each query searches all other queries.
        gallery_labels: G integers or strings.
        groups: N clips or cameras, say; "", NaN or None for none. Gallery vectors of a query's
            class and group are neither matches nor misses.
        gallery_groups: The same for the gallery.
        ks: The K of each Recall@K.
        nmi: Whether to add the normalised mutual information between the labels and a k-means
            clustering of the queries. Needs scikit-learn.
        share: `(host, hosts)`. Every host passes the same input and scores a part of the queries.
        gather: Stacks one int32 array from every host on a new leading axis.

    Returns:
        As fractions: `recall@K`, the share of queries with a match among the first K; `map@r` and
        `r_precision`, over the first R results for a query with R matches; `map`, over the whole
        ranking. As counts: `queries`, those scored, and `queries_without_match`, those left out
        because there is nothing of their class to find. The latter are still searched.
    """
    if gallery is None and (gallery_labels is not None or gallery_groups is not None):
        raise UserError("There are gallery labels or groups but no gallery. Give it too.")
    if gallery is not None and (groups is None) != (gallery_groups is None):
        raise UserError("Give both `groups` and `gallery_groups`, or neither.")

    def side(vectors: Any, labels: Any, groups: Any) -> Embeddings:
        return Embeddings(vectors, labels, groups=groups)

    searched = None if gallery is None else side(gallery, gallery_labels, gallery_groups)
    task = make_task(side(embeddings, labels, groups), searched)
    return task_metrics(task, ks=ks, nmi=nmi, share=share, gather=gather)


def task_metrics(
    task: Task,
    *,
    ks: Sequence[int] = _KS,
    nmi: bool = False,
    share: tuple[int, int] = (0, 1),
    gather: Callable[[np.ndarray], ArrayLike] | None = None,
) -> dict[str, float | int]:
    """`retrieval_metrics` of a task."""
    if not all(isinstance(k, int | np.integer) and k >= 1 for k in ks):
        raise UserError(f"Each K of Recall@K must be a whole number from 1 up, not {list(ks)}.")
    host, hosts = share
    if not 0 <= host < hosts or (hosts > 1 and gather is None):
        raise UserError(f"share={share} needs 0 <= host < hosts, and `gather` for several hosts.")
    clustering = {"nmi": _normalised_mutual_information(task)} if nmi else {}

    queries = np.flatnonzero(task.matches)
    scores = score_queries(task, np.array_split(queries, hosts)[host])
    values = {f"recall@{k}": scores.first_rank <= k for k in ks} | {
        "map@r": scores.average_precision_at_r,
        "r_precision": scores.r_precision,
        "map": scores.average_precision,
    }
    totals = np.array([value.sum() for value in values.values()], np.float64)
    if gather is not None:
        # Collectives carry 32 bits, so each float64 travels as two integers.
        totals = np.ascontiguousarray(gather(totals.view(np.int32))).view(np.float64).sum(axis=0)
    return {
        **dict(zip(values, (totals / len(queries)).tolist(), strict=True)),
        **clustering,
        "queries": len(queries),
        "queries_without_match": len(task.queries) - len(queries),
    }


def each_query(queries: Embeddings, gallery: Embeddings | None = None) -> dict[str, np.ndarray]:
    """Each query's own `recall@1` and `map@r`, or NaN if it has no match to find."""
    recall, precision = np.full((2, len(queries.vectors)), np.nan)
    with contextlib.suppress(NoMatch):
        task = make_task(queries, gallery)
        scored = np.flatnonzero(task.matches)
        scores, rows = score_queries(task, scored), task.query_rows[scored]
        recall[rows], precision[rows] = scores.first_rank == 1, scores.average_precision_at_r
    return {"recall@1": recall, "map@r": precision}


def score_queries(task: Task, queries: np.ndarray) -> QueryScores:
    """The scores of `queries`: ascending rows of `task.queries` that have a match."""
    scores = QueryScores._make(np.zeros((4, len(task.queries))))

    def record(block: np.ndarray, ranks: np.ndarray) -> None:
        matches = task.matches[block]
        found = np.arange(1, ranks.shape[1] + 1)
        is_match = found <= matches[:, None]
        within_r = is_match & (ranks <= matches[:, None])
        precision = found / ranks
        scores.first_rank[block] = ranks[:, 0]
        scores.average_precision_at_r[block] = np.einsum("qr,qr->q", precision, within_r) / matches
        scores.r_precision[block] = np.count_nonzero(within_r, axis=1) / matches
        scores.average_precision[block] = np.einsum("qr,qr->q", precision, is_match) / matches

    rank_matches(task, queries, record)
    return QueryScores._make(values[queries] for values in scores)


def _normalised_mutual_information(task: Task) -> float:
    try:
        from sklearn import cluster, exceptions, metrics
    except ImportError as error:
        raise UserError("NMI needs scikit-learn: pip install 'bier_jax[nmi]'") from error
    classes = len(np.unique(task.query_classes))
    # k-means++ passes over all vectors once for each centre.
    init = "k-means++" if classes <= _MAX_CLASSES_FOR_KMEANS_PLUS_PLUS else "random"
    kmeans = cluster.KMeans(classes, init=init, n_init=1, random_state=0)
    # A collapsed model has fewer distinct vectors than classes; its score says so.
    with warnings.catch_warnings(action="ignore", category=exceptions.ConvergenceWarning):
        clusters = kmeans.fit_predict(task.queries)
    return float(metrics.normalized_mutual_info_score(task.query_classes, clusters))
