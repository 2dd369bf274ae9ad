import collections
import json
import shutil

import numpy as np
import pytest

import bier_jax
from benchmarks.gallery_speed import write_gallery
from bier_jax import UserError, files
from bier_jax.gallery import search


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


def clustered(count, classes, seed=0):
    random = np.random.default_rng(seed)
    labels = np.arange(count) % classes
    vectors = random.normal(size=(classes, 12))[labels] + random.normal(0, 0.4, (count, 12))
    return unit(vectors).astype(np.float32), labels


def ids(matches):
    return [match["id"] for match in matches]


@pytest.mark.parametrize("rerank", [False, True])
@pytest.mark.parametrize("per_label", [None, 1, 2])
@pytest.mark.parametrize("where", [{}, {"shelf": 3}, {"shelf": "1", "label": "4"}, {"label": "x"}])
def test_matches_are_those_of_a_plain_loop(model, tmp_path, monkeypatch, where, per_label, rerank):
    monkeypatch.setattr(search, "_ROWS_AT_ONCE", 64)
    monkeypatch.setattr(search, "_SPARE_FACTOR", 2)
    vectors, labels = clustered(703, classes=7)
    write_gallery(tmp_path / "g.db", model, vectors[3:], labels[3:])
    rows = [
        (row + 1, vector.astype(float), label)
        for row, (vector, label) in enumerate(zip(vectors[3:], labels[3:], strict=True))
        if str(where.get("shelf", row % 10)) == str(row % 10)
        and where.get("label", str(label)) == str(label)
    ]
    options = {"where": where, "per_label": per_label, "rerank": rerank}
    found = model.open_gallery(tmp_path / "g.db").search_vectors(vectors[:3], 9, **options)
    for query, matches in zip(vectors, found, strict=False):
        if rerank:
            best = sorted((row[1] for row in rows), key=lambda vector: -vector @ query)[:5]
            query = unit(query + sum(max(vector @ query, 0) ** 3 * vector for vector in best))
        seen, expected = collections.Counter(), {}
        for id, vector, label in sorted(rows, key=lambda row: -row[1] @ query):
            seen[label] += 1
            if seen[label] <= (per_label or 999) and len(expected) < 9:
                expected[id] = vector @ query
        assert ids(matches) == list(expected)
        assert [at["score"] for at in matches] == pytest.approx(list(expected.values()), abs=1e-5)


def test_a_large_gallery_gets_an_index_that_follows_it(model, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(search, "EXACT_UP_TO", 1000)
    monkeypatch.setenv("BIER_CACHE", str(tmp_path))
    caplog.set_level("INFO", "bier_jax")
    vectors, labels = clustered(4100, classes=200)
    queries, file = vectors[4000:], tmp_path / "g.db"

    def recall(count):
        found = model.open_gallery(file).search_vectors(queries, 10)
        exact = np.argsort(-queries @ vectors[:count].T)[:, :10] + 1
        return np.mean([np.isin(*sides) for sides in zip(exact, map(ids, found), strict=True)])

    for count in (3000, 4000):
        write_gallery(file, model, vectors[:count], labels[:count])
        assert recall(count) >= 0.98
    assert caplog.text.count("Building a search index") == 1
    (cached,) = files.cache_dir("galleries").iterdir()
    cached.write_bytes(b"damaged")
    assert recall(4000) >= 0.98
    assert caplog.text.count("Building a search index") == 2

    gallery = model.open_gallery(file)
    (found,) = gallery.search_vectors(queries[0], 30, where={"label": 77})
    assert ids(found) == (78 + 200 * np.argsort(-vectors[77:4000:200] @ queries[0])).tolist()
    assert len(gallery.search_vectors(queries[0], 1500)[0]) == 1500
    approximate = gallery.identify_vectors(queries)
    monkeypatch.undo()
    exact = model.open_gallery(file).identify_vectors(queries)
    confidences = [[at["confidence"] for at in side] for side in (approximate, exact)]
    np.testing.assert_allclose(*confidences, atol=0.01)


def test_an_npz_gives_labels_and_paths_that_open_from_elsewhere(bier, shop, model, monkeypatch):
    bier("embed", f"--model={model.source}", "--out=g.npz", "photos")
    monkeypatch.chdir("photos")
    words = ["--gallery=../g.npz", "--where=label=class 02", "--per-label=1", "class 02/3.png"]
    (match,) = json.loads(bier("search", f"--model={model.source}", "--json", *words))["matches"]
    assert (match["path"], match["label"]) == (str(shop / "photos/class 02/3.png"), "class 02")
    assert "Give --model" in bier("search", *words, status=2)


def test_fewer_learners_search_a_whole_gallery_and_make_their_own(bier, shop, model):
    bier_jax.index("photos", "whole.db", model)
    bier("index", f"--model={model.source}", "--learners=1", "--gallery=short.db", "photos")
    shutil.copy("photos/class 00/0.png", "query.png")
    short = bier("search", "--gallery=short.db", "query.png")
    assert short == bier("search", "--gallery=whole.db", "--learners=1", "query.png")
    assert short.splitlines()[1] == "   1   1.0000  photos/class 00/0.png  label=class 00"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"where": {"shelv": "1"}}, "Did you mean 'shelf'"),
        ({"per_label": 0}, "1 or more"),
        ({"k": 0}, "1 or more"),
    ],
)
def test_a_mistaken_option_is_named_even_with_no_query(model, tmp_path, options, message):
    write_gallery(tmp_path / "g.db", model, *clustered(20, classes=2))
    with pytest.raises(UserError, match=message):
        model.open_gallery(tmp_path / "g.db").search([], **options)
