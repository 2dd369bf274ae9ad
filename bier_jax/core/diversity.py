"""The losses that push learners apart (Opitz and others, arXiv 1801.04815).

The formulas sum over dimensions, output units and pairs of learners. With `average=True` each
of those sums is a mean, so that one coefficient suits any width and number of learners.
"""

import itertools
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
from jax import Array

from bier_jax.core.reversal import reverse_gradient
from bier_jax.core.similarity import split_groups

# `w1`, `b1`, `w2` and `b2` for each pair of learners i < j, in the order (1, 2), (1, 3), (2, 3).
Regressors = Sequence[Mapping[str, Array]]


def _reduce(values: Array | Sequence[Array], average: bool) -> Array:
    values = jnp.asarray(values, jnp.float32)
    return values.sum(-1) / (max(values.shape[-1], 1) if average else 1)


def unit_norm_penalty(matrix: Array, *, average: bool = False) -> Array:
    """`sum_k (a_k . a_k - 1)^2` over the columns of an (inputs, outputs) matrix."""
    return _reduce((jnp.sum(matrix * matrix, axis=0) - 1) ** 2, average)


def activation_suppression(
    outputs: Array, *, group_sizes: Sequence[int], average: bool = False
) -> Array:
    """The batch mean of `sum_(i<j) |f_i|^2 |f_j|^2`."""
    energies = [_reduce(f * f, average) for f in split_groups(outputs, group_sizes)]
    return _reduce([jnp.mean(a * b) for a, b in itertools.combinations(energies, 2)], average)


def activation_loss(
    features: Array,
    kernel: Array,
    *,
    group_sizes: Sequence[int],
    lambda_w: float = 100.0,
    average: bool = False,
) -> Array:
    """Suppression plus `lambda_w penalty(W)`. The gradient reaches `kernel`, not `features`."""
    outputs = jax.lax.stop_gradient(features) @ kernel
    suppression = activation_suppression(outputs, group_sizes=group_sizes, average=average)
    return suppression + lambda_w * unit_norm_penalty(kernel, average=average)


def init_regressors(key: Array, *, group_sizes: Sequence[int], hidden: int = 512) -> Regressors:
    """Random regressors at the minimum of their penalty: unit columns and no bias."""

    def unit_columns(index: int, shape: tuple[int, int]) -> Array:
        matrix = jax.random.normal(jax.random.fold_in(key, index), shape)
        return matrix / jnp.linalg.norm(matrix, axis=0)

    return [
        {
            "w1": unit_columns(2 * index, (source, hidden)),
            "b1": jnp.zeros(hidden),
            "w2": unit_columns(2 * index + 1, (hidden, target)),
            "b2": jnp.zeros(target),
        }
        for index, (target, source) in enumerate(itertools.combinations(group_sizes, 2))
    ]


def adversarial_similarity(
    outputs: Array, regressors: Regressors, *, group_sizes: Sequence[int], average: bool = False
) -> Array:
    """The batch mean of `sum_(i<j) L_sim`, with `L_sim = sum_k (f_i g(f_j))_k^2 / d_j`."""
    learner_pairs = itertools.combinations(split_groups(outputs, group_sizes), 2)
    similarities = []
    for (target, source), g in zip(learner_pairs, regressors, strict=True):
        mapped = jax.nn.relu(source @ g["w1"] + g["b1"]) @ g["w2"] + g["b2"]
        width = (target if average else source).shape[-1]
        similarities.append(jnp.mean(jnp.sum((target * mapped) ** 2, axis=-1)) / width)
    return _reduce(similarities, average)


def regressor_penalty(regressors: Regressors, *, average: bool = False) -> Array:
    """The penalty of each regressor matrix, plus `max(0, b . b - 1)` for each bias."""
    penalties = [
        unit_norm_penalty(g["w1"], average=average)
        + unit_norm_penalty(g["w2"], average=average)
        + sum(jax.nn.relu(jnp.sum(g[bias] ** 2) - 1) for bias in ("b1", "b2"))
        for g in regressors
    ]
    return _reduce(penalties, average)


def adversarial_loss(
    features: Array,
    kernel: Array,
    regressors: Regressors,
    *,
    group_sizes: Sequence[int],
    lambda_w: float = 100.0,
    average: bool = False,
) -> Array:
    """`-L_sim` through gradient reversal, plus `lambda_w` times the penalties.

    One minimiser makes the regressors raise `L_sim` and `kernel` lower it. No gradient reaches
    `features`.
    """
    outputs = reverse_gradient(jax.lax.stop_gradient(features) @ kernel)
    similarity = adversarial_similarity(
        outputs, regressors, group_sizes=group_sizes, average=average
    )
    penalty = unit_norm_penalty(kernel, average=average)
    return lambda_w * (penalty + regressor_penalty(regressors, average=average)) - similarity
