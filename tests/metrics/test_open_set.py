import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from bier_jax.metrics.embeddings import Embeddings
from bier_jax.metrics.open_set import open_set_scores, summary


def average_precision_at_r(scores, is_match):
    hits = is_match[np.argsort(-scores)][: is_match.sum()]
    return sum(hits[: k + 1].mean() for k in np.flatnonzero(hits)) / is_match.sum()


def test_the_figures_follow_their_definitions():
    random = np.random.default_rng(0)
    stored, asked = np.arange(20) % 5, random.permutation(np.arange(32) % 8)
    centres = random.normal(size=(8, 6))
    gallery, queries = (centres[y] + random.normal(size=(len(y), 6)) for y in (stored, asked))
    found = summary([open_set_scores(Embeddings(queries, asked), Embeddings(gallery, stored))])

    gallery, queries = (x / np.linalg.norm(x, axis=1)[:, None] for x in (gallery, queries))
    known = [
        average_precision_at_r(gallery @ queries[i], stored == asked[i])
        for i in np.flatnonzero(asked < 5)
    ]
    new = [
        average_precision_at_r(np.delete(queries @ queries[i], i), np.delete(asked == asked[i], i))
        for i in np.flatnonzero(asked >= 5)
    ]
    assert found["auroc"] == pytest.approx(roc_auc_score(asked < 5, (queries @ gallery.T).max(1)))
    assert (found["known_map@r"], found["new_map@r"]) == pytest.approx(
        (np.mean(known), np.mean(new))
    )
    assert len(found["merits"]) == 8


def test_a_collapsed_model_tells_nothing():
    same = np.ones((4, 3))
    scores = open_set_scores(
        Embeddings(same, np.array([0, 1, 2, 2])), Embeddings(same, np.arange(4) % 2)
    )
    found = summary([scores])
    assert (found["auroc"], found["known_map@r"], found["new_map@r"]) == (0.5, 0, 0)
