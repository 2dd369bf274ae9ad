"""ResNet (He et al., 2016), with the stride in the 3x3 convolution as in torchvision and timm."""

import flax.linen as nn
from jax import Array
from jax.typing import DTypeLike

from bier_jax.backbones.kernels.max_pool import max_pool
from bier_jax.backbones.layers import ConvNorm
from bier_jax.backbones.trunk import Trunk, inherit


class Stem(nn.Module):
    width: int
    dtype: DTypeLike

    @nn.compact
    def __call__(self, x: Array, update_statistics: bool) -> Array:
        x = ConvNorm(self.width, 7, 2, self.dtype, name="conv1")(x, update_statistics)
        # ReLU commutes with the maximum, and has a quarter of the work after it.
        return nn.relu(max_pool(x, 3, 2, 1))


class ResidualUnit(nn.Module):
    width: int
    stride: int
    expansion: int  # Of a bottleneck. With 0 there is none.
    dtype: DTypeLike

    @nn.compact
    def __call__(self, x: Array, update_statistics: bool) -> Array:
        if self.expansion:
            wide = self.expansion * self.width
            branch = [(self.width, 1, 1), (self.width, 3, self.stride), (wide, 1, 1)]
        else:
            branch = [(self.width, 3, self.stride), (self.width, 3, 1)]
        y = x
        for number, (features, size, stride) in enumerate(branch, 1):
            conv = ConvNorm(features, size, stride, self.dtype, name=f"conv{number}")
            y = conv(y if number == 1 else nn.relu(y), update_statistics)
        if self.stride > 1 or x.shape[-1] != y.shape[-1]:
            shortcut = ConvNorm(y.shape[-1], 1, self.stride, self.dtype, name="shortcut")
            x = shortcut(x, update_statistics)
        return nn.relu(x + y)


class Stage(nn.Module):
    depth: int
    width: int
    stride: int
    expansion: int
    dtype: DTypeLike

    @nn.compact
    def __call__(self, x: Array, update_statistics: bool) -> Array:
        for index in range(self.depth):
            unit = inherit(
                self, ResidualUnit, stride=1 if index else self.stride, name=f"unit{index}"
            )
            x = unit(x, update_statistics)
        return x


class ResNet(Trunk):
    """Block 0 is the stem, and blocks 1 to 4 are the stages."""

    depths: tuple[int, ...] = (2, 2, 2, 2)
    bottleneck: bool = False
    stem: int = 64
    widths: tuple[int, ...] = (64, 128, 256, 512)  # Of each stage's 3x3 convolutions.
    expansion: int = 4

    @nn.compact
    def __call__(self, x: Array, update_statistics: bool) -> list[Array]:
        blocks = [self.block(0, Stem, width=self.stem)]
        expansion = self.expansion if self.bottleneck else 0
        for index, depth in enumerate(self.depths):
            options = {"depth": depth, "width": self.widths[index], "stride": 2 if index else 1}
            blocks.append(self.block(index + 1, Stage, **options, expansion=expansion))
        return self.chain(blocks, x, update_statistics)
