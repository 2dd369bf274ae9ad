import numpy as np
import pytest

from bier_jax.errors import UserError
from bier_jax.metrics.diagnostics import correlation_matrix, correlations, learner_metrics
from bier_jax.metrics.embeddings import Embeddings
from bier_jax.metrics.task import make_task

LABELS = np.repeat(np.arange(4), 5)
PERFECT = Embeddings(np.eye(4)[LABELS], LABELS)


@pytest.mark.parametrize("with_gallery", [False, True])
def test_a_collapsed_and_a_perfect_learner(with_gallery):
    vectors = np.hstack([np.ones((20, 2)), np.eye(4)[LABELS], np.ones((20, 3))])
    gallery = Embeddings(vectors[::5], LABELS[::5]) if with_gallery else None
    assert learner_metrics(make_task(Embeddings(vectors, LABELS), gallery), (2, 4, 3)) == {
        "learner_recall@1": [0, 1, 0],
        "prefix_recall@1": [0, 1, 1],
        "prefix_map@r": [0, 1, 1],
    }


def test_known_ensemble_metrics_are_reused():
    known = {"recall@1": 0.5, "map@r": 0.25}
    metrics = learner_metrics(make_task(PERFECT), (2, 2), ensemble=known)
    assert (metrics["prefix_recall@1"][-1], metrics["prefix_map@r"][-1]) == (0.5, 0.25)


def test_correlation_matrix_equals_numpys():
    rng = np.random.default_rng(0)
    vectors = rng.normal(size=(5000, 6)) @ rng.normal(size=(6, 6)) + 100
    np.testing.assert_allclose(correlation_matrix(vectors), np.corrcoef(vectors.T), atol=1e-5)


def test_constant_dimensions_correlate_with_nothing():
    np.testing.assert_array_equal(correlation_matrix(np.full((7, 3), 0.1)), np.eye(3))


def test_twin_learners_and_independent_ones():
    first, second = np.random.default_rng(0).normal(size=(2, 4000, 4))
    # Each dimension has one twin, among 4 of the other learner and 7 in all.
    assert correlations(np.hstack([first, -first]), (4, 4)) == pytest.approx(
        {"learner_correlation": 1 / 4, "dimension_correlation": 1 / 7, "score_correlation": 1},
        abs=0.02,
    )
    independent = correlations(np.hstack([first, second]), (4, 4))
    assert list(independent.values()) == pytest.approx([0, 0, 0], abs=0.02)


def test_one_learner_has_no_learner_correlation():
    assert correlations([[1, 2], [2, 4], [4, 8]], (2,)) == {
        "learner_correlation": None,
        "dimension_correlation": pytest.approx(1),
        "score_correlation": None,
    }


def test_group_sizes_must_cover_the_width():
    with pytest.raises(UserError, match="add up to the width 4"):
        learner_metrics(make_task(PERFECT), (1, 2))
