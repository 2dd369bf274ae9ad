import jax
import numpy as np

from bier_jax.models.attention import attend


def test_output_and_gradients_match_jax_for_logits_that_would_overflow():
    inputs = 6 * np.random.default_rng(0).standard_normal((4, 2, 5, 3, 8), np.float32)

    def run(function):
        def both(query, key, value, dy):
            y, pull_back = jax.vjp(function, query, key, value)
            return y, *pull_back(dy)

        return np.stack(jax.jit(both)(*inputs))

    np.testing.assert_allclose(run(attend), run(jax.nn.dot_product_attention), 1e-3, 1e-3)
