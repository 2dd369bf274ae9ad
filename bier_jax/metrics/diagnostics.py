"""What each learner adds to the ensemble, and how alike the learners are."""

import itertools
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike

from bier_jax.errors import UserError
from bier_jax.metrics.inputs import as_vectors, normalised
from bier_jax.metrics.retrieval import task_metrics
from bier_jax.metrics.task import Task

_SAMPLED_VECTORS = 512
_CHUNK_ROWS = 4096


def learner_metrics(
    task: Task, group_sizes: Sequence[int], *, ensemble: Mapping[str, float] | None = None
) -> dict[str, list[float]]:
    """Recall@1 of each learner alone, and Recall@1 and MAP@R of the first 1..M together.

    `ensemble` is the metrics of the whole vectors, if known; it spares the widest pass.
    """

    def score(columns: slice) -> Mapping[str, float]:
        return task_metrics(task.on_columns(columns), ks=(1,))

    groups = _group_columns(group_sizes, task.given_queries.shape[1])
    prefixes = [score(slice(group.stop)) for group in groups[:-1]]
    prefixes.append(ensemble or score(slice(None)))
    learners = [prefixes[0], *map(score, groups[1:])]
    return {
        "learner_recall@1": [learner["recall@1"] for learner in learners],
        "prefix_recall@1": [prefix["recall@1"] for prefix in prefixes],
        "prefix_map@r": [prefix["map@r"] for prefix in prefixes],
    }


def correlations(vectors: ArrayLike, group_sizes: Sequence[int]) -> dict[str, float | None]:
    """How much the embedding repeats itself; None where there is nothing to compare.

    Returns:
        `learner_correlation`, the mean absolute Pearson correlation between dimensions of
        different learners; `dimension_correlation`, the same between all distinct dimensions;
        `score_correlation`, the mean correlation between two learners' scores of the same pairs,
        over a fixed sample of pairs.
    """
    vectors = as_vectors(vectors, "embeddings")
    groups = _group_columns(group_sizes, vectors.shape[1])
    strength = np.abs(correlation_matrix(vectors))
    learner_of = np.repeat(np.arange(len(groups)), group_sizes)
    return {
        "learner_correlation": _mean(strength[learner_of[:, None] != learner_of]),
        "dimension_correlation": _mean(strength[~np.eye(len(strength), dtype=bool)]),
        "score_correlation": _score_correlation(vectors, groups),
    }


def correlation_matrix(vectors: ArrayLike) -> np.ndarray:
    """The (D, D) Pearson correlations. A constant dimension has 0 with every other."""
    vectors = as_vectors(vectors, "embeddings")
    mean = vectors.mean(axis=0, dtype=np.float64)
    spread = vectors.max(axis=0).astype(np.float64) - vectors.min(axis=0)
    scale = np.divide(1, spread, out=np.zeros_like(mean), where=spread > 0)
    covariance = np.zeros((len(mean), len(mean)))
    for start in range(0, len(vectors), _CHUNK_ROWS):
        centred = ((vectors[start : start + _CHUNK_ROWS] - mean) * scale).astype(np.float32)
        covariance += centred.T @ centred
    deviation = np.where(spread > 0, np.sqrt(covariance.diagonal()), 1)
    matrix = np.clip(covariance / deviation / deviation[:, None], -1, 1)
    np.fill_diagonal(matrix, 1)
    return matrix


def _score_correlation(vectors: np.ndarray, groups: Sequence[slice]) -> float | None:
    if len(groups) == 1 or len(vectors) == 1:
        return None
    sample = np.random.default_rng(0).permutation(len(vectors))[:_SAMPLED_VECTORS]
    pairs = np.triu_indices(len(sample), 1)
    outputs = (normalised(vectors[:, group], "embeddings", rows=sample) for group in groups)
    scores = np.stack([(output @ output.T)[pairs] for output in outputs])
    return _mean(correlation_matrix(scores.T)[np.triu_indices(len(groups), 1)])


def _group_columns(group_sizes: Sequence[int], width: int) -> list[slice]:
    if sum(group_sizes) != width or min(group_sizes) < 1:
        raise UserError(
            f"The group sizes {list(group_sizes)} must be positive and add up to the width {width}."
        )
    edges = itertools.accumulate(group_sizes, initial=0)
    return [slice(start, stop) for start, stop in itertools.pairwise(edges)]


def _mean(values: np.ndarray) -> float | None:
    return float(values.mean()) if values.size else None
