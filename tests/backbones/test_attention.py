import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from bier_jax.backbones.kernels import attention
from bier_jax.backbones.vit import VisionTransformer

PLAIN_ATTENTION = jax.nn.dot_product_attention


def test_output_and_gradients_match_jax_for_logits_that_would_overflow():
    inputs = 6 * np.random.default_rng(0).standard_normal((4, 2, 5, 3, 8), np.float32)

    def run(function):
        def both(query, key, value, dy):
            y, pull_back = jax.vjp(function, query, key, value)
            return y, *pull_back(dy)

        return np.stack(jax.jit(both)(*inputs))

    found = run(lambda *arrays: attention.attend(*arrays, length=5))
    np.testing.assert_allclose(found, run(PLAIN_ATTENTION), 1e-3, 1e-3)


def textbook_transformer(params, images):
    def norm(weights, x):
        return nn.LayerNorm(1e-6).apply({"params": weights}, x)

    def dense(weights, x):
        return x @ weights["kernel"] + weights["bias"]

    first = params["block0"]
    patches = images.reshape(2, 2, 8, 2, 8, 3).swapaxes(2, 3).reshape(2, 4, -1)
    class_token = jnp.broadcast_to(first["class_token"], (2, 1, 128))
    x = jnp.concatenate([class_token, dense(first["projection"], patches)], 1) + first["positions"]
    for layer in (params["block1"], params["block2"]):
        heads = dense(layer["qkv"], norm(layer["norm1"], x)).reshape(*x.shape[:2], 6, 64)
        mixed = PLAIN_ATTENTION(*jnp.split(heads, 3, axis=2)).reshape(x.shape)
        x += layer["scale1"] * dense(layer["projection"], mixed)
        hidden = nn.gelu(dense(layer["expand"], norm(layer["norm2"], x)), approximate=False)
        x += layer["scale2"] * dense(layer["contract"], hidden)
    return norm(params["block2"]["final_norm"], x)


@pytest.mark.parametrize(("fused", "kept"), [(False, 5), (True, 5), (True, 1)])
def test_a_transformer_has_the_textbooks_output_and_gradients(fused, kept, monkeypatch):
    def like_cudnn(query, key, value, *, implementation, **lengths):
        assert query.shape[1] % 2 == key.shape[1] % 2 == 0
        return PLAIN_ATTENTION(query, key, value, **lengths)

    monkeypatch.setattr(attention, "has_fused_attention", lambda x, dtype: fused)
    monkeypatch.setattr(jax.nn, "dot_product_attention", like_cudnn)
    random = np.random.default_rng(0)
    trunk = VisionTransformer(
        width=128, patch=8, depth=2, layer_scale=True, class_token_only=kept == 1
    )
    images, dy = (random.standard_normal(s, np.float32) for s in [(2, 16, 16, 3), (2, kept, 128)])
    shapes = jax.eval_shape(lambda: trunk.init(jax.random.key(0), images, False))["params"]
    params = jax.tree.map(lambda s: random.standard_normal(s.shape, np.float32) / 3**s.ndim, shapes)

    def run(function):
        y, pull_back = jax.vjp(function, params)
        return jax.tree.leaves((y, pull_back(dy)))

    def tokens(params):
        last = trunk.apply({"params": params}, images, False)[-1]
        return jnp.concatenate([last.class_token[:, None], last.positions], axis=1)

    found = jax.jit(lambda: run(tokens))()
    expected = jax.jit(lambda: run(lambda p: textbook_transformer(p, images)[:, :kept]))()
    for ours, theirs in zip(found, expected, strict=True):
        assert np.linalg.norm(ours - theirs) < 1e-4 * np.linalg.norm(theirs)


@pytest.mark.parametrize(("width", "fused"), [(64, True), (72, True), (20, False), (136, False)])
def test_cudnn_gets_only_the_head_widths_that_it_takes(width, fused, monkeypatch):
    monkeypatch.setattr(attention, "has_fused_attention", lambda x, dtype: True)
    monkeypatch.setattr(jax.nn, "dot_product_attention", lambda query, *_, **__: query[:0])
    x = jax.ShapeDtypeStruct((1, 2, 1, width), jnp.bfloat16)
    found = jax.eval_shape(lambda x: attention.attend(x, x, x, length=2), x)
    assert (found.size == 0) == fused
