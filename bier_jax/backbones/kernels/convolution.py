"""Two-dimensional convolution, in the form that each platform runs fastest."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from bier_jax.backbones.kernels.target import target_platform
from bier_jax.backbones.kernels.winograd import TILE, winograd_convolve


def convolve(x: Array, kernel: Array, stride: int) -> Array:
    """Convolves NHWC `x` with a square HWIO `kernel`, padding each side by half of it."""
    platform, size = target_platform(x), len(kernel)
    if platform == "cpu" and (size == 1 or (size == 3 and x.dtype == jnp.bfloat16)):
        return as_matrix_product(x, kernel, stride)
    if platform == "cpu" and (size, stride) == (3, 1) and _winograd_pays(x):
        return winograd_convolve(x, kernel)
    if platform == "cpu":
        return direct_with_matrix_gradients(x, kernel, stride)
    if platform == "gpu" and stride == 2 and kernel.shape[:3] == (7, 7, 3):
        return over_pixel_blocks(x, kernel)
    return direct(x, kernel, stride)


def _winograd_pays(x: Array) -> bool:
    """Its transforms must be shared by enough channels and tiles, and they need float32."""
    batch, height, width, channels = x.shape
    return x.dtype == jnp.float32 and channels >= 32 and batch * height * width >= 8 * TILE**2


def direct(x: Array, kernel: Array, stride: int, padding: tuple[int, int] | None = None) -> Array:
    """XLA's own, in groups if `kernel` has fewer channels than `x`. Padding is (before, after)."""
    sides = [padding or (len(kernel) // 2, len(kernel) // 2)] * 2
    layouts, groups = ("NHWC", "HWIO", "NHWC"), x.shape[-1] // kernel.shape[2]
    return lax.conv_general_dilated(
        x, kernel, (stride, stride), sides, dimension_numbers=layouts, feature_group_count=groups
    )


@partial(jax.jit, static_argnums=2)
def as_matrix_product(x: Array, kernel: Array, stride: int) -> Array:
    """Copies each window into a row, one axis at a time, and multiplies by the kernel."""
    size = len(kernel)
    x = jnp.pad(x, ((0, 0), (size // 2,) * 2, (size // 2,) * 2, (0, 0)))
    for axis in (2, 1):
        span = x.shape[axis] - size + 1
        taps = [lax.slice_in_dim(x, tap, tap + span, stride, axis) for tap in range(size)]
        x = jnp.concatenate(taps, axis=-1)
    y = x.reshape(-1, x.shape[-1]) @ kernel.reshape(x.shape[-1], -1)
    return y.reshape(*x.shape[:-1], -1)


@partial(jax.custom_vjp, nondiff_argnums=(2,))
def direct_with_matrix_gradients(x: Array, kernel: Array, stride: int) -> Array:
    """XLA's CPU convolution is fast, but its gradients are not, least of all inside a loop."""
    return direct(x, kernel, stride)


direct_with_matrix_gradients.defvjp(
    lambda x, kernel, stride: (direct(x, kernel, stride), (x, kernel)),
    lambda stride, inputs, dy: jax.vjp(partial(as_matrix_product, stride=stride), *inputs)[1](dy),
)


def over_pixel_blocks(x: Array, kernel: Array) -> Array:
    """The 7x7 stem of stride 2 as a 4x4 convolution of stride 1 over blocks of 2x2 pixels.

    Tensor cores need channels in multiples of 8, and a block padded to 4 colours has 16.
    """

    def to_blocks(a: Array) -> Array:
        count, height, width, _ = a.shape
        a = a.reshape(count, height // 2, 2, width // 2, 8).swapaxes(2, 3)
        return a.reshape(count, height // 2, width // 2, 16)

    x = jnp.pad(x, ((0, 0), (0, x.shape[1] % 2), (0, x.shape[2] % 2), (0, 1)))
    filters = jnp.pad(jnp.moveaxis(kernel, 3, 0), ((0, 0), (1, 0), (1, 0), (0, 1)))
    return direct(to_blocks(x), jnp.moveaxis(to_blocks(filters), 0, 3), 1, padding=(2, 1))


def depthwise(x: Array, kernel: Array) -> Array:
    """Convolves each channel of `x` with its own (size, size, 1, channels) `kernel`."""
    return _sum_of_shifts(x, kernel) if target_platform(x) == "cpu" else direct(x, kernel, 1)


def _pad(x: Array, size: int) -> Array:
    return jnp.pad(x.astype(jnp.float32), ((0, 0), (size // 2,) * 2, (size // 2,) * 2, (0, 0)))


@jax.custom_vjp
@jax.jit
def _sum_of_shifts(x: Array, kernel: Array) -> Array:
    """XLA's grouped convolution is ten times slower on a CPU, and so are its gradients."""
    (_, height, width, _), size = x.shape, len(kernel)
    padded = _pad(x, size)
    terms = [
        padded[:, i : i + height, j : j + width] * kernel[i, j] for i, j in np.ndindex(size, size)
    ]
    return sum(terms[1:], terms[0]).astype(x.dtype)


@jax.jit
def _sum_of_shifts_gradients(inputs: tuple[Array, Array], dy: Array) -> tuple[Array, Array]:
    """The kernel's gradient gathers one row of `dy` at a time, so its sums stay in the cache."""
    x, kernel = inputs
    (batch, height, width, channels), size = x.shape, len(kernel)
    padded = _pad(x, size)

    def add_row(index: Array, sums: list[Array]) -> list[Array]:
        image, row = jnp.divmod(index, height)
        (band,) = lax.dynamic_slice(padded, (image, row, 0, 0), (1, size, *padded.shape[2:]))
        return [total + band[:, j : j + width] * dy[image, row] for j, total in enumerate(sums)]

    zeros = [jnp.zeros((size, width, channels), jnp.float32)] * size
    taps = jnp.stack(lax.fori_loop(0, batch * height, add_row, zeros), axis=1).sum(2, keepdims=True)
    return _sum_of_shifts(dy, kernel[::-1, ::-1]), taps.astype(kernel.dtype)


_sum_of_shifts.defvjp(lambda *inputs: (_sum_of_shifts(*inputs), inputs), _sum_of_shifts_gradients)
