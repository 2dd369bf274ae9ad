import jax
import numpy as np
import pytest

from bier_jax.models import attention


@pytest.mark.parametrize("fused", [False, True])
def test_output_and_gradients_match_jax_for_logits_that_would_overflow(fused, monkeypatch):
    inputs = 6 * np.random.default_rng(0).standard_normal((4, 2, 5, 3, 8), np.float32)

    def run(function):
        def both(query, key, value, dy):
            y, pull_back = jax.vjp(function, query, key, value)
            return y, *pull_back(dy)

        return np.stack(jax.jit(both)(*inputs))

    plain = jax.nn.dot_product_attention

    def like_cudnn(query, key, value, *, implementation, **lengths):
        assert query.shape[1] % 2 == key.shape[1] % 2 == 0
        return plain(query, key, value, **lengths)

    monkeypatch.setattr(attention, "has_fused_attention", lambda x: fused)
    monkeypatch.setattr(jax.nn, "dot_product_attention", like_cudnn)
    np.testing.assert_allclose(run(attention.attend), run(plain), 1e-3, 1e-3)
