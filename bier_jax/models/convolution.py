"""Two-dimensional convolution, in the form that each platform runs fastest."""

from jax import Array, lax


def convolve(x: Array, kernel: Array, stride: int) -> Array:
    """Convolves NHWC `x` with a square, odd HWIO `kernel`, padding each side by half of it."""
    padding = [(kernel.shape[0] // 2,) * 2] * 2
    return lax.conv_general_dilated(
        x, kernel, (stride, stride), padding, dimension_numbers=("NHWC", "HWIO", "NHWC")
    )
