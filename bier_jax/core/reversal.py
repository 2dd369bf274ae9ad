"""Gradient reversal (Ganin and Lempitsky, 2015)."""

import jax
from jax import Array


@jax.custom_vjp
def reverse_gradient(x: Array) -> Array:
    """The identity forward, and the negated cotangent backward.

    >>> float(jax.grad(lambda x: 3.0 * reverse_gradient(x))(1.0))
    -3.0
    """
    return x


reverse_gradient.defvjp(lambda x: (x, None), lambda _, cotangent: (-cotangent,))
