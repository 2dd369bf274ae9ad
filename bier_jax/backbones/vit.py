"""The vision transformer (Dosovitskiy et al., 2021), which DINO and DINOv2 also use."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from bier_jax.backbones.kernels.attention import attend, padded
from bier_jax.backbones.trunk import Trunk
from bier_jax.errors import UserError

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


@functools.partial(jax.custom_vjp, nondiff_argnums=(1, 2))
def standardise(x: Array, epsilon: float, dtype: DTypeLike) -> Array:
    """LayerNorm without its scale and bias. The gradient rereads the result, not the wider `x`."""
    return _standardise(x, epsilon, dtype)[0]


def _standardise(x: Array, epsilon: float, dtype: DTypeLike) -> tuple[Array, tuple[Array, Array]]:
    mean = x.mean(-1, keepdims=True)
    scale = lax.rsqrt(jnp.maximum(jnp.square(x).mean(-1, keepdims=True) - mean**2, 0) + epsilon)
    y = ((x - mean) * scale).astype(dtype)
    return y, (y, scale)


def _standardise_gradient(
    epsilon: float, dtype: DTypeLike, saved: tuple[Array, Array], dy: Array
) -> tuple[Array]:
    y, scale, dy = (array.astype(jnp.float32) for array in (*saved, dy))
    return (scale * (dy - dy.mean(-1, keepdims=True) - y * (dy * y).mean(-1, keepdims=True)),)


standardise.defvjp(_standardise, _standardise_gradient)


class Affine(nn.Module):
    """The weights of a dense layer or, if `shape` has one axis, of a LayerNorm."""

    shape: tuple[int, ...]

    @nn.compact
    def __call__(self) -> tuple[Array, Array]:
        name, start = ("kernel", _INITIAL) if self.shape[1:] else ("scale", nn.initializers.ones)
        weights = self.param(name, start, self.shape, jnp.float32)
        return weights, self.param("bias", nn.initializers.zeros, self.shape[-1:], jnp.float32)


class Layer(nn.Module):
    """Attention, then an MLP. Their running sum stays float32, as under PyTorch's autocast.

    The step's time goes to passes over the activations, so each scale and bias is folded into the
    kernel next to it. Tokens are the rows of one matrix, which XLA then never transposes.
    """

    tokens: int  # In each image, with any padding.
    length: int  # The same without it.
    epsilon: float
    layer_scale: bool
    class_token_only: bool  # Gives one row for each image.
    dtype: DTypeLike

    def setup(self) -> None:
        # Only the last layer's is called, so only it has parameters.
        self.final_norm = nn.LayerNorm(self.epsilon)

    def normalise(self, x: Array, batch: int) -> Array:
        return self.final_norm(x.reshape(batch, -1, x.shape[1])[:, : self.length])

    @nn.compact
    def __call__(self, x: Array, update_statistics: bool) -> Array:
        width = x.shape[1]

        def dense(y: Array, kernel: Array, bias: Array) -> Array:
            return y @ kernel.astype(self.dtype) + bias.astype(self.dtype)

        def after_norm(norm: str, name: str, features: int) -> tuple[Array, Array]:
            scale, shift = Affine((width,), name=norm)()
            kernel, bias = Affine((width, features), name=name)()
            return scale[:, None] * kernel, bias + (shift[:, None] * kernel).sum(0)

        def branch(y: Array, name: str, scale_name: str) -> Array:
            kernel, bias = Affine((y.shape[1], width), name=name)()
            if not self.layer_scale:
                return dense(y, kernel, bias)
            scale = self.param(scale_name, nn.initializers.ones, (width,), jnp.float32)
            return dense(y, kernel * scale, bias * scale)

        y = standardise(x, self.epsilon, self.dtype)
        kernels, biases = (jnp.split(a, 3, -1) for a in after_norm("norm1", "qkv", 3 * width))
        asking = y
        if self.class_token_only:
            x, asking = (rows.reshape(-1, self.tokens, width)[:, 0] for rows in (x, y))
        heads = (width // _HEAD_WIDTH, _HEAD_WIDTH)
        query, key, value = (
            dense(rows, kernel, bias).reshape(y.shape[0] // self.tokens, -1, *heads)
            for rows, kernel, bias in zip((asking, y, y), kernels, biases, strict=True)
        )
        x += branch(attend(query, key, value, self.length).reshape(x.shape), "projection", "scale1")
        y = standardise(x, self.epsilon, self.dtype)
        y = _gelu(dense(y, *after_norm("norm2", "expand", 4 * width)))
        return x + branch(y, "contract", "scale2")


class VisionTransformer(Trunk):
    """Block 0 is the patch embedding and the rest are the layers.

    Each output is (batch, tokens, width), class token first, and has passed the final norm.
    """

    width: int = 384
    patch: int = 16
    depth: int = 12
    epsilon: float = 1e-6
    layer_scale: bool = False
    class_token_only: bool = False  # The last output has no other, which spares most of a layer.

    @nn.compact
    def __call__(self, x: Array, update_statistics: bool) -> list[Array]:
        (first,) = self.chain([self.block(0, PatchEmbedding, self.width, self.patch)], x, False)
        tokens = padded(first, self.dtype)
        options = (tokens.shape[1], first.shape[1], self.epsilon, self.layer_scale)
        layers = [
            self.block(index, Layer, *options, self.class_token_only and index == self.depth)
            for index in range(1, self.depth + 1)
        ]
        rows = tokens.reshape(-1, self.width)
        later = self.chain(layers, rows, False, first=1)
        return [layers[-1].normalise(y, x.shape[0]) for y in (rows, *later)]
