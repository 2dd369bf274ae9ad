import jax.numpy as jnp
import numpy as np
import pytest

from bier_jax.training.optimizer import Rates, make_optimizer, rate_factor

RATES = Rates(backbone=0.01, head=0.1, weight_decay=0.0, steps=100, warmup_steps=4)


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        ("constant", {0: 0.25, 3: 1, 99: 1}),
        ("cosine", {0: 0.25, 50: 0.5, 100: 0}),
        ("halving", {24: 1, 25: 0.5, 50: 0.25, 99: 0.125}),
    ],
)
def test_the_rate_warms_up_and_decays(schedule, expected):
    found = {step: float(rate_factor(jnp.array(step), schedule, RATES)) for step in expected}
    assert found == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("name", ["adamw", "adam", "sgd"])
def test_each_part_moves_at_its_own_rate(name):
    parts = {part: part for part in ("backbone", "head", "frozen")}
    ones = dict.fromkeys(parts, jnp.ones(()))
    optimizer = make_optimizer(name, "constant", RATES, parts)
    updates, _ = optimizer.update(ones, optimizer.init(ones), ones)
    np.testing.assert_allclose([updates[part] for part in parts], [-0.0025, -0.025, 0], rtol=1e-4)
