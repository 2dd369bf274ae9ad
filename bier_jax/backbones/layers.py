"""The layers that convolutional trunks are made of."""

import flax.linen as nn
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from bier_jax.backbones.kernels.convolution import convolve
from bier_jax.backbones.kernels.target import target_platform

_MOMENTUM = 0.9


class BatchNorm(nn.Module):
    """Batch normalisation, given as the `scale` and `shift` of each channel for folding."""

    features: int
    epsilon: float

    @nn.compact
    def __call__(self, batch: Array | None = None) -> tuple[Array, Array]:
        """Uses and records the statistics of `batch`. Without one, nothing here is trained."""
        shape = (self.features,)
        gain = self.param("scale", nn.initializers.ones, shape, jnp.float32)
        bias = self.param("bias", nn.initializers.zeros, shape, jnp.float32)
        running_mean = self.variable("batch_stats", "mean", jnp.zeros, shape, jnp.float32)
        running_var = self.variable("batch_stats", "var", jnp.ones, shape, jnp.float32)
        if batch is None:
            gain, bias = lax.stop_gradient((gain, bias))
            mean, var = running_mean.value, running_var.value
        else:
            rows = batch.reshape(-1, self.features).astype(jnp.float32)
            mean = rows.mean(0)
            var = jnp.maximum(jnp.square(rows).mean(0) - jnp.square(mean), 0)
            if not self.is_initializing():
                unbiased = var * (len(rows) / max(len(rows) - 1, 1))
                running_mean.value = _MOMENTUM * running_mean.value + (1 - _MOMENTUM) * mean
                running_var.value = _MOMENTUM * running_var.value + (1 - _MOMENTUM) * unbiased
        scale = gain * lax.rsqrt(var + self.epsilon)
        return scale, bias - mean * scale


class ConvNorm(nn.Module):
    """A convolution padded as in PyTorch, then batch normalisation; no activation."""

    features: int
    kernel_size: int
    stride: int = 1
    dtype: DTypeLike = jnp.float32
    epsilon: float = 1e-5

    @nn.compact
    def __call__(self, x: Array, update_statistics: bool) -> Array:
        shape = (self.kernel_size, self.kernel_size, x.shape[-1], self.features)
        he_normal = nn.initializers.variance_scaling(2.0, "fan_in", "normal")
        kernel = self.param("kernel", he_normal, shape, jnp.float32)
        norm = BatchNorm(self.features, self.epsilon)
        x = x.astype(self.dtype)
        # Folding rewrites every kernel on each call, which a CPU's small batches do not repay.
        if update_statistics or target_platform(x) == "cpu":
            y = convolve(x, kernel.astype(self.dtype), self.stride)
            scale, shift = norm(y if update_statistics else None)
            return (y * scale + shift).astype(self.dtype)
        scale, shift = norm()
        y = convolve(x, (kernel * scale).astype(self.dtype), self.stride)
        return y + shift.astype(self.dtype)
