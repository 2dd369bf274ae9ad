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
        # Odd lengths, such as 197 and 257, are allowed as long as there is no bias or mask.
        return jax.nn.dot_product_attention(query, key, value, implementation="cudnn")
    query = query * query.shape[-1] ** -0.5
    logits = jnp.einsum("nqhd,nkhd->nhqk", query, key, preferred_element_type=jnp.float32)
    weights = jax.nn.softmax(logits).astype(value.dtype)
    return jnp.einsum("nhqk,nkhd->nqhd", weights, value)
