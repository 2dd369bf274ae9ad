"""References: vectors beyond the batch, such as a memory of past ones (Wang and others, 2020)."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bier_jax.core.pairs import Pairs, check_labels


class References(NamedTuple):
    """More images for a batch to be paired with. They are never anchors."""

    vectors: Array  # (K, D), like the outputs.
    labels: Array  # (K,)
    ids: Array  # (K,) which image each is, counting from 0. A negative id marks an empty row.


def empty_memory(size: int, width: int) -> References:
    """Room for `size` outputs. Until it is filled, it changes no loss."""
    return References(jnp.zeros((size, width)), jnp.zeros(size, int), jnp.full(size, -1, int))


def remember(memory: References, outputs: Array, labels: Array, *, ids: Array) -> References:
    """`memory` with a batch in place of its oldest rows. No gradient flows into the result.

    >>> memory = empty_memory(3, width=4)
    >>> remember(memory, jnp.ones((2, 4)), jnp.array([0, 0]), ids=jnp.array([7, 9])).ids.tolist()
    [-1, 7, 9]
    """
    batch = References(jax.lax.stop_gradient(outputs), labels, ids)
    _check_shapes(batch, memory.vectors.shape[1])
    return jax.tree.map(lambda old, new: jnp.concatenate([old, new])[len(new) :], memory, batch)


def check_references(references: References, width: int) -> Array:
    """Refuses references that do not fit outputs of `width`. See `check_labels` for the result."""
    _check_shapes(references, width)
    return check_labels(references.labels, len(references.vectors), None)


def with_references(pairs: Pairs, labels: Array, ids: Array, *, references: References) -> Pairs:
    """A batch's (N, N) `pairs`, with K more columns for the references.

    A reference of an image that is in the batch is left out. So no image is the positive of its
    own older vector, and a batch counts once even if it was remembered before its loss was taken.
    """
    used = (references.ids >= 0) & (ids[:, None] != references.ids).all(0)
    same = labels[:, None] == references.labels
    return Pairs(
        jnp.hstack([pairs.positive, used & same]), jnp.hstack([pairs.negative, used & ~same])
    )


def _check_shapes(references: References, width: int) -> None:
    rows, shapes = len(references.vectors), [np.shape(part) for part in references]
    if shapes != (wanted := [(rows, width), (rows,), (rows,)]):
        raise ValueError(f"Vectors, labels and ids must have the shapes {wanted}, not {shapes}.")
