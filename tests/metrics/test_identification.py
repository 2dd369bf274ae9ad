import json

import numpy as np
import pytest

from bier_jax.metrics.embeddings import Embeddings
from bier_jax.metrics.scoring import score


@pytest.fixture
def found():
    random = np.random.default_rng(0)
    labels = random.integers(0, 60, 230)
    vectors = random.normal(size=(60, 8))[labels] + random.normal(0, 0.3, (230, 8))
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    return Embeddings(vectors, labels, groups=random.integers(0, 5, 230))


def sides(found, separate):
    """The queries, the gallery, and which pairs are of one class and of one group within it."""
    queries, gallery = (
        (found.take(slice(120)), found.take(slice(120, None))) if separate else 2 * [found]
    )
    same = queries.labels[:, None] == gallery.labels
    return queries, gallery, same, same & (queries.groups[:, None] == gallery.groups)


@pytest.mark.parametrize("separate", [False, True])
def test_the_share_identified_is_the_best_of_all_thresholds(found, separate):
    queries, gallery, same, kin = sides(found, separate)
    cosines = np.where(kin, -9, queries.vectors @ gallery.vectors.T)
    is_right = same[np.arange(len(same)), cosines.argmax(axis=1)]
    as_unknown, known = np.where(same, -9, cosines).max(axis=1), (same & ~kin).any(axis=1)
    metrics = score(queries, gallery if separate else None, identify=True)
    for percent in (1, 5):
        lines = [line for line in as_unknown if np.mean(as_unknown > line) <= percent / 100]
        best = max((is_right & (cosines.max(axis=1) > line))[known].mean() for line in lines)
        assert 0 < metrics[f"identified@{percent}%"] == pytest.approx(best)


def test_too_few_queries_give_no_share_and_a_collapsed_model_none_identified(found):
    assert score(found.take(slice(99)), None, identify=True)["identified@1%"] is None
    collapsed = Embeddings(np.ones((230, 8)) * found.vectors[0], found.labels)
    assert score(collapsed, None, identify=True)["identified@5%"] == 0


@pytest.mark.parametrize("separate", [False, True])
def test_reranking_expands_by_what_a_query_may_find(found, separate):
    queries, gallery, same, kin = sides(found, separate)
    precisions = []
    for query, is_same, is_kin in zip(queries.vectors, same, kin, strict=True):
        others, is_match = gallery.vectors[~is_kin], is_same[~is_kin]
        best = others[np.argsort(-others @ query)[:5]]
        hits = is_match[np.argsort(-others @ (query + (best @ query).clip(0) ** 3 @ best))]
        precisions += [hits[: hits.sum()].mean()] if hits.any() else []
    plain, metrics = (score(queries, gallery if separate else None, rerank=r) for r in (0, 1))
    assert plain["r_precision"] != metrics["r_precision"] == pytest.approx(np.mean(precisions))


def test_evaluate_shows_the_shares_and_says_when_it_reranks(bier, found, tmp_path):
    np.savez(tmp_path / "a.npz", embeddings=found.vectors, labels=found.labels)
    words = ["evaluate", f"--embeddings={tmp_path}/a.npz"]
    plain = json.loads(bier(*words, "--json"))
    assert f"identified@1% {plain['identified@1%']:.2%}" in " ".join(bier(*words).split())
    assert "reranked" not in plain
    assert json.loads(bier(*words, "--json", "--rerank"))["reranked"]
    assert bier(*words, "--rerank").startswith("reranked")
