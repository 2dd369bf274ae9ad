"""A small network for training from scratch on small images."""

import flax.linen as nn
from jax import Array
from jax.typing import DTypeLike

from bier_jax.models.layers import ConvNorm
from bier_jax.models.max_pool import max_pool
from bier_jax.models.trunk import Trunk

# One more late convolution than the default, paid for by a narrower first one.
DEEP_STAGES = ((16,), (64,), (96, 96), (192, 192))


class _Stage(nn.Module):
    widths: tuple[int, ...]
    shrink: bool
    dtype: DTypeLike

    @nn.compact
    def __call__(self, x: Array, update_statistics: bool) -> Array:
        if self.shrink:
            x = max_pool(x, 2, 2, 0)
        for width in self.widths:
            x = nn.relu(ConvNorm(width, 3, dtype=self.dtype)(x, update_statistics))
        return x


class SmallNet(Trunk):
    """3x3 convolutions in four blocks. Most lie in the late ones, where they cost least."""

    stages: tuple[tuple[int, ...], ...] = ((32,), (64,), (96, 96), (192,))

    @nn.compact
    def __call__(self, x: Array, update_statistics: bool) -> list[Array]:
        blocks = [self.block(i, _Stage, widths, i > 0) for i, widths in enumerate(self.stages)]
        return self.chain(blocks, x, update_statistics)
