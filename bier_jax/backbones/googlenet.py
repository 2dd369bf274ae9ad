"""GoogLeNet (Szegedy et al., 2015) as torchvision builds it: batch normalised, 3x3 for 5x5."""

import flax.linen as nn
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from bier_jax.backbones.kernels.max_pool import max_pool
from bier_jax.backbones.layers import ConvNorm
from bier_jax.backbones.trunk import Trunk

# Widths of the 1x1 branch, both layers of each 3x3 branch, and the projection after pooling.
_INCEPTIONS = (
    {"a": (64, 96, 128, 16, 32, 32), "b": (128, 128, 192, 32, 96, 64)},
    {
        "a": (192, 96, 208, 16, 48, 64),
        "b": (160, 112, 224, 24, 64, 64),
        "c": (128, 128, 256, 24, 64, 64),
        "d": (112, 144, 288, 32, 64, 64),
        "e": (256, 160, 320, 32, 128, 128),
    },
    {"a": (256, 160, 320, 32, 128, 128), "b": (384, 192, 384, 48, 128, 128)},
)


def _halve(x: Array, window: int = 3) -> Array:
    # Padding the far sides alone is PyTorch's `ceil_mode`.
    return max_pool(x, window, 2, (0, 1))


class _Block(nn.Module):
    dtype: DTypeLike

    @nn.nowrap
    def conv(
        self, name: str, x: Array, update: bool, features: int, size: int, stride: int = 1
    ) -> Array:
        layer = ConvNorm(features, size, stride, self.dtype, epsilon=1e-3, name=name)
        return nn.relu(layer(x, update))


class Stem(_Block):
    @nn.compact
    def __call__(self, x: Array, update_statistics: bool) -> Array:
        return _halve(self.conv("conv1", x, update_statistics, 64, 7, stride=2))


class Widen(_Block):
    @nn.compact
    def __call__(self, x: Array, update_statistics: bool) -> Array:
        x = self.conv("conv2", x, update_statistics, 64, 1)
        return self.conv("conv3", x, update_statistics, 192, 3)


class Inception(_Block):
    widths: tuple[int, ...]

    @nn.compact
    def __call__(self, x: Array, update: bool) -> Array:
        direct, reduce2, expand2, reduce3, expand3, pooled = self.widths
        first = self.conv("branch1", x, update, direct, 1)
        second = self.conv("branch2_0", x, update, reduce2, 1)
        second = self.conv("branch2_1", second, update, expand2, 3)
        third = self.conv("branch3_0", x, update, reduce3, 1)
        third = self.conv("branch3_1", third, update, expand3, 3)
        fourth = self.conv("branch4_1", max_pool(x, 3, 1, 1), update, pooled, 1)
        return jnp.concatenate([first, second, third, fourth], axis=-1)


class Stage(_Block):
    index: int

    @nn.compact
    def __call__(self, x: Array, update_statistics: bool) -> Array:
        x = _halve(x, window=2 if self.index == 2 else 3)
        for letter, widths in _INCEPTIONS[self.index].items():
            x = Inception(self.dtype, widths, name=f"inception_{letter}")(x, update_statistics)
        return x


class GoogLeNet(Trunk):
    """Blocks 0 and 1 are the first convolutions, and blocks 2 to 4 are Inception stages 3 to 5."""

    @nn.compact
    def __call__(self, x: Array, update_statistics: bool) -> list[Array]:
        blocks = [self.block(0, Stem), self.block(1, Widen)]
        blocks += [self.block(index + 2, Stage, index=index) for index in range(3)]
        return self.chain(blocks, x, update_statistics)
