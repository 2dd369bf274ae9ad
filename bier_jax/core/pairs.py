"""Which entries of a score matrix are positive and negative pairs, and what each weighs."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array


class Pairs(NamedTuple):
    """Masks and weights, each shaped like the scores."""

    positive: Array
    negative: Array
    weights: Array | float = 1.0
    running: Array | None = None  # If given, only triplets that these scores get wrong count.


def batch_pairs(labels: Array) -> Pairs:
    """All pairs within a batch. An image is never its own positive."""
    same = labels[:, None] == labels[None, :]
    return Pairs(same & ~jnp.eye(len(labels), dtype=bool), ~same)


def proxy_pairs(labels: Array, classes: int) -> Pairs:
    """Each image against each class's proxy. `labels` count from 0."""
    own = labels[:, None] == jnp.arange(classes)
    return Pairs(own, ~own)


def check_labels(labels: Array, images: int, classes: int | None) -> Array:
    """Refuses labels that do not name each image's class, or one of `classes` proxies.

    Traced values cannot be refused, so the result says whether they are valid.
    """
    if (shape := np.shape(labels)) != (images,):
        raise ValueError(f"{images} outputs need labels of shape ({images},), not {shape}.")
    traced = isinstance(labels, jax.core.Tracer)
    values: Any = labels if traced else np.asarray(labels)
    if classes is None:
        valid, wanted = values == values, "a class"
    else:
        numbers = values * 1.0  # A narrow integer type may not hold `classes`.
        valid = (numbers >= 0) & (numbers < classes) & (numbers % 1 == 0)
        wanted = f"a whole number from 0 to {classes - 1}, the row of its proxy"
    if not traced and not valid.all():
        raise ValueError(f"Each label must be {wanted}, not {values[~valid][0]}.")
    return valid.all()


def count(mask: Array) -> Array:
    """How many entries are set, but at least 1, so that the mean of nothing is 0."""
    return jnp.maximum(jnp.sum(mask, dtype=jnp.float32), 1.0)


def masked_mean(values: Array, mask: Array) -> Array:
    return jnp.sum(jnp.where(mask, values, 0.0)) / count(mask)
