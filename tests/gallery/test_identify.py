import dataclasses
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import bier_jax
from bier_jax import UserError
from bier_jax.metrics.embeddings import Embeddings
from bier_jax.model.extractor import VectorExtractor
from bier_jax.model.file import save_model
from bier_jax.model.model import Strangers, untrained_model

WIDTH = 16


@pytest.fixture(scope="module")
def untrained(tmp_path_factory):
    save_model(folder := tmp_path_factory.mktemp("model"), untrained_model(VectorExtractor(WIDTH)))
    return bier_jax.load(folder)


def changed(embedder, folder, **changes):
    save_model(folder, dataclasses.replace(embedder.model, **changes))
    return bier_jax.load(folder)


def photos_of(centres, each, random):
    vectors = centres.repeat(each, axis=0) + random.normal(0, 0.15, (each * len(centres), WIDTH))
    return Embeddings(vectors, np.arange(len(centres)).repeat(each))


def named(gallery, vectors, rate):
    verdicts = gallery.identify_vectors(vectors, false_accept=rate, k=1)
    assert all((at["confidence"] >= 1 - rate) == bool(at["label"]) for at in verdicts)
    return np.array([verdict["label"] or "" for verdict in verdicts])


@pytest.mark.parametrize(("classes", "each"), [(60, 8), (120, 1)])
@pytest.mark.parametrize("rate", [0.01, 0.05])
def test_unknowns_pass_at_about_the_rate_and_known_ones_are_named(untrained, classes, each, rate):
    accepted, right = [], []
    for random in map(np.random.default_rng, range(20)):
        centres = random.normal(size=(classes + 200, WIDTH))
        gallery = untrained.open_gallery(photos_of(centres[:classes], each, random))
        known, new = (
            photos_of(centres[:classes], 1, random),
            photos_of(centres[classes:], 1, random),
        )
        accepted.append(named(gallery, new.vectors, rate) != "")
        right.append(named(gallery, known.vectors, rate) == known.labels.astype(str))
    assert rate / 10 < np.mean(accepted) < 1.5 * rate
    assert np.mean(right) > 0.95


def test_a_model_that_has_learnt_the_gallery_by_heart_keeps_the_promise(untrained, tmp_path):
    """Its classes lie at right angles, while an unknown falls somewhere among them."""
    random = np.random.default_rng(0)
    stored = photos_of(4 * np.vstack([np.eye(WIDTH), -np.eye(WIDTH)]), 8, random)
    earlier, new = random.normal(size=(2, 1000, WIDTH))
    assert np.mean(named(untrained.open_gallery(stored), new, 0.05) != "") > 0.5

    first_fit = untrained.open_gallery(stored.take(slice(128))).search_vectors(earlier, 1)
    scores = np.float32([[matches[0]["score"]] for matches in first_fit])
    trained_on = np.arange(256, dtype="u8")
    strangers = Strangers(scores, np.arange(1000), np.array([128]), np.array([False]))
    model = changed(untrained, tmp_path, trained_on=trained_on, strangers=strangers)
    assert 0.025 < np.mean(named(model.open_gallery(stored), new, 0.05) != "") < 0.075
    with pytest.raises(UserError, match="Train it again"):
        named(changed(model, tmp_path, strangers=None).open_gallery(stored), new, 0.05)


def test_a_tuned_model_allows_for_strangers_that_come_nearer_than_its_own(untrained, tmp_path):
    random = np.random.default_rng(0)
    stored = photos_of(random.normal(size=(200, WIDTH)), 1, random)
    new, shares = random.normal(size=(2000, WIDTH)), []
    for is_tuned in (False, True):
        far = Strangers(np.zeros((9, 1), "f4"), np.arange(9), np.array([9]), np.array([is_tuned]))
        model = changed(untrained, tmp_path, trained_on=np.arange(9, dtype="u8"), strangers=far)
        shares.append(np.mean(named(model.open_gallery(stored), new, 0.2) != ""))
    # Three quarters of a deviation past a normal's top fifth leaves 5.6%.
    assert 0.1 < shares[0] < 0.25 and 0.02 < shares[1] < 0.09


def test_a_run_stores_how_near_its_unseen_classes_came(model, finished_run, photos):
    scores, classes, (searched,), (is_tuned,) = model.model.strangers
    assert is_tuned
    paths = np.array(sorted(map(str, photos.glob("*/*"))))
    vectors, tested = model.embed(paths.tolist()), np.load(finished_run / "embeddings.npz")
    # A validation class is not told from a training class here, so each score is looked for.
    cosines = tested["embeddings"] @ vectors[~np.isin(paths, tested["paths"])].T
    assert all(np.abs(row[:, None] - scores[:, -1]).min() < 1e-4 for row in cosines)
    assert searched == len(model.model.trained_on) == 144 - len(scores) == 144 - 6 * len({*classes})


@pytest.mark.parametrize(
    ("classes", "each", "lowest"), [(81, 1, 0.013), (7, 50, 0.25), (12, 9, 0.04)]
)
def test_a_small_gallery_names_the_rate_that_it_supports(untrained, classes, each, lowest):
    random = np.random.default_rng(0)
    stored = photos_of(random.normal(size=(classes, WIDTH)), each, random)
    gallery = untrained.open_gallery(stored)
    with pytest.raises(UserError, match=f"--false-accept={lowest},"):
        gallery.identify_vectors(stored.vectors)
    assert gallery.lowest_false_accept == lowest
    assert named(gallery, stored.vectors[:1], lowest) == ["0"]


def test_a_photo_with_no_label_is_a_match_and_no_verdict(untrained):
    vectors = np.eye(WIDTH)[[0, 0, *range(1, WIDTH)]]
    gallery = untrained.open_gallery(Embeddings(vectors, np.array(["", *"abcdefghijklmnop"])))
    (verdict,) = gallery.identify_vectors(vectors[0], false_accept=0.1, k=1)
    assert (verdict["label"], verdict["matches"][0]["label"]) == ("a", None)


def test_the_command_gives_a_verdict_for_each_photo(bier, shop, model, photos):
    bier_jax.index("photos", "g.db", model)
    shutil.copy(photos / "class 09/0.png", "new.png")
    words = ["identify", "--gallery=g.db", "photos/class 01/0.png", "new.png"]
    assert "--false-accept=0.34," in bier(*words, status=2)
    assert "Give a share" in bier(*words, "--false-accept=5", status=2)
    printed = bier(*words, "--false-accept=35 %", "--json", "--html=a.html")
    known, new = map(json.loads, printed.splitlines())
    assert list(known) == ["query", "label", "confidence", "matches"]
    assert (known["label"], new["label"], len(new["matches"])) == ("class 01", None, 5)
    assert "Unknown" in Path("a.html").read_text()
    assert "new.png: unknown (confidence 0." in bier(*words, "--false-accept=0,35")
