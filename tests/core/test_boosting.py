import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bier_jax import core, retrieval_metrics
from bier_jax.core.boosting import RULES
from bier_jax.core.losses import LOSSES
from tests.core import oracle

SIZES = (2, 3, 4)
LABELS = np.array([0, 0, 0, 1, 1, 2, 2, 3])
NAMES = sorted(LOSSES)
CLASSES = 5
COMBINATIONS = [
    *((name, rule) for name in NAMES for rule in ("none", "relative")),
    *(
        (name, "gradient")
        for name in ("binomial", "contrastive", "triplet", "smooth_ap", "arcface")
    ),
    *((name, rule) for name in ("binomial", "multi_similarity") for rule in ("margin", "released")),
]


def batch(seed):
    return np.random.default_rng(seed).normal(size=(8, 9))


def proxies_for(name):
    loss = LOSSES[name]()
    shape = loss.proxy_shape(CLASSES, 9)
    return np.random.default_rng(11).normal(size=shape) if loss.on_proxies else None


def loss_of(x, labels, name, rule, sizes=SIZES):
    return core.boosted_loss(
        x, labels, proxies_for(name), group_sizes=sizes, loss=LOSSES[name](), rule=rule
    )


value_and_grad = jax.jit(jax.value_and_grad(loss_of), static_argnums=(2, 3, 4))


@pytest.mark.parametrize(("name", "rule"), COMBINATIONS)
@given(seed=st.integers(0, 10_000))
def test_loss_equals_the_loop_version(name, rule, seed):
    x = batch(seed)
    expected = oracle.metric_loss(x, LABELS, SIZES, name, rule, proxies_for(name))
    # ArcFace's slope grows without bound towards a cosine of 1, and float32's rounding with it.
    rel = 3e-3 if (name, rule) == ("arcface", "gradient") else 1e-4
    assert value_and_grad(x, LABELS, name, rule)[0] == pytest.approx(expected, rel=rel, abs=1e-6)


@pytest.mark.parametrize("name", NAMES)
def test_gradient_equals_finite_differences_of_the_loop_version(name):
    x, direction = batch(0), batch(1)
    ahead, behind = (
        oracle.metric_loss(x + h * direction, LABELS, SIZES, name, "none", proxies_for(name))
        for h in (1e-6, -1e-6)
    )
    slope = np.sum(value_and_grad(x, LABELS, name, "none")[1] * direction)
    assert slope == pytest.approx((ahead - behind) / 2e-6, rel=1e-3)


@pytest.mark.parametrize("name", NAMES)
@given(order=st.permutations(range(8)), scales=st.tuples(*[st.floats(0.01, 100)] * 3))
def test_loss_ignores_batch_order_and_learner_scale(name, order, scales):
    x = batch(2)
    changed = x[order] * np.repeat(scales, SIZES)
    assert value_and_grad(changed, LABELS[order], name, "relative")[0] == pytest.approx(
        float(value_and_grad(x, LABELS, name, "relative")[0]), rel=1e-4
    )


@pytest.mark.parametrize("rule", sorted(RULES))
def test_no_gradient_flows_through_the_weights(rule):
    x = batch(3)
    alone = value_and_grad(x[:, :2], LABELS, "binomial", "none", (2,))[1]
    together = value_and_grad(x, LABELS, "binomial", rule)[1][:, :2]
    np.testing.assert_allclose(together, alone / 3, rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("rule", ["relative", "gradient"])
def test_awkward_batches_give_finite_losses_and_gradients(name, rule):
    x = batch(4)
    separated = np.tile(np.eye(2)[LABELS % 2], 5)[:, :9] + 0.01
    cases = [
        (x, np.arange(8) % (8 if proxies_for(name) is None else CLASSES)),
        (x, np.zeros(8, int)),
        (np.ones_like(x), LABELS),
        (x * (np.arange(8) > 1)[:, None], LABELS),
        (separated, LABELS % 2),
    ]
    if (proxies := proxies_for(name)) is not None:  # Cosines of 1 and -1 with the own class.
        own = proxies.reshape(CLASSES, -1, 9)[LABELS, 0]
        cases += [(own, LABELS), (-own, LABELS)]
    for outputs, labels in cases:
        chex.assert_tree_all_finite(value_and_grad(outputs, labels, name, rule))


@pytest.mark.parametrize("name", ["multi_similarity", "smooth_ap", "arcface"])
def test_bfloat16_outputs_are_scored_in_float32(name):
    x = jnp.asarray(batch(4), jnp.bfloat16)
    value, gradient = value_and_grad(x, LABELS, name, "relative")
    assert value.dtype == jnp.float32
    exact = value_and_grad(np.float32(x), LABELS, name, "relative")[0]
    assert value == pytest.approx(float(exact), rel=1e-5)
    chex.assert_tree_all_finite(gradient)


def test_a_cold_smooth_ap_is_one_minus_the_mean_average_precision():
    cold = jax.jit(lambda x: core.plain_loss(x, LABELS, loss=core.smooth_ap(temperature=1e-6)))
    assert 1 - cold(batch(6)) == pytest.approx(retrieval_metrics(batch(6), LABELS)["map"], rel=1e-5)


@pytest.mark.parametrize(
    ("name", "option", "value"),
    [
        ("arcface", "margin", 28.6),
        ("arcface", "scale", 0),
        ("arcface", "sub_centres", 0),
        ("arcface", "sub_centres", 1.5),
        ("smooth_ap", "temperature", 0),
    ],
)
def test_a_constant_out_of_range_is_refused(name, option, value):
    with pytest.raises(ValueError, match=f"{option} .* not {value}"):
        LOSSES[name](**{option: value})


@pytest.mark.parametrize("shape", [(15, 9), (5, 2, 9), (5, 9, 3)])
def test_proxies_of_another_shape_are_refused(shape):
    with pytest.raises(ValueError, match=r"proxies of shape \(\d+, 3, 9\)"):
        core.plain_loss(batch(0), LABELS, np.ones(shape), loss=core.arcface())


class OwnLossTest(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    def test_a_users_pair_loss_is_boosted_by_its_own_derivative(self):
        loss = core.pairwise(lambda s, y: jnp.where(y, (s - 1) ** 2, jnp.maximum(s - 0.5, 0)))
        boosted = self.variant(
            lambda x: core.boosted_loss(x, LABELS, group_sizes=SIZES, loss=loss, rule="gradient")
        )
        expected = oracle.metric_loss(batch(5), LABELS, SIZES, "contrastive", "gradient")
        assert boosted(batch(5)) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("name", ["triplet", "smooth_ap"])
def test_no_batch_cubed_array_is_built(name):
    size = 512
    program = value_and_grad.lower(jnp.ones((size, 9)), jnp.arange(size) // 4, name, "gradient")
    assert program.compile().memory_analysis().temp_size_in_bytes < 40 * 4 * size**2


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("labels", [LABELS[:, None], LABELS[:1], LABELS[:-1], np.eye(8)])
def test_labels_of_another_shape_are_refused(name, labels):
    with pytest.raises(ValueError, match=r"labels of shape \(8,\)"):
        value_and_grad(batch(0), labels, name, "none")


@pytest.mark.parametrize(
    ("name", "label"), [*(("proxy_anchor", bad) for bad in (5, -1, 1.5)), ("binomial", np.nan)]
)
def test_a_label_that_names_no_class_is_refused_or_spoils_the_loss(name, label):
    labels = np.r_[LABELS[:-1], label]
    with pytest.raises(ValueError, match=f"Each label must be .* not {label}"):
        loss_of(batch(0), labels, name, "relative")
    value, gradient = value_and_grad(batch(0), labels, name, "relative")
    assert np.isnan(value)
    assert np.isnan(gradient).any()
