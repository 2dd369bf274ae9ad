import concurrent.futures
import json
import re
import sys
import threading
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from bier_jax.errors import UserError
from bier_jax.metrics import ranks, ranks_by_counting, ranks_by_sorting, ranks_on_device
from bier_jax.metrics.retrieval import retrieval_metrics

KS = (1, 2, 4, 8, 16, 32)


def full_sort(queries, labels, gallery=None, gallery_labels=None, left_out=None):
    """The metrics by their definitions, in float64, with matches last among equal scores."""
    among_themselves = gallery is None
    gallery = np.asarray(queries if among_themselves else gallery, np.float64)
    gallery_labels = np.asarray(labels if among_themselves else gallery_labels)
    lengths = np.maximum(np.linalg.norm(gallery, axis=1), 1e-300)
    rows = []
    for index, (query, label) in enumerate(zip(queries, labels, strict=True)):
        scores, same = (gallery * query).sum(axis=1) / lengths, gallery_labels == label
        gone = np.zeros(len(gallery), bool) if left_out is None else left_out[index] & same
        if among_themselves:
            gone[index] = True
        scores, same = scores[~gone], same[~gone]
        hits, r = same[np.lexsort((same, -scores))], same.sum()
        if r:
            precision = hits * np.cumsum(hits) / np.arange(1, len(hits) + 1)
            recalls = [hits[:k].any() for k in KS]
            rows.append([*recalls, precision[:r].sum() / r, hits[:r].mean(), precision.sum() / r])
    names = [f"recall@{k}" for k in KS] + ["map@r", "r_precision", "map"]
    counts = {"queries": len(rows), "queries_without_match": len(queries) - len(rows)}
    return dict(zip(names, np.mean(rows, axis=0), strict=True)) | counts


def clustered(class_sizes, width=16, noise=1.0, seed=0):
    rng = np.random.default_rng(seed)
    labels = rng.permutation(np.repeat(np.arange(len(class_sizes)), class_sizes))
    centres = rng.normal(size=(len(class_sizes), width))
    vectors = centres[labels] + noise * rng.normal(size=(len(labels), width))
    return vectors.astype(np.float32), labels


def assert_equals_full_sort(vectors, labels, tolerance=1e-9, **gallery):
    expected = full_sort(vectors, labels, **gallery)
    assert retrieval_metrics(vectors, labels, **gallery) == pytest.approx(expected, abs=tolerance)


def take_path(name, monkeypatch):
    """Forces one way of ranking, with blocks so small that a test spans several."""
    monkeypatch.setattr(ranks, "_use_device", lambda pairs: name == "device")
    monkeypatch.setattr(ranks, "_MIN_QUERIES_FOR_COUNTING", 1 if name == "counting" else np.inf)
    monkeypatch.setattr(ranks_by_counting, "_TILE", 16)
    monkeypatch.setattr(ranks_by_sorting, "_MAX_STRIP_ROWS", 13)
    monkeypatch.setattr(ranks_by_sorting, "_SCORES_IN_CACHE", 400)
    monkeypatch.setattr(ranks_on_device, "_SCORES_IN_MEMORY", 4000)


@pytest.fixture(params=["sorting", "counting", "device"])
def every_path(request, monkeypatch):
    take_path(request.param, monkeypatch)


@pytest.mark.parametrize("path", ["sorting", "counting"])
@settings(
    max_examples=30,
    derandomize=True,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(
    sizes=st.lists(st.integers(1, 18), max_size=9),
    width=st.integers(6, 40),
    copies=st.integers(0, 4),
    seed=st.integers(0, 99),
)
def test_metrics_equal_a_full_sort(path, monkeypatch, sizes, width, copies, seed):
    take_path(path, monkeypatch)
    vectors, labels = clustered([2, *sizes], width, noise=2.0, seed=seed)
    sources, targets = np.random.default_rng(seed).integers(len(labels), size=(2, copies))
    vectors[targets] = vectors[sources]
    assert_equals_full_sort(vectors, labels)


def test_full_size_blocks_equal_a_full_sort():
    vectors, labels = clustered([1] * 9 + [2, 3, 7, 12] * 50 + [90], width=24)
    # Far down the ranking, a few pairs of scores are closer than float32 resolves.
    assert_equals_full_sort(vectors, labels, tolerance=1e-6)


def test_worked_example():
    angles = np.radians([0, 10, 25, 45])
    vectors = np.stack([np.cos(angles), np.sin(angles)], axis=1)
    # The matches of the three queries of class "a" have ranks (2, 3), (2, 3) and (1, 3).
    metrics = retrieval_metrics(vectors, ["a", "b", "a", "a"], ks=(1, 2))
    assert metrics == pytest.approx(
        {
            "recall@1": 1 / 3,
            "recall@2": 1,
            "map@r": (1 / 4 + 1 / 4 + 1 / 2) / 3,
            "r_precision": 1 / 2,
            "map": (2 * (1 / 2 + 2 / 3) + (1 + 2 / 3)) / 6,
            "queries": 3,
            "queries_without_match": 1,
        }
    )
    assert json.loads(json.dumps(metrics)) == metrics


@pytest.mark.usefixtures("every_path")
class TestEveryPath:
    def test_singletons_are_searched_but_are_no_queries(self):
        vectors, labels = clustered([1] * 30 + [2, 3, 5, 11, 20])
        assert retrieval_metrics(vectors, labels)["queries_without_match"] == 30
        assert_equals_full_sort(vectors, labels)

    def test_a_class_larger_than_any_k(self):
        assert_equals_full_sort(*clustered([260, 40, 3]), tolerance=1e-6)

    def test_separate_gallery_that_lacks_some_classes(self):
        vectors, labels = clustered([1, 1, 1, 2, 2, 4, 9, 30, 40])
        gallery = {"gallery": vectors[40:], "gallery_labels": labels[40:]}
        assert full_sort(vectors[:40], labels[:40], **gallery)["queries_without_match"] > 0
        assert_equals_full_sort(vectors[:40], labels[:40], **gallery)

    @pytest.mark.parametrize("value", [0.0, 0.3])
    def test_a_collapsed_model_scores_nothing(self, value):
        metrics = retrieval_metrics(np.full((75, 700), value), np.arange(75) // 3)
        assert metrics["recall@32"] == metrics["map@r"] == metrics["r_precision"] == 0

    def test_a_copy_in_another_class_beats_the_match_in_any_block(self):
        vectors, labels = clustered([2] * 23, width=515, noise=0.1)
        vectors, labels = np.vstack([vectors, 4 * vectors]), np.r_[labels, 100 + np.arange(46)]
        metrics = retrieval_metrics(vectors, labels)
        # First comes the query's own copy, then the match's copy, then the match.
        assert (metrics["recall@2"], metrics["map"]) == (0, pytest.approx(1 / 3))

    def test_binary_codes_tie_exactly(self):
        vectors, labels = clustered([3, 5, 8] * 6, width=48, noise=2.0)
        assert_equals_full_sort(np.sign(vectors), labels)

    def test_zero_vectors_have_similarity_zero(self):
        vectors, labels = clustered([4] * 10)
        vectors[[3, 17]] = 0
        assert_equals_full_sort(vectors, labels)

    @pytest.mark.parametrize("sizes", [[1, 2, 3, 6, 6, 9, 20], [1, 2]])
    def test_hosts_share_the_queries(self, sizes):
        vectors, labels = clustered(sizes)
        parts, barrier = [None] * 3, threading.Barrier(3, timeout=60)

        def run(host):
            def gather(part):
                parts[host] = jnp.asarray(part)
                barrier.wait()
                return jnp.stack(parts)

            return retrieval_metrics(vectors, labels, share=(host, 3), gather=gather)

        with concurrent.futures.ThreadPoolExecutor(3) as pool:
            results = list(pool.map(run, range(3)))
        assert results == [pytest.approx(full_sort(vectors, labels), abs=1e-12)] * 3


def test_the_device_compiles_once_for_repeated_calls(monkeypatch, caplog):
    take_path("device", monkeypatch)
    with jax.log_compiles():
        for seed in range(3):
            retrieval_metrics(*clustered([5] * 21, seed=seed))
    assert len(re.findall(r"Finished XLA compilation of \S*_count_beaten", caplog.text)) == 1


@pytest.mark.parametrize(("dtype", "exponent"), [(np.float32, 36), (np.float64, 300)])
def test_magnitudes_do_not_matter(dtype, exponent):
    vectors, labels = clustered([5] * 8)
    scales = np.logspace(-exponent, exponent, len(labels), dtype=dtype)[:, None]
    assert retrieval_metrics(vectors * scales, labels) == pytest.approx(full_sort(vectors, labels))


def test_lists_jax_arrays_and_string_labels_and_the_input_is_left_alone():
    vectors, labels = clustered([5] * 8)
    rounded = jnp.asarray(vectors, jnp.bfloat16)
    vectors = np.asarray(rounded, np.float32)
    vectors.flags.writeable = False
    expected = pytest.approx(retrieval_metrics(vectors, labels))
    assert retrieval_metrics(rounded, jnp.asarray(labels)) == expected
    assert retrieval_metrics(vectors.tolist(), [f"é{label}" for label in labels]) == expected
    assert retrieval_metrics(np.asfortranarray(vectors), labels.astype(object)) == expected


@pytest.mark.parametrize("class_size", [4, 3000])
def test_memory_stays_far_below_the_similarity_matrix(class_size, monkeypatch):
    monkeypatch.setattr("bier_jax.metrics.threads.worker_count", lambda: 2)
    vectors, labels = clustered([class_size] * (9000 // class_size), width=8)
    tracemalloc.start()
    retrieval_metrics(vectors, labels)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 4 * len(labels) ** 2 / 8


def test_nmi_tells_clean_clusters_from_a_collapse():
    vectors, labels = clustered([10] * 4, noise=0.01)
    assert "nmi" not in retrieval_metrics(vectors, labels)
    assert retrieval_metrics(vectors, labels, nmi=True)["nmi"] == pytest.approx(1)
    assert retrieval_metrics(np.ones_like(vectors), labels, nmi=True)["nmi"] == 0


def test_nmi_names_the_extra_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "sklearn", None)
    with pytest.raises(UserError, match=r"bier_jax\[nmi\]"):
        retrieval_metrics(*clustered([2, 2]), nmi=True)


EYE = np.eye(3)


@pytest.mark.parametrize(
    ("vectors", "labels", "options", "message"),
    [
        (EYE, [0, 1, 2], {}, "No query has a match"),
        (EYE, [0, 0, 1], {"gallery": EYE, "gallery_labels": [2, 2, 3]}, "No query has a match"),
        ([[1, 0], [np.nan, 1], [np.inf, 0]], [0, 0, 1], {}, "2 of the 3 .* not finite.* row 1"),
        (EYE, [0, 0, 1], {"gallery": np.eye(2), "gallery_labels": [0, 1]}, "width 3 .* width 2"),
        (EYE, [0, 0], {}, "one label for each vector"),
        (EYE, None, {}, "labels are missing"),
        (EYE, [0, 0, 1], {"gallery": EYE}, "gallery labels are missing"),
        (EYE, [0, 0, 1], {"gallery_labels": [0]}, "no gallery"),
        (EYE, ["a", "a", ""], {}, "missing, the first in row 2"),
        (EYE, ["a", float("nan"), "a"], {}, "missing, the first in row 1"),
        (EYE, [None, 1, 1], {}, "missing, the first in row 0"),
        (EYE, np.array([1, 1, np.nan]), {}, "missing, the first in row 2"),
        ([1.0, 2.0], [0, 0], {}, "one vector a row"),
        (np.empty((0, 4)), [], {}, "one vector a row"),
        ([[1, 2], [3]], [0, 0], {}, "same width"),
        ([["a"], ["b"]], [0, 0], {}, "real numbers"),
        (EYE, [0, 0, 1], {"ks": (0,)}, "from 1 up"),
        (EYE, [0, 0, 1], {"share": (0, 2)}, "gather"),
    ],
)
def test_bad_input_is_named(vectors, labels, options, message):
    with pytest.raises(UserError, match=message):
        retrieval_metrics(vectors, labels, **options)
