import numpy as np
import pytest

from bier_jax.core.whitening import class_statistics, cosine_keeping_kernel, whitened_start
from bier_jax.training.cautious import CautiousJudge
from bier_jax.training.judge import Candidate


def candidate(step, merits, auroc=0.9):
    return Candidate(None, step, validation={"merits": merits, "auroc": auroc})


@pytest.mark.parametrize(
    ("challengers", "winner"),
    [
        ([candidate(1, [0.5, 0.5, 0.5])], None),
        ([candidate(1, [0.9, 0.4, 0.6])], None),
        ([candidate(1, [0.7, 0.71, 0.72])], 1),
        ([candidate(1, [0.7, 0.71, 0.72], auroc=0.88)], None),
        ([candidate(1, [0.7, 0.71, 0.72]), candidate(2, [0.9, 0.6, 0.7])], 2),
    ],
    ids=["tie", "noise", "clear gain", "gain that does harm", "any gain after a clear one"],
)
def test_the_backbone_gives_way_only_to_a_clear_and_harmless_gain(challengers, winner):
    backbone, judge = candidate(None, [0.5, 0.5, 0.5]), CautiousJudge(None, None, None, None, 8)
    assert judge.choose([backbone, *challengers], backbone.validation).step == winner


def test_a_narrower_backbone_keeps_the_cosines_of_directions_that_it_has_not_seen():
    random = np.random.default_rng(0)
    shared, new = random.normal(size=(1, 300)), random.normal(size=(200, 300))
    kernel = cosine_keeping_kernel(shared + random.normal(size=(5, 300)), 100)

    def cosines(x):
        x = x / np.linalg.norm(x, axis=1)[:, None]
        return x @ x.T

    assert abs((cosines((shared + new) @ kernel) - cosines(shared + new)).mean()) < 0.02


def test_whitening_with_no_centring_orders_its_axes_by_the_uncentred_outputs():
    features = np.random.default_rng(0).normal(3, 1, (200, 5))
    statistics = class_statistics(features, np.arange(200) % 10)
    head = whitened_start(statistics, shrinkage=0.5, group_sizes=[5], centring=0.25).head()
    np.testing.assert_allclose(head["mean"], features.mean(0) / 4, rtol=1e-5)
    outputs = (features - head["mean"]) @ head["kernel"]
    moments = outputs.T @ outputs / 200
    np.testing.assert_allclose(moments, np.diag(np.sort(np.diag(moments))[::-1]), atol=1e-4)
