"""Which entries of a score matrix are positive and negative pairs, and what each weighs."""

from typing import NamedTuple

import chex
import jax.numpy as jnp
from jax import Array


class Pairs(NamedTuple):
    """Masks and weights, each shaped like the scores."""

    positive: Array
    negative: Array
    weights: Array | float = 1.0
    running: Array | None = None  # If given, only triplets that these scores get wrong count.


def batch_pairs(labels: Array) -> Pairs:
    """All pairs within a batch. An image is never its own positive."""
    chex.assert_rank(labels, 1)
    same = labels[:, None] == labels[None, :]
    return Pairs(same & ~jnp.eye(len(labels), dtype=bool), ~same)


def proxy_pairs(labels: Array, classes: int) -> Pairs:
    """Each image against each class's proxy. `labels` count from 0."""
    own = labels[:, None] == jnp.arange(classes)
    return Pairs(own, ~own)


def count(mask: Array, axis: int | None = None) -> Array:
    """How many entries are set, but at least 1, so that the mean of nothing is 0."""
    return jnp.maximum(jnp.sum(mask, axis, dtype=jnp.float32), 1.0)


def masked_mean(values: Array, mask: Array) -> Array:
    return jnp.sum(jnp.where(mask, values, 0.0)) / count(mask)
