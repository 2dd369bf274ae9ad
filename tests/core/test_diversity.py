import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from bier_jax import core
from tests.core import oracle

SIZES = (2, 3, 4)
RANDOM = np.random.default_rng(0)
FEATURES, KERNEL = RANDOM.normal(size=(8, 5)), RANDOM.normal(size=(5, 9)) / 2
REGRESSORS = jax.tree.map(
    lambda leaf: RANDOM.normal(size=leaf.shape),
    core.init_regressors(jax.random.key(0), group_sizes=SIZES, hidden=3),
)


def activation(features, kernel=KERNEL, **options):
    return core.activation_loss(features, kernel, group_sizes=SIZES, **options)


def adversarial(features, kernel=KERNEL, regressors=REGRESSORS, **options):
    return core.adversarial_loss(features, kernel, regressors, group_sizes=SIZES, **options)


class DiversityTest(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    def test_losses_equal_the_loop_version(self):
        outputs, penalty = FEATURES @ KERNEL, oracle.penalty(KERNEL)
        assert self.variant(lambda x: activation(x, lambda_w=3))(FEATURES) == pytest.approx(
            oracle.activation_suppression(outputs, SIZES) + 3 * penalty, rel=1e-5
        )
        assert self.variant(lambda x: adversarial(x, lambda_w=3))(FEATURES) == pytest.approx(
            3 * (penalty + oracle.regressor_penalty(REGRESSORS))
            - oracle.adversarial_similarity(outputs, REGRESSORS, SIZES),
            rel=1e-5,
        )

    @chex.variants(with_jit=True, without_jit=True)
    def test_reversal_negates_the_gradient_also_under_vmap(self):
        x = jnp.arange(4.0)
        reversed_sine = jax.value_and_grad(lambda v: jnp.sin(core.reverse_gradient(v)))
        value, gradient = self.variant(jax.vmap(reversed_sine))(x)
        np.testing.assert_allclose(value, np.sin(x), atol=1e-6)
        np.testing.assert_allclose(gradient, -np.cos(x), atol=1e-6)


def test_averaging_divides_by_the_number_of_terms():
    outputs = RANDOM.normal(size=(8, 9))
    mean = core.activation_suppression(outputs, group_sizes=(3, 3, 3), average=True)
    assert mean == pytest.approx(oracle.activation_suppression(outputs, (3, 3, 3)) / 27, rel=1e-5)
    mean = core.unit_norm_penalty(KERNEL, average=True)
    assert mean == pytest.approx(oracle.penalty(KERNEL) / 9, rel=1e-5)


@pytest.mark.parametrize("loss", [activation, adversarial])
def test_gradient_reaches_the_kernel_and_not_the_backbone(loss):
    to_features, to_kernel = jax.grad(loss, argnums=(0, 1))(FEATURES, KERNEL, lambda_w=0)
    assert not to_features.any()
    assert to_kernel.all()


def test_one_step_raises_similarity_for_regressors_and_lowers_it_for_learners():
    gradients = jax.grad(adversarial, argnums=(1, 2))(FEATURES, KERNEL, REGRESSORS, lambda_w=0)
    kernel, regressors = jax.tree.map(
        lambda p, g: p - 1e-4 * np.float64(g), (KERNEL, REGRESSORS), gradients
    )
    before = oracle.adversarial_similarity(FEATURES @ KERNEL, REGRESSORS, SIZES)
    assert oracle.adversarial_similarity(FEATURES @ KERNEL, regressors, SIZES) > before
    assert oracle.adversarial_similarity(FEATURES @ kernel, REGRESSORS, SIZES) < before


def test_penalties_are_not_reversed():
    gradient = jax.grad(adversarial, argnums=1)(0 * FEATURES, KERNEL, lambda_w=1)
    expected = 4 * (np.sum(KERNEL**2, axis=0) - 1) * KERNEL
    np.testing.assert_allclose(gradient, expected, atol=1e-5)
