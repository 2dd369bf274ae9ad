"""Scores a split's tasks, and whole sets of vectors, with each learner's figures."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from bier_jax.errors import UserError
from bier_jax.metrics.diagnostics import correlations, learner_metrics
from bier_jax.metrics.embeddings import Embeddings
from bier_jax.metrics.expansion import reranked
from bier_jax.metrics.identification import identified
from bier_jax.metrics.retrieval import task_metrics
from bier_jax.metrics.task import make_task

Metrics = dict[str, Any]


class Task(Protocol):
    """Rows of some records. With no gallery, each query is ranked against the other queries."""

    @property
    def queries(self) -> np.ndarray: ...

    @property
    def gallery(self) -> np.ndarray | None: ...


def sides(task: Task, rows: np.ndarray, found: Embeddings) -> tuple[Embeddings, Embeddings | None]:
    """The task's queries and gallery, out of the vectors `found` for the sorted `rows`."""

    def pick(wanted: np.ndarray) -> Embeddings:
        return found.take(np.searchsorted(rows, wanted))

    return pick(task.queries), None if task.gallery is None else pick(task.gallery)


def score(
    queries: Embeddings,
    gallery: Embeddings | None,
    *,
    per_learner: bool = False,
    rerank: bool = False,
    identify: bool = False,
    **options: Any,
) -> Metrics:
    """Retrieval metrics; `options` are those of `retrieval_metrics`.

    `rerank` changes only the ensemble's ranking. `identify` adds the shares that are identified.
    """
    if gallery is not None:
        check_same_model(queries.model_id, gallery.model_id)
    task = make_task(queries, gallery)
    if task.gallery_classes[0] == task.gallery_classes[-1]:
        raise UserError("All that is searched is of one class, so any vectors would score 100%.")
    metrics: Metrics = task_metrics(task, **options)
    if rerank:
        options.pop("nmi", None)
        metrics |= task_metrics(reranked(task), **options) | {"reranked": True}
    if identify:
        metrics |= identified(task)
    if per_learner and queries.group_sizes:
        # Without `ks` holding 1, the ensemble's Recall@1 is not known yet.
        ensemble = metrics if "recall@1" in metrics and not rerank else None
        metrics |= learner_metrics(task, queries.group_sizes, ensemble=ensemble)
        metrics |= correlations(queries.vectors, queries.group_sizes)
        metrics["group_sizes"] = list(queries.group_sizes)
    return metrics


def score_tests(
    tests: Mapping[str, Sequence[Task]],
    rows: np.ndarray,
    found: Embeddings,
    *,
    per_learner: bool = False,
    **options: Any,
) -> Metrics:
    """The first protocol's metrics, with every protocol's under `protocols` if there are more."""
    protocols: dict[str, Metrics] = {}
    for name, draws in tests.items():
        first = score(*sides(draws[0], rows, found), per_learner=per_learner, **options)
        others = [score(*sides(task, rows, found), **options) for task in draws[1:]]
        averaged = [key for key in (others[0] if others else ()) if _is_number(first[key])]
        means = {key: float(np.mean([m[key] for m in (first, *others)])) for key in averaged}
        protocols[name], per_learner = first | means, False
    name, headline = next(iter(protocols.items()))
    return headline | ({"headline": name, "protocols": protocols} if len(protocols) > 1 else {})


def _is_number(value: Any) -> bool:
    return value is not None and not isinstance(value, bool)


def check_same_model(queries: str | None, gallery: str | None) -> None:
    if queries and gallery and queries != gallery:
        raise UserError(
            f"The gallery was made by model {gallery} and the queries by model {queries}, so their "
            "scores would mean nothing. Embed both with the same model and number of learners."
        )


def first_learners(found: Embeddings, learners: int | None) -> Embeddings:
    """The shorter vectors that the first `learners` give."""
    if learners is None:
        return found
    if not found.group_sizes:
        raise UserError("These embeddings do not say where their learners end, so none can be cut.")
    groups, model_id = keep_learners(found.group_sizes, found.model_id or "", learners)
    vectors = found.vectors[:, : sum(groups)]
    return dataclasses.replace(
        found, vectors=vectors, model_id=model_id or None, group_sizes=groups
    )


def keep_learners(
    group_sizes: Sequence[int], model_id: str, learners: int | None
) -> tuple[tuple[int, ...], str]:
    """The first learners' sizes, and an id that tells their vectors from the whole model's."""
    if learners is None or learners == len(group_sizes):
        return tuple(group_sizes), model_id
    if not 1 <= learners <= len(group_sizes):
        raise UserError(f"There are {len(group_sizes)} learner(s), so {learners} cannot be kept.")
    return tuple(group_sizes[:learners]), f"{model_id.partition('+')[0]}+{learners}"
