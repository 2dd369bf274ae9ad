import tracemalloc

import numpy as np
import pytest

from bier_jax.errors import UserError
from bier_jax.metrics import neighbours
from bier_jax.metrics.neighbours import nearest


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


@pytest.mark.parametrize("k", [1, 5, 20, 1000])
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_neighbours_equal_a_full_sort(k, dtype, monkeypatch):
    monkeypatch.setattr(neighbours, "_GALLERY_BLOCK", 16)
    monkeypatch.setattr(neighbours, "_QUERY_BLOCK", 4)
    rng = np.random.default_rng(0)
    queries = rng.normal(size=(9, 12))
    gallery = (rng.normal(size=(50, 12)) * rng.uniform(0.1, 10, (50, 1))).astype(dtype)
    cosines = unit(queries) @ unit(gallery.astype(np.float64)).T
    scores, indices = nearest(queries, gallery, k)
    np.testing.assert_array_equal(indices, np.argsort(-cosines)[:, :k])
    np.testing.assert_allclose(scores, -np.sort(-cosines)[:, :k], atol=1e-6)


def test_zero_huge_and_tiny_gallery_vectors():
    scores, indices = nearest([[1, 0]], [[0, 0], [3e200, 4e200], [1e-200, 0], [-1, 0]], 4)
    assert indices.tolist() == [[2, 1, 0, 3]]
    np.testing.assert_allclose(scores, [[1, 0.6, 0, -1]], atol=1e-6)


def test_the_gallery_is_not_copied():
    gallery = np.random.default_rng(0).random((40_000, 64), np.float32)
    tracemalloc.start()
    _, indices = nearest(gallery[-1:], gallery, 5)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert indices[0, 0] == len(gallery) - 1
    assert peak < gallery.nbytes / 10


@pytest.mark.parametrize(
    ("queries", "gallery", "k", "message"),
    [
        ([[1, 0]], [[1, 0]], 0, "1 or more"),
        ([[1, 0]], [[1, 0, 0]], 1, "width 2 .* width 3"),
        ([[1, 0]], [[1, 0], [np.nan, 0]], 1, "gallery vectors are not finite.* row 1"),
        ([[np.inf, 0]], [[1, 0]], 1, "queries are not finite"),
    ],
)
def test_bad_input_is_named(queries, gallery, k, message):
    with pytest.raises(UserError, match=message):
        nearest(queries, gallery, k)


@pytest.mark.parametrize("distinct", [1, 3, 40])
def test_equal_vectors_tie_exactly_and_come_lowest_row_first(distinct, monkeypatch):
    monkeypatch.setattr(neighbours, "_GALLERY_BLOCK", 77)
    rng = np.random.default_rng(0)
    queries, vectors = rng.normal(size=(3, 515)), rng.normal(size=(distinct, 515))
    which = rng.integers(distinct, size=301)
    expected = np.argsort(-(queries @ unit(vectors).T)[:, which], kind="stable")
    for k in (1, 2, 7, 120, 301):
        np.testing.assert_array_equal(nearest(queries, vectors[which], k)[1], expected[:, :k])


def test_binary_codes_at_one_distance_come_lowest_row_first():
    codes = np.random.default_rng(0).choice([-1, 1], (400, 24))
    expected = np.argsort(-codes[:9] @ codes.T, kind="stable")
    for k in (3, 50, 400):
        np.testing.assert_array_equal(nearest(codes[:9], codes, k)[1], expected[:, :k])
