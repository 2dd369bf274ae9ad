import jax
import numpy as np
import pytest

from bier_jax.backbones.kernels import convolution
from bier_jax.backbones.kernels.winograd import winograd_convolve


def by_loops(x, kernel, stride, dy):
    """The output and both gradients from the definition, in float64."""
    size, pad = len(kernel), len(kernel) // 2
    padded = np.pad(x.astype(float), ((0, 0), (pad, pad), (pad, pad), (0, 0)))
    y, dx, dkernel = np.zeros(dy.shape), np.zeros(padded.shape), np.zeros(kernel.shape)
    for i, j in np.ndindex(dy.shape[1:3]):
        window = np.s_[:, i * stride : i * stride + size, j * stride : j * stride + size]
        y[:, i, j] = np.einsum("nhwc,hwco->no", padded[window], kernel)
        dx[window] += np.einsum("no,hwco->nhwc", dy[:, i, j], kernel)
        dkernel += np.einsum("nhwc,no->hwco", padded[window], dy[:, i, j])
    return y, dx[:, pad : pad + x.shape[1], pad : pad + x.shape[2]], dkernel


FORMS = {
    "chosen": convolution.convolve,
    "direct": convolution.direct,
    "winograd": lambda x, kernel, _: winograd_convolve(x, kernel),
    "pixel_blocks": lambda x, kernel, _: convolution.over_pixel_blocks(x, kernel),
}


@pytest.mark.parametrize(
    ("form", "size", "stride", "height", "width"),
    [
        ("chosen", 1, 2, 7, 8),
        ("chosen", 3, 1, 5, 6),
        ("chosen", 3, 2, 7, 8),
        ("chosen", 7, 2, 9, 12),
        ("direct", 3, 2, 7, 8),
        ("winograd", 3, 1, 8, 7),
        ("winograd", 3, 1, 1, 5),
        ("pixel_blocks", 7, 2, 9, 12),
    ],
)
def test_output_and_gradients_match_the_definition(form, size, stride, height, width):
    random = np.random.default_rng(0)
    x = random.standard_normal((2, height, width, 3), np.float32)
    kernel = random.standard_normal((size, size, 3, 5), np.float32)
    dy = random.standard_normal((2, -(-height // stride), -(-width // stride), 5), np.float32)

    @jax.jit
    def run(x, kernel, dy):
        y, pull_back = jax.vjp(lambda x, kernel: FORMS[form](x, kernel, stride), x, kernel)
        return y, *pull_back(dy)

    with jax.default_matmul_precision("highest"):
        results = run(x, kernel, dy)
    for found, expected in zip(results, by_loops(x, kernel, stride, dy), strict=True):
        np.testing.assert_allclose(found, expected, atol=2e-4)


def test_depthwise_matches_a_grouped_convolution_with_its_gradients():
    random = np.random.default_rng(0)
    x, dy = random.standard_normal((2, 2, 9, 4, 3), np.float32)
    kernel = random.standard_normal((7, 7, 1, 3), np.float32)

    def grouped(x, kernel):
        options = {"dimension_numbers": ("NHWC", "HWIO", "NHWC"), "feature_group_count": 3}
        return jax.lax.conv_general_dilated(x, kernel, (1, 1), "SAME", **options)

    def run(function):
        y, pull_back = jax.vjp(function, x, kernel)
        return y, *pull_back(dy)

    for found, expected in zip(run(convolution.depthwise), run(grouped), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-4)
