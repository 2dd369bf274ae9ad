"""3x3 convolution with a quarter of the multiplications: F(4x4, 3x3) of Lavin and Gray (2016).

Each 6x6 tile d gives the 4x4 outputs A^T [(G k G^T) * (B^T d B)] A. Summed over channels, the
product in the middle is 36 matrix products, and so are its two gradients.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

TILE = 4
_B_T = (
    (4, 0, -5, 0, 1, 0),
    (0, -4, -4, 1, 1, 0),
    (0, 4, -4, -1, 1, 0),
    (0, -2, -1, 2, 1, 0),
    (0, 2, -1, -2, 1, 0),
    (0, 4, 0, -5, 0, 1),
)
_G = np.array([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]) / 24
_A_T = np.array(
    [[1, 1, 1, 1, 1, 0], [0, 1, -1, 2, -2, 0], [0, 1, 1, 4, 4, 0], [0, 1, -1, 8, -8, 1]]
)


def _transform_tiles(x: Array, axis: int) -> Array:
    """Applies B^T to overlapping tiles. The axes (tiles + 1, 4) at `axis` become (tiles,)."""
    tiles = x.shape[axis] - 1
    taps = [
        lax.index_in_dim(lax.slice_in_dim(x, tile, tile + tiles, axis=axis), tap, axis + 1, False)
        for tile, tap in (divmod(index, TILE) for index in range(6))
    ]
    rows = [sum(w * tap for w, tap in zip(row, taps, strict=True) if w) for row in _B_T]
    return jnp.stack(rows)


def _on_both_axes(matrix: np.ndarray, x: Array) -> Array:
    both = jnp.asarray(np.kron(matrix, matrix), jnp.float32)
    return both @ x.reshape(both.shape[1], -1)


@jax.jit
def winograd_convolve(x: Array, kernel: Array) -> Array:
    """Convolves float32 NHWC `x` with a 3x3 HWIO `kernel`, at stride 1 with padding 1."""
    batch, height, width, channels = x.shape
    rows, columns = -(-height // TILE), -(-width // TILE)
    below, right = (rows + 1) * TILE - height - 1, (columns + 1) * TILE - width - 1
    x = jnp.pad(x, ((0, 0), (1, below), (1, right), (0, 0)))
    x = x.reshape(batch, rows + 1, TILE, columns + 1, TILE, channels)
    tiles = _transform_tiles(_transform_tiles(x, axis=3), axis=2).reshape(36, -1, channels)
    products = tiles @ _on_both_axes(_G, kernel).reshape(36, channels, -1)
    y = _on_both_axes(_A_T, products).reshape(-1, kernel.shape[-1])
    # A gather puts the pixels in order, since XLA would fuse a transpose into a scalar loop.
    image, i, j = np.ogrid[:batch, :height, :width]
    place = (i % TILE) * TILE + j % TILE
    pixels = ((place * batch + image) * rows + i // TILE) * columns + j // TILE
    return y.at[pixels].get(mode="promise_in_bounds", unique_indices=True)
