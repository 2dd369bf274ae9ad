"""Multi-head self-attention, in the form that each platform runs fastest."""

import jax
import jax.numpy as jnp
from jax import Array

from bier_jax.models.target import target_platform


def has_fused_attention(x: Array) -> bool:
    """Whether cuDNN's kernel applies: it needs 16-bit inputs and NVIDIA Ampere or later."""
    if target_platform(x) != "gpu" or x.dtype not in (jnp.bfloat16, jnp.float16):
        return False
    device = jax.local_devices(backend="gpu")[0]
    return "cuda" in device.client.platform_version and float(device.compute_capability) >= 8


def attend(query: Array, key: Array, value: Array) -> Array:
    """Scaled dot-product attention; every array is (batch, tokens, heads, head width)."""
    if has_fused_attention(query):
        return _fused(query, key, value)
    query, key, value = (x.swapaxes(1, 2) for x in (query * query.shape[-1] ** -0.5, key, value))
    logits = jnp.matmul(query, key.swapaxes(2, 3), preferred_element_type=jnp.float32)
    weights = jnp.exp(logits - jax.lax.stop_gradient(logits.max(-1, keepdims=True)))
    # The softmax's division comes after the product, where there are fewer numbers.
    mixed = (weights.astype(value.dtype) @ value) / weights.sum(-1, keepdims=True)
    return mixed.astype(value.dtype).swapaxes(1, 2)


def _fused(query: Array, key: Array, value: Array) -> Array:
    # cuDNN's gradient refuses odd lengths such as 197 and 257: add a token and mask it out.
    batch, tokens = query.shape[:2]
    padding = ((0, 0), (0, tokens % 2), (0, 0), (0, 0))
    query, key, value = (jnp.pad(x, padding) for x in (query, key, value))
    lengths = jnp.full(batch, tokens, jnp.int32)
    mixed = jax.nn.dot_product_attention(
        query, key, value, key_value_seq_lengths=lengths, implementation="cudnn"
    )
    return mixed[:, :tokens]
