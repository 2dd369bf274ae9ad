"""What transformers and ConvNeXt are made of: dense layers with their norms folded in."""

import functools
from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from bier_jax.errors import UserError

INITIAL = nn.initializers.normal(0.02)
ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "gelu": lambda x: 0.5 * x * (1 + lax.erf(x * 0.5**0.5)),
    "gelu_tanh": functools.partial(jax.nn.gelu, approximate=True),
    "quick_gelu": lambda x: x * jax.nn.sigmoid(1.702 * x),
    "silu": jax.nn.silu,
}


def activate(x: Array, activation: str) -> Array:
    return ACTIVATIONS[activation](x.astype(jnp.float32)).astype(x.dtype)


def patches(x: Array, side: int) -> Array:
    """NHWC `x` with each square of `side` as one position. What fills no square is unused."""
    batch, height, width, channels = x.shape
    rows, columns = height // side, width // side
    x = x[:, : rows * side, : columns * side]
    x = x.reshape(batch, rows, side, columns, side * channels).swapaxes(2, 3)
    return x.reshape(batch, rows, columns, side**2 * channels)


def check_size(images: Array, smallest: int) -> None:
    if min(images.shape[1:3]) < smallest:
        raise UserError(f"This backbone needs an image size of {smallest} or more.")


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
    """The weights of a dense layer or convolution or, if `shape` has one axis, of a LayerNorm."""

    shape: tuple[int, ...]

    @nn.compact
    def __call__(self) -> tuple[Array, Array]:
        name, start = ("kernel", INITIAL) if self.shape[1:] else ("scale", nn.initializers.ones)
        weights = self.param(name, start, self.shape, jnp.float32)
        return weights, self.param("bias", nn.initializers.zeros, self.shape[-1:], jnp.float32)


def dense(x: Array, kernel: Array, bias: Array) -> Array:
    return x @ kernel.astype(x.dtype) + bias.astype(x.dtype)


def after_norm(norm: str, name: str, shape: tuple[int, int]) -> tuple[Array, Array]:
    """The kernel and bias of the layer `name`, with the LayerNorm before it folded in."""
    scale, shift = Affine(shape[:1], name=norm)()
    kernel, bias = Affine(shape, name=name)()
    return scale[:, None] * kernel, bias + (shift[:, None] * kernel).sum(0)


def before_scale(name: str, shape: tuple[int, int], scale: Array | None) -> tuple[Array, Array]:
    """The kernel and bias of the layer `name`, with any scale of its outputs folded in."""
    kernel, bias = Affine(shape, name=name)()
    return (kernel, bias) if scale is None else (kernel * scale, bias * scale)
