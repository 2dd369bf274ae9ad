"""Opt-in: BIER_REFERENCE names a JSON file with one batch and the values that it must give."""

import json
import os
from pathlib import Path

import numpy as np
import pytest

from bier_jax import core
from bier_jax.core.losses import LOSSES
from tests.core import oracle


@pytest.mark.skipif("BIER_REFERENCE" not in os.environ, reason="BIER_REFERENCE is not set")
def test_product_and_oracle_give_every_reference_value():
    given = json.loads(Path(os.environ["BIER_REFERENCE"]).read_text())
    x, labels = np.array(given["embeddings"]), np.array(given["labels"])
    sizes = given["group_sizes"]
    regressors = [{k: np.array(v) for k, v in g.items()} for g in given["regressors"].values()]

    def check(expected, product, loops):
        np.testing.assert_allclose(product, expected, rtol=1e-5, atol=1e-7)
        np.testing.assert_allclose(loops, expected, rtol=0, atol=1e-7)

    check(given["learner_weights"], core.learner_weights(3), list(map(oracle.running, np.eye(3))))
    check(
        given["ensemble_score_of_image_0"],
        core.ensemble_score(x, group_sizes=sizes)[0],
        [oracle.running(oracle.scores(x[0], other, sizes)) for other in x],
    )
    for key, expected in given["metric_loss"].items():
        name, rule = key.split("/")
        check(
            expected,
            core.boosted_loss(x, labels, group_sizes=sizes, loss=LOSSES[name](), rule=rule),
            oracle.metric_loss(x, labels, sizes, name, rule),
        )
    check(
        given["activation_suppression"],
        core.activation_suppression(x, group_sizes=sizes),
        oracle.activation_suppression(x, sizes),
    )
    check(
        given["adversarial_similarity"],
        core.adversarial_similarity(x, regressors, group_sizes=sizes),
        oracle.adversarial_similarity(x, regressors, sizes),
    )
    check(
        given["regressor_penalty"],
        core.regressor_penalty(regressors),
        oracle.regressor_penalty(regressors),
    )
