"""The vision transformer (Dosovitskiy et al., 2021), which DINO and DINOv2 also use."""

import flax.linen as nn
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from bier_jax.errors import UserError
from bier_jax.models.attention import attend
from bier_jax.models.trunk import Trunk

_HEAD_WIDTH = 64
_INITIAL = nn.initializers.normal(0.02)


def _gelu(x: Array) -> Array:
    wide = x.astype(jnp.float32)
    return (0.5 * wide * (1 + lax.erf(wide * 0.5**0.5))).astype(x.dtype)


class PatchEmbedding(nn.Module):
    """Images to the class token and one token per patch. Pixels that fill no patch are unused."""

    width: int
    patch: int
    dtype: DTypeLike

    @nn.compact
    def __call__(self, x: Array, update_statistics: bool) -> Array:
        batch, height, width, channels = x.shape
        rows, columns = height // self.patch, width // self.patch
        if not rows or not columns:
            raise UserError(f"This backbone needs an image size of {self.patch} or more.")
        x = x[:, : rows * self.patch, : columns * self.patch].astype(self.dtype)
        x = x.reshape(batch, rows, self.patch, columns, self.patch * channels).swapaxes(2, 3)
        x = x.reshape(batch, rows * columns, self.patch**2 * channels)
        x = nn.Dense(self.width, dtype=self.dtype, kernel_init=_INITIAL, name="projection")(x)
        class_token = self.param("class_token", _INITIAL, (1, self.width), jnp.float32)
        positions = self.param("positions", _INITIAL, (1 + rows * columns, self.width), jnp.float32)
        first = jnp.broadcast_to(class_token, (batch, 1, self.width))
        return jnp.concatenate([first, x], axis=1) + positions


class Layer(nn.Module):
    """Attention, then an MLP. Their running sum stays float32, as under PyTorch's autocast."""

    epsilon: float
    layer_scale: bool
    dtype: DTypeLike

    def setup(self) -> None:
        # Only the last layer's is called, so only it has parameters.
        self.final_norm = nn.LayerNorm(self.epsilon)

    def normalise(self, x: Array) -> Array:
        return self.final_norm(x)

    @nn.compact
    def __call__(self, x: Array, update_statistics: bool) -> Array:
        batch, tokens, width = x.shape

        def dense(name: str, y: Array, features: int) -> Array:
            return nn.Dense(features, dtype=self.dtype, kernel_init=_INITIAL, name=name)(y)

        def scaled(name: str, y: Array) -> Array:
            if not self.layer_scale:
                return y
            return y * self.param(name, nn.initializers.ones, (width,), jnp.float32)

        y = nn.LayerNorm(self.epsilon, self.dtype, name="norm1")(x)
        qkv = dense("qkv", y, 3 * width).reshape(batch, tokens, -1, _HEAD_WIDTH)
        y = attend(*jnp.split(qkv, 3, axis=2)).reshape(x.shape)
        x = x + scaled("scale1", dense("projection", y, width))
        y = nn.LayerNorm(self.epsilon, self.dtype, name="norm2")(x)
        y = _gelu(dense("expand", y, 4 * width))
        return x + scaled("scale2", dense("contract", y, width))


class VisionTransformer(Trunk):
    """Block 0 is the patch embedding and the rest are the layers.

    Each output is (batch, tokens, width), class token first, and has passed the final norm.
    """

    width: int = 384
    patch: int = 16
    depth: int = 12
    epsilon: float = 1e-6
    layer_scale: bool = False

    @nn.compact
    def __call__(self, x: Array, update_statistics: bool) -> list[Array]:
        blocks = [self.block(0, PatchEmbedding, self.width, self.patch)]
        for index in range(1, self.depth + 1):
            blocks.append(self.block(index, Layer, self.epsilon, self.layer_scale))
        outputs = [blocks[-1].normalise(y) for y in self.chain(blocks, x, update_statistics)]
        return lax.stop_gradient(outputs) if self.tune_from > self.depth else outputs
