"""Cosine similarity, and the ensemble of learners (Opitz and others, arXiv 1801.04815)."""

import itertools
from collections.abc import Sequence

import chex
import jax
import jax.numpy as jnp
from jax import Array

WEIGHTINGS = {"score": 0.5, "paper": 1.0}  # The power of alpha_m that scales learner m.


def l2_normalize(vectors: Array) -> Array:
    """Unit vectors along the last axis, in float32. A zero vector stays zero, with no gradient."""
    vectors = jnp.asarray(vectors, jnp.float32)
    squared = jnp.sum(vectors * vectors, axis=-1, keepdims=True)
    nonzero = squared > 1e-24
    return vectors * jnp.where(nonzero, jax.lax.rsqrt(jnp.where(nonzero, squared, 1.0)), 0.0)


def cosine_similarity(vectors: Array, others: Array | None = None) -> Array:
    """The (N, K) cosines between `vectors` (N, D) and `others` (K, D; by default themselves).

    >>> cosine_similarity(jnp.array([[2.0, 0.0], [0.0, 4.0]])).tolist()
    [[1.0, 0.0], [0.0, 1.0]]
    """
    chex.assert_rank(vectors, 2)
    left = l2_normalize(vectors)
    right = left if others is None else l2_normalize(others)
    # Accelerators round float32 products by default, which reorders close scores.
    return jnp.matmul(left, right.T, precision=jax.lax.Precision.HIGHEST)


def learner_weights(learners: int) -> tuple[float, ...]:
    """`alpha_m = 2m / (M (M + 1))`: each learner's share of the ensemble's score.

    >>> learner_weights(4)
    (0.1, 0.2, 0.3, 0.4)
    """
    return tuple(2 * m / (learners * (learners + 1)) for m in range(1, learners + 1))


def derive_group_sizes(width: int, learners: int) -> tuple[int, ...]:
    """Cuts `width` dimensions among the learners, about in proportion to their weights.

    Wide groups are multiples of 32, which suits matrix units and gives the paper's sizes:

    >>> derive_group_sizes(512, 3)
    (96, 160, 256)
    """
    if not 1 <= learners <= width:
        raise ValueError(f"{width} dimensions cannot be cut into {learners} learners.")
    shares = learner_weights(learners)
    unit = 32 if shares[0] * width >= 64 else 1
    ends = [0]
    for share in itertools.accumulate(shares[:-1]):
        ends.append(max(ends[-1] + 1, round(share * width / unit) * unit))
    return tuple(end - start for start, end in itertools.pairwise([*ends, width]))


def split_groups(outputs: Array, group_sizes: Sequence[int]) -> list[Array]:
    """Each learner's own slice of the last axis."""
    chex.assert_axis_dimension(outputs, -1, sum(group_sizes))
    return jnp.split(outputs, list(itertools.accumulate(group_sizes))[:-1], axis=-1)


def learner_scores(
    outputs: Array, others: Array | None = None, *, group_sizes: Sequence[int]
) -> list[Array]:
    """`s_m` for each learner: the cosines within its group."""
    groups = split_groups(outputs, group_sizes)
    if others is None:
        return [cosine_similarity(group) for group in groups]
    return list(map(cosine_similarity, groups, split_groups(others, group_sizes)))


def running_score(scores: Sequence[Array]) -> Array:
    """`S_m = (1 - eta_m) S_(m-1) + eta_m s_m` with `eta_m = 2 / (m + 1)`, after all `scores`."""
    running = scores[0]
    for m, score in enumerate(scores[1:], start=2):
        eta = 2 / (m + 1)
        running = (1 - eta) * running + eta * score
    return running


def ensemble_score(outputs: Array, *, group_sizes: Sequence[int]) -> Array:
    """`F = sum_m alpha_m s_m` for every pair of `outputs` (N, D)."""
    return running_score(learner_scores(outputs, group_sizes=group_sizes))


def ensemble_embedding(
    outputs: Array, *, group_sizes: Sequence[int], weighting: str = "score"
) -> Array:
    """The test-time vectors: each group normalised, scaled and concatenated.

    `"score"` scales by `sqrt(alpha_m)`, which gives unit vectors whose dot product is `F`.
    `"paper"` scales by `alpha_m`, which weighs the learners' scores by `alpha_m ** 2`.
    """
    groups = split_groups(outputs, group_sizes)
    scales = [alpha ** WEIGHTINGS[weighting] for alpha in learner_weights(len(groups))]
    scaled = [scale * l2_normalize(group) for scale, group in zip(scales, groups, strict=True)]
    return jnp.concatenate(scaled, axis=-1)
