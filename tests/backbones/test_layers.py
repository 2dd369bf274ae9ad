import jax
import numpy as np
import pytest

from bier_jax.backbones import layers
from bier_jax.backbones.kernels import max_pool as max_pool_module
from bier_jax.backbones.kernels.max_pool import max_pool
from bier_jax.backbones.layers import ConvNorm


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
@pytest.mark.parametrize(
    ("window", "stride", "sides"), [(2, 2, (0, 0)), (3, 2, (1, 1)), (3, 2, (0, 1)), (3, 1, (1, 1))]
)
def test_max_pool_sends_each_gradient_to_the_first_maximum(
    window, stride, sides, platform, monkeypatch
):
    monkeypatch.setattr(max_pool_module, "target_platform", lambda _: platform)
    random = np.random.default_rng(0)
    # Few values make ties, and negative ones would lose to padding with zeros.
    x = random.integers(-4, 0, (2, 7, 8, 3)).astype(np.float32)
    padded = np.pad(x, ((0, 0), sides, sides, (0, 0)), constant_values=-np.inf)
    shape = (2, *((length - window) // stride + 1 for length in padded.shape[1:3]), 3)
    dy = random.standard_normal(shape, np.float32)
    y, dx = np.zeros(shape), np.zeros(padded.shape)
    for n, i, j, c in np.ndindex(shape):
        values = padded[n, i * stride : i * stride + window, j * stride : j * stride + window, c]
        down, across = divmod(values.argmax(), window)
        y[n, i, j, c] = values.max()
        dx[n, i * stride + down, j * stride + across, c] += dy[n, i, j, c]

    def pool(x):
        return max_pool(x, window, stride, sides)

    np.testing.assert_array_equal(jax.jit(pool)(x), y)
    gradient = jax.jit(jax.grad(lambda x: (pool(x) * dy).sum()))(x)
    inside = dx[:, sides[0] : sides[0] + 7, sides[0] : sides[0] + 8]
    np.testing.assert_allclose(gradient, inside, atol=1e-6)


@pytest.fixture
def pointwise():
    """A 1x1 ConvNorm's input and variables."""
    random = np.random.default_rng(0)
    scale, bias, mean, var = random.uniform(0.5, 2, (4, 5)).astype(np.float32)
    params = {
        "kernel": random.standard_normal((1, 1, 3, 5), np.float32),
        "BatchNorm_0": {"scale": scale, "bias": bias},
    }
    statistics = {"BatchNorm_0": {"mean": mean, "var": var}}
    return random.standard_normal((2, 3, 3, 3), np.float32), params, statistics


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
def test_frozen_norm_applies_its_statistics_and_gets_no_gradient(pointwise, platform, monkeypatch):
    monkeypatch.setattr(layers, "target_platform", lambda _: platform)
    x, params, statistics = pointwise
    norm = params["BatchNorm_0"] | statistics["BatchNorm_0"]
    factor = norm["scale"] / np.sqrt(norm["var"] + 1e-5)

    def apply(params):
        return ConvNorm(5, 1).apply({"params": params, "batch_stats": statistics}, x, False)

    gradient = jax.jit(jax.grad(lambda params: apply(params).sum()))(params)

    expected = (x @ params["kernel"][0, 0] - norm["mean"]) * factor + norm["bias"]
    np.testing.assert_allclose(jax.jit(apply)(params), expected, atol=1e-5)
    np.testing.assert_allclose(gradient["kernel"][0, 0], np.outer(x.sum((0, 1, 2)), factor), 1e-4)
    assert not np.any(list(gradient["BatchNorm_0"].values()))


def test_training_normalises_by_the_batch_and_moves_the_statistics_a_tenth(pointwise):
    x, params, statistics = pointwise
    variables = {"params": params, "batch_stats": statistics}

    y, updated = jax.jit(lambda: ConvNorm(5, 1).apply(variables, x, True, mutable="batch_stats"))()

    np.testing.assert_allclose(y.mean((0, 1, 2)), params["BatchNorm_0"]["bias"], atol=1e-4)
    np.testing.assert_allclose(y.std((0, 1, 2)), params["BatchNorm_0"]["scale"], atol=1e-3)
    rows = x.reshape(-1, 3) @ params["kernel"][0, 0]
    old, new = statistics["BatchNorm_0"], updated["batch_stats"]["BatchNorm_0"]
    np.testing.assert_allclose(new["mean"], 0.9 * old["mean"] + 0.1 * rows.mean(0), 1e-5)
    np.testing.assert_allclose(new["var"], 0.9 * old["var"] + 0.1 * rows.var(0, ddof=1), 1e-5)
