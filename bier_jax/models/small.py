"""A small network for training from scratch on small images."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from bier_jax.models.layers import ConvNorm, max_pool

# Each stage halves the resolution. The depth lies in the late stages, where it costs least.
STAGES = ((32,), (64,), (96, 96), (192,))


class _Stage(nn.Module):
    widths: tuple[int, ...]
    shrink: bool
    dtype: Any

    @nn.compact
    def __call__(self, x: Array, update_statistics: bool) -> Array:
        if self.shrink:
            x = max_pool(x, 2, 2, 0)
        for width in self.widths:
            x = nn.relu(ConvNorm(width, 3, dtype=self.dtype)(x, update_statistics))
        return x


class SmallNet(nn.Module):
    """Five 3x3 convolutions in four blocks."""

    dtype: Any = jnp.float32
    remat: bool = False
    tune_from: int = 0

    @nn.compact
    def __call__(self, x: Array, update_statistics: bool) -> list[Array]:
        stage: Any = nn.remat(_Stage, static_argnums=(2,)) if self.remat else _Stage
        outputs = []
        for index, widths in enumerate(STAGES):
            tuned = index >= self.tune_from
            block = stage(widths, index > 0, self.dtype, name=f"block{index}")
            x = block(x, update_statistics and tuned)
            x = x if tuned else jax.lax.stop_gradient(x)
            outputs.append(x)
        return outputs
