"""Multi-head self-attention, in the form that each platform runs fastest."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from bier_jax.backbones.kernels.target import target_platform


def has_fused_attention(x: Array, dtype: DTypeLike) -> bool:
    """Whether cuDNN's kernel applies: it needs 16-bit inputs and NVIDIA Ampere or later."""
    if target_platform(x) != "gpu" or jnp.dtype(dtype) not in (jnp.bfloat16, jnp.float16):
        return False
    device = jax.local_devices(backend="gpu")[0]
    return "cuda" in device.client.platform_version and float(device.compute_capability) >= 8


def padded(tokens: Array, dtype: DTypeLike) -> Array:
    """cuDNN's gradient refuses odd lengths such as 197 and 257, so it gets one token more."""
    extra = tokens.shape[1] % 2 if has_fused_attention(tokens, dtype) else 0
    return jnp.pad(tokens, ((0, 0), (0, extra), (0, 0))) if extra else tokens


def attend(query: Array, key: Array, value: Array, length: int) -> Array:
    """Scaled dot-product attention to the first `length` tokens, which leaves out any padding.

    Every array is (batch, tokens, heads, head width).
    """
    width_suits = query.shape[-1] % 8 == 0 and query.shape[-1] <= 128
    if width_suits and query.shape == key.shape and has_fused_attention(query, query.dtype):
        lengths = jnp.full(len(query), length, jnp.int32)
        return jax.nn.dot_product_attention(
            query, key, value, key_value_seq_lengths=lengths, implementation="cudnn"
        )
    key, value = key[:, :length], value[:, :length]
    query, key, value = (x.swapaxes(1, 2) for x in (query * query.shape[-1] ** -0.5, key, value))
    logits = jnp.matmul(query, key.swapaxes(2, 3), preferred_element_type=jnp.float32)
    weights = jnp.exp(logits - jax.lax.stop_gradient(logits.max(-1, keepdims=True)))
    # The softmax's division comes after the product, where there are fewer numbers.
    mixed = (weights.astype(value.dtype) @ value) / weights.sum(-1, keepdims=True)
    return mixed.astype(value.dtype).swapaxes(1, 2)
