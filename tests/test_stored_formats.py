"""Files that released versions wrote must open, whole. Never regenerate `tests/stored/`.

Each archive holds `photos/` and the `run/` that its version's settings gave on them. From
version 3 on, `models/` adds one of each family, beside inputs and the vectors that it gave.
A `gallery-` archive holds a gallery, with its manifest, its photos and its model.
"""

import functools
import json
import shutil
import sqlite3

import numpy as np
import pytest

import bier_jax
from bier_jax.backbones.description import registered
from bier_jax.backbones.small import SmallNet
from bier_jax.main import execute
from bier_jax.metrics.embeddings import load_embeddings
from tests import tiny

TRUNK = functools.partial(SmallNet, stages=((4,), (4,), (4,)))
SETTINGS = {
    "model.backbone": "stored",
    "diversity.auxiliary": "activation",
    "diversity.lambda_w": 1,
}
ADDED = {
    "version-1": {},
    "version-2": {
        "augment.flip": False,
        "augment.turned_classes": True,
        "model.turn_per_learner": True,
        "head.whiten_again": True,
    },
    "version-3": {
        "image.resize": "12x10",
        "image.size": "10x8",
        "image.fit": "stretch",
        "head.shrinkages": "",
    },
}


@pytest.fixture(params=ADDED)
def version(request):
    return request.param


@pytest.fixture
def stored(version, tmp_path, monkeypatch):
    shutil.unpack_archive(tiny.ROOT / f"tests/stored/{version}.zip", tmp_path)
    monkeypatch.chdir(tmp_path)
    bier_jax.register_backbone("stored", TRUNK)
    yield tmp_path
    del registered["stored"]


def test_a_stored_model_gives_its_stored_embeddings(stored):
    model = bier_jax.load("run")
    gallery = model.open_gallery("run/embeddings.npz")
    paths = ["photos" + path.rpartition("photos")[2] for path in gallery.paths]
    np.testing.assert_allclose(model.embed(paths), gallery.vectors, atol=1e-4)
    scored = bier_jax.retrieval_metrics(gallery.vectors, gallery.labels)
    assert scored["map@r"] == pytest.approx(tiny.read(stored / "run", "results.json")["map@r"])


@pytest.mark.parametrize("version", ["version-3"])
def test_a_stored_model_of_each_family_gives_its_vectors_from_its_own_description(stored):
    folders = sorted((stored / "models").iterdir())
    assert len(folders) == 6
    for folder in folders:
        model, given = bier_jax.load(folder), np.load(folder / "given.npz")
        np.testing.assert_allclose(model.embed(given["inputs"]), given["vectors"], atol=1e-5)
        assert model.model_id == tiny.read(folder, "config.json")["model_id"]


def test_a_stored_checkpoint_goes_on_as_its_run_did(stored, version, caplog):
    caplog.set_level("INFO", "bier_jax")
    run = stored / "run"
    expected = tiny.losses(run)
    shutil.rmtree(run / "checkpoints/12")
    (run / "results.json").unlink()
    tiny.train("photos", run, SETTINGS | ADDED[version])
    assert "checkpoint of step 8" in caplog.text
    np.testing.assert_allclose(tiny.losses(run), expected, atol=1e-4)


def test_a_stored_run_is_finished_reports_searches_and_extends(stored, version, capsys):
    settings, results = SETTINGS | ADDED[version], tiny.read(stored / "run", "results.json")
    assert tiny.train("photos", stored / "run", settings) == results
    assert execute(["report", "run"]) == 0
    assert f"{results['map@r']:.1%}" in (stored / "run/report.html").read_text()

    path = str(load_embeddings("run/embeddings.npz").paths[0])
    query = "photos" + path.rpartition("photos")[2]
    assert execute(["search", "--model=run", "--gallery=run/embeddings.npz", "--k=1", query]) == 0
    assert f"1.0000  {path}" in capsys.readouterr().out
    assert execute(["evaluate", "--model=run"]) == 0
    assert f"{results['map@r']:.2%}" in capsys.readouterr().out
    assert tiny.train("photos", stored / "run", settings | {"train.steps": 16})[
        "extended_from"
    ] == [12]


@pytest.mark.parametrize(
    "file", ["model/config.json", "config.json", "checkpoints/12/notes/metadata"]
)
def test_a_newer_version_is_refused(stored, version, file):
    path = stored / "run" / file
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 99}))
    with pytest.raises(bier_jax.UserError, match="format version 99"):
        bier_jax.load("run")
        tiny.train("photos", stored / "run", SETTINGS | ADDED[version] | {"train.steps": 16})


def test_newer_embeddings_are_refused(stored):
    np.savez("newer.npz", **{**np.load("run/embeddings.npz"), "format_version": 99})
    with pytest.raises(bier_jax.UserError, match="format version 99"):
        load_embeddings("newer.npz")


@pytest.mark.parametrize("version", ["gallery-1"])
def test_a_stored_gallery_searches_identifies_and_needs_no_update(stored):
    gallery, query = bier_jax.open_gallery("shop.db"), "photos/class 01/0.png"
    (match,) = gallery.search(query, 1, where={"shelf": "1"})[0]
    assert match == {"path": query, "score": pytest.approx(1), "label": "1", "id": 4, "shelf": "1"}
    assert gallery.entry(1)["box"] == [0, 0, 8, 9]
    assert gallery.identify(query, false_accept=0.5)[0]["label"] == "1"
    assert bier_jax.index("stock.csv", "shop.db")["unchanged"] == len(gallery) == 9
    sqlite3.connect("shop.db").execute("PRAGMA user_version = 99")
    with pytest.raises(bier_jax.UserError, match="format version 99"):
        gallery.refreshed()
