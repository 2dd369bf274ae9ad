"""ConvNeXt (Liu et al., 2022) and ConvNeXt V2 (Woo et al., 2023)."""

import flax.linen as nn
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from bier_jax.backbones.dense import (
    INITIAL,
    Affine,
    activate,
    after_norm,
    before_scale,
    check_size,
    dense,
    patches,
    standardise,
)
from bier_jax.backbones.kernels.convolution import depthwise
from bier_jax.backbones.pooling import Output
from bier_jax.backbones.trunk import Trunk, inherit


def _project(x: Array, side: int, width: int, dtype: DTypeLike) -> Array:
    """A convolution whose stride is its `side`."""
    layer = nn.Dense(width, dtype=dtype, kernel_init=INITIAL, name="projection")
    return layer(patches(x.astype(dtype), side)).astype(jnp.float32)


class Stem(nn.Module):
    width: int
    patch: int
    epsilon: float
    dtype: DTypeLike

    @nn.compact
    def __call__(self, x: Array, update_statistics: bool) -> Array:
        x = _project(x, self.patch, self.width, dtype=self.dtype)
        return nn.LayerNorm(self.epsilon, name="norm")(x)


class Unit(nn.Module):
    """As in the transformer, the running sum stays float32 and norms are folded into kernels."""

    epsilon: float
    layer_scale: bool
    response_norm: bool
    dtype: DTypeLike

    @nn.compact
    def __call__(self, x: Array) -> Array:
        batch, *_, width = x.shape
        kernel, bias = Affine((7, 7, 1, width), name="depthwise")()
        y = depthwise(x.astype(self.dtype), kernel.astype(self.dtype)) + bias
        y = standardise(y.reshape(-1, width), self.epsilon, self.dtype)
        y = activate(dense(y, *after_norm("norm", "expand", (width, 4 * width))), "gelu")
        if self.response_norm:
            y = _response_norm(y.reshape(batch, -1, 4 * width)).reshape(y.shape)
        ones = nn.initializers.ones
        scale = self.param("scale", ones, (width,), jnp.float32) if self.layer_scale else None
        return x + dense(y, *before_scale("contract", (4 * width, width), scale)).reshape(x.shape)


def _response_norm(x: Array) -> Array:
    """V2's global response normalisation of (batch, positions, channels)."""
    scale, bias = Affine(x.shape[-1:], name="response_norm")()
    # The floor keeps a silent channel's gradient finite.
    lengths = jnp.sqrt(jnp.square(x.astype(jnp.float32)).sum(1, keepdims=True) + 1e-24)
    shares = lengths / (lengths.mean(-1, keepdims=True) + 1e-6)
    return (x * (1 + scale * shares) + bias).astype(x.dtype)


class Stage(nn.Module):
    depth: int
    width: int
    shrink: bool
    epsilon: float
    final_epsilon: float
    layer_scale: bool
    response_norm: bool
    dtype: DTypeLike

    def setup(self) -> None:
        # Only the last stage's is called, so only it has parameters.
        self.final_norm = nn.LayerNorm(self.final_epsilon)

    def summarise(self, x: Array) -> Array:
        return self.final_norm(x.mean((1, 2)))

    @nn.compact
    def __call__(self, x: Array, update_statistics: bool) -> Array:
        if self.shrink:
            x = nn.LayerNorm(self.epsilon, name="norm")(x)
            x = _project(x, 2, self.width, dtype=self.dtype)
        for index in range(self.depth):
            x = inherit(self, Unit, name=f"unit{index}")(x)
        return x


class ConvNeXt(Trunk):
    """Block 0 is the stem, and the rest are the stages."""

    depths: tuple[int, ...] = (3, 3, 9, 3)
    widths: tuple[int, ...] = (96, 192, 384, 768)
    patch: int = 4
    epsilon: float = 1e-6
    final_epsilon: float = 1e-6
    layer_scale: bool = True
    response_norm: bool = False

    @nn.compact
    def __call__(self, x: Array, update_statistics: bool) -> list[Array | Output]:
        check_size(x, self.patch * 2 ** (len(self.depths) - 1))
        blocks = [self.block(0, Stem, width=self.widths[0])]
        for index, (depth, width) in enumerate(zip(self.depths, self.widths, strict=True), 1):
            blocks.append(self.block(index, Stage, depth=depth, width=width, shrink=index > 1))
        *outputs, last = self.chain(blocks, x, False)
        return [*outputs, Output(last, usual=blocks[-1].summarise(last))]
