import math

import chex
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bier_jax import core
from tests.core import oracle

SIZES = (2, 3, 4)
X = np.random.default_rng(0).normal(size=(6, 9))
SCORES = np.array([[oracle.scores(a, b, SIZES) for b in X] for a in X])


@given(st.integers(1, 50))
def test_learner_weights_are_the_unrolled_running_score_and_sum_to_one(learners):
    etas = [2 / (m + 1) for m in range(1, learners + 1)]
    expected = [eta * math.prod(1 - e for e in etas[m + 1 :]) for m, eta in enumerate(etas)]
    assert core.learner_weights(learners) == pytest.approx(expected)
    assert sum(core.learner_weights(learners)) == pytest.approx(1)


@given(st.integers(1, 12), st.integers(0, 4096))
def test_derived_groups_fill_the_width(learners, spare):
    sizes = core.derive_group_sizes(learners + spare, learners)
    assert (len(sizes), sum(sizes)) == (learners, learners + spare)
    assert min(sizes) >= 1


def test_more_learners_than_dimensions_are_refused():
    with pytest.raises(ValueError, match="2 dimensions"):
        core.derive_group_sizes(2, 3)


class EnsembleTest(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    def test_dot_product_is_the_ensemble_score(self):
        expected = np.apply_along_axis(oracle.running, 2, SCORES)
        vectors = self.variant(lambda x: core.ensemble_embedding(x, group_sizes=SIZES))(X)
        np.testing.assert_allclose(vectors @ vectors.T, expected, atol=1e-6)
        np.testing.assert_allclose(core.ensemble_score(X, group_sizes=SIZES), expected, atol=1e-6)

    def test_paper_weighting_squares_the_weights(self):
        vectors = core.ensemble_embedding(X, group_sizes=SIZES, weighting="paper")
        expected = SCORES @ np.array([1 / 36, 1 / 9, 1 / 4])
        np.testing.assert_allclose(vectors @ vectors.T, expected, atol=1e-6)
