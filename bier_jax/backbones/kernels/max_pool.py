"""Max pooling, with a faster gradient than XLA's select-and-scatter."""

import functools
import itertools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from bier_jax.backbones.kernels.target import target_platform

Sides = tuple[int, int]


def max_pool(x: Array, window: int, stride: int, padding: int | Sides) -> Array:
    """The maximum over square windows. `padding` is for both sides, or (before, after)."""
    sides = (padding, padding) if isinstance(padding, int) else padding
    if target_platform(x) in ("cpu", "gpu"):
        return _max_of_slices(x, x.shape[1:3], window, stride, sides)
    return nn.max_pool(x, (window, window), (stride, stride), (sides, sides))


def _taps(x: Array, window: int, stride: int, sides: Sides) -> list[Array]:
    """For each place in the window, row by row, the value there in every window."""
    x = jnp.pad(x, ((0, 0), sides, sides, (0, 0)), constant_values=-np.inf)
    rows, columns = x.shape[1] - window + 1, x.shape[2] - window + 1
    return [
        lax.slice(
            x, (0, i, j, 0), (len(x), i + rows, j + columns, x.shape[3]), (1, stride, stride, 1)
        )
        for i, j in itertools.product(range(window), repeat=2)
    ]


@functools.partial(jax.custom_vjp, nondiff_argnums=(1, 2, 3, 4))
def _max_of_slices(x: Array, size: Sides, window: int, stride: int, sides: Sides) -> Array:
    return functools.reduce(jnp.maximum, _taps(x, window, stride, sides))


def _forward(x: Array, size: Sides, window: int, stride: int, sides: Sides) -> tuple[Array, Array]:
    """Keeps only the place of each window's first maximum, in one byte."""
    taps = _taps(x, window, stride, sides)
    y = functools.reduce(jnp.maximum, taps)
    winner = jnp.zeros(y.shape, jnp.int8)
    for place in reversed(range(len(taps))):
        winner = jnp.where(taps[place] == y, np.int8(place), winner)
    return y, winner


def _backward(
    size: Sides, window: int, stride: int, sides: Sides, winner: Array, dy: Array
) -> tuple[Array]:
    form = scatter_to_winners if target_platform(dy) == "cpu" else collect_from_windows
    return (form(size, window, stride, sides, winner, dy),)


_max_of_slices.defvjp(_forward, _backward)


def scatter_to_winners(
    size: Sides, window: int, stride: int, sides: Sides, winner: Array, dy: Array
) -> Array:
    """Adds each window's gradient to its winner, which one core does fastest."""
    batch, rows, columns, channels = dy.shape
    image, i, j, channel = np.ogrid[:batch, :rows, :columns, :channels]
    down = lax.div(winner.astype(jnp.int32), np.int32(window))
    across = winner - down * window
    row = image * size[0] + i * stride - sides[0] + down
    places = (row * size[1] + j * stride - sides[0] + across) * channels + channel
    dx = jnp.zeros(batch * size[0] * size[1] * channels, dy.dtype)
    return dx.at[places.ravel()].add(dy.ravel()).reshape(batch, *size, channels)


def collect_from_windows(
    size: Sides, window: int, stride: int, sides: Sides, winner: Array, dy: Array
) -> Array:
    """Each cell of stride x stride pixels reads the few windows that cover it: no atomics."""
    batch, rows, columns, channels = dy.shape
    cell_rows, cell_columns = (-(-(length + sum(sides)) // stride) for length in size)
    dx = jnp.zeros((batch, cell_rows, stride, cell_columns, stride, channels), dy.dtype)
    for down, across in itertools.product(range(-(-window // stride)), repeat=2):
        i, j = np.ogrid[
            down * stride : (down + 1) * stride, across * stride : (across + 1) * stride
        ]
        places = np.where((i < window) & (j < window), i * window + j, -1).astype(np.int8)
        shift = ((0, 0), (down, cell_rows - rows - down), (across, cell_columns - columns - across))
        won, gradient = (jnp.pad(a, (*shift, (0, 0)))[:, :, None, :, None] for a in (winner, dy))
        dx += jnp.where(won == places[:, None, :, None], gradient, 0)
    dx = dx.reshape(batch, cell_rows * stride, cell_columns * stride, channels)
    return dx[:, sides[0] : sides[0] + size[0], sides[0] : sides[0] + size[1]]
