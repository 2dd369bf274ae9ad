"""How a transformer knows where a patch lies: learnt positions, resized, or rotary ones."""

import dataclasses

import jax.numpy as jnp
import numpy as np
from jax import Array


@dataclasses.dataclass(frozen=True)
class Rotation:
    """DINOv3's rotary positions: angles that grow with a patch's centre, from -1 to 1."""

    base: float
    grid: tuple[int, int]
    prefix: int  # The tokens before the patches. They are not turned, and nor is padding.

    def __call__(self, x: Array) -> Array:
        """Turns (batch, tokens, heads, head width) queries or keys."""
        _, tokens, _, width = x.shape
        centres = [(2 * np.arange(count) + 1) / count - 1 for count in self.grid]
        places = np.stack(np.meshgrid(*centres, indexing="ij"), axis=-1).reshape(-1, 2, 1)
        angles = 2 * np.pi * places / self.base ** (np.arange(width // 4) / (width // 4))
        angles = np.pad(angles.reshape(-1, 1, width // 2), ((self.prefix, tokens), (0, 0), (0, 0)))
        cos, sin = (wave(angles[:tokens]).astype(np.float32) for wave in (np.cos, np.sin))
        a, b = jnp.split(x, 2, axis=-1)
        return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1).astype(x.dtype)


def resize_positions(positions: np.ndarray, grid: tuple[int, int], antialias: bool) -> np.ndarray:
    """(rows, columns, width) position embeddings for another `grid`, one patch in each row."""
    matrix = _antialiased_matrix if antialias else _bicubic_matrix
    down, across = map(matrix, positions.shape[:2], grid)
    resized = np.einsum("ia,abc,jb->ijc", down, positions, across, optimize=True)
    return resized.reshape(-1, positions.shape[2])


def _keys_kernel(distance: np.ndarray, a: float) -> np.ndarray:
    near = np.polyval([a + 2, -(a + 3), 0, 1], distance)
    far = np.polyval([a, -5 * a, 8 * a, -4 * a], distance)
    return np.select([distance <= 1, distance < 2], [near, far])


def _bicubic_matrix(old: int, new: int) -> np.ndarray:
    """PyTorch's bicubic resize along one axis, with edges repeated.

    `jax.image.resize` has a = -0.5, which changes DINOv2's features by about 1%.
    """
    centres = (np.arange(new)[:, None] + 0.5) * old / new - 0.5
    taps = np.floor(centres).astype(int) + np.arange(-1, 3)
    weights = _keys_kernel(np.abs(taps - centres), a=-0.75)
    return np.einsum("nt,nto->no", weights, np.eye(old)[taps.clip(0, old - 1)])


def _antialiased_matrix(old: int, new: int) -> np.ndarray:
    """With `antialias`, PyTorch's kernel is Pillow's: it widens to shrink, and stops at edges."""
    centres = (np.arange(new)[:, None] + 0.5) * old / new - 0.5
    weights = _keys_kernel(np.abs(np.arange(old) - centres) / max(old / new, 1), a=-0.5)
    return weights / weights.sum(1, keepdims=True)
