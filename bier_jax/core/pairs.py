"""Which entries of a score matrix are positive and negative pairs, and what each weighs."""

import functools
from collections.abc import Callable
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


def batch_pairs(labels: Array, ids: Array) -> Pairs:
    """All pairs within a batch. An image is never its own positive: `ids` say which each is."""
    same = jnp.asarray(labels[:, None] == labels[None, :])
    return Pairs(same & (ids[:, None] != ids[None, :]), ~same)


def proxy_pairs(labels: Array, classes: int) -> Pairs:
    """Each image against each class's proxy. `labels` count from 0."""
    own = labels[:, None] == jnp.arange(classes)
    return Pairs(own, ~own)


def check_labels(labels: Array, images: int, classes: int | None, *, noun: str = "label") -> Array:
    """Refuses labels that do not name each image's class, or count from 0 to below `classes`.

    Traced values cannot be refused, so the result says whether they are valid.
    """
    if (shape := np.shape(labels)) != (images,):
        raise ValueError(f"{images} outputs need {noun}s of shape ({images},), not {shape}.")
    traced = isinstance(labels, jax.core.Tracer)
    values: Any = labels if traced else np.asarray(labels)
    if classes is None:
        valid, wanted = values == values, "a class"
    else:
        numbers = values * 1.0  # A narrow integer type may not hold `classes`.
        valid = (numbers >= 0) & (numbers < float(classes)) & (numbers % 1 == 0)
        wanted = f"a whole number from 0 to {classes - 1}"
    if not traced and not valid.all():
        raise ValueError(f"Each {noun} must be {wanted}, not {values[~valid][0]}.")
    return valid.all()


def count(mask: Array, axis: int | None = None) -> Array:
    """How many entries are set, but at least 1, so that the mean of nothing is 0."""
    return jnp.maximum(jnp.sum(mask, axis, dtype=jnp.float32), 1.0)


def masked_mean(values: Array, mask: Array) -> Array:
    return jnp.sum(jnp.where(mask, values, 0.0)) / count(mask)


Pick = Callable[[Any], Array]  # From a matrix shaped like the scores to one entry a row, (N, 1).


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def sum_over_positives(
    term: Callable[[Array, Array, Pairs, Pick], Array], scores: Array, pairs: Pairs
) -> Array:
    """The sum over positive pairs of a term that sets each against the rest of its row.

    `term(scores, positive_score, pairs, pick)` gives the (N, 1) terms of one positive in each row:
    the one that `pick` reads from a matrix, and whose score is `positive_score`. A loop takes the
    rows' positives in turn and adds up the gradient as it goes, so no batch-cubed array is built.
    """
    return _sum_and_slope(term, scores, pairs)[0]


@sum_over_positives.defjvp
def _sum_and_change(term: Callable[..., Array], values: Any, changes: Any) -> tuple[Array, Array]:
    total, slope = _sum_and_slope(term, *values)
    return total, jnp.sum(slope * changes[0])


def _sum_and_slope(term: Callable[..., Array], scores: Array, pairs: Pairs) -> tuple[Array, Array]:
    pairs = pairs._replace(weights=jnp.broadcast_to(pairs.weights, scores.shape))
    columns = jnp.arange(scores.shape[1])

    def add_next_positive(_: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
        last, total, slope = state
        left = pairs.positive & (columns > last)
        chosen = jnp.min(jnp.where(left, columns, len(columns)), axis=1, keepdims=True)

        def pick(matrix: Array) -> Array:
            return jnp.take_along_axis(matrix, chosen, axis=1, mode="clip")

        terms, pull_back = jax.vjp(lambda s, p: term(s, p, pairs, pick), scores, pick(scores))
        found = (chosen < len(columns)).astype(terms.dtype)
        by_row, by_positive = pull_back(found)
        slope += by_row + jnp.where(columns == chosen, by_positive, 0.0)
        return chosen, total + found * terms, slope

    rows = (len(scores), 1)
    start = jnp.full(rows, -1), jnp.zeros(rows, scores.dtype), jnp.zeros_like(scores)
    _, total, slope = jax.lax.fori_loop(0, pairs.positive.sum(1).max(), add_next_positive, start)
    return total.sum(), slope
