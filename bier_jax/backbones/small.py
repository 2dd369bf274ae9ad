"""Small networks for training from scratch on small images."""

import flax.linen as nn
from jax import Array
from jax.typing import DTypeLike

from bier_jax.backbones.kernels.max_pool import max_pool
from bier_jax.backbones.layers import ConvNorm
from bier_jax.backbones.trunk import Trunk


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
        blocks = [self.block(i, _Stage, widths=w, shrink=i > 0) for i, w in enumerate(self.stages)]
        return self.chain(blocks, x, update_statistics)


class _GreyStem(nn.Module):
    dtype: DTypeLike

    @nn.compact
    def __call__(self, x: Array, update_statistics: bool) -> Array:
        return nn.relu(ConvNorm(32, 5, 2, self.dtype)(x.mean(-1, keepdims=True), update_statistics))


class DrawingNet(Trunk):
    """For line drawings. Its stem drops colour and strides, so finer images cost little more."""

    @nn.compact
    def __call__(self, x: Array, update_statistics: bool) -> list[Array]:
        blocks = [self.block(0, _GreyStem)]
        for index, widths in enumerate(((64, 64), (128, 128), (256,)), 1):
            blocks.append(self.block(index, _Stage, widths=widths, shrink=True))
        return self.chain(blocks, x, update_statistics)
