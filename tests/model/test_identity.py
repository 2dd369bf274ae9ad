"""Caches, ids and stored models follow what is computed, not what it is called."""

import hashlib
import json
import os
import shutil

import flax.linen as nn
import numpy as np
import pytest
import safetensors.numpy
from PIL import Image

import bier_jax
from bier_jax import UserError
from bier_jax.backbones.description import registered
from bier_jax.main import execute
from bier_jax.model.feature_cache import cached_features
from tests import tiny

OWN = {"model.backbone": "own", "model.pooling": "flat", "model.frozen": True, "train.steps": 0}


def register(activation=nn.relu, **statistics):
    class Own(nn.Module):
        @nn.compact
        def __call__(self, x):
            return activation(nn.Dense(3, use_bias=False)(x))

    bier_jax.register_backbone("own", Own, **statistics)


@pytest.fixture(autouse=True)
def own_backbone(caplog):
    caplog.set_level("INFO", "bier_jax")
    register()
    yield
    registered.pop("own", None)


def assert_run_scores_its_model(folder):
    stored = np.load(folder / "embeddings.npz")
    found = bier_jax.load(folder).embed(stored["paths"])
    np.testing.assert_allclose(found, stored["embeddings"], atol=1e-5)


@pytest.mark.parametrize("change", [{"activation": nn.tanh}, {"mean": 0.1}])
def test_other_code_or_another_mean_gives_other_features_and_another_id(photos, tmp_path, change):
    tiny.train(photos, tmp_path / "first", OWN)
    register(**change)
    tiny.train(photos, tmp_path / "second", OWN)
    assert_run_scores_its_model(tmp_path / "second")
    first, second = (tiny.read(tmp_path / run, "model/config.json") for run in ("first", "second"))
    assert first["model_id"] != second["model_id"]
    with pytest.raises(UserError, match="backbone's code has changed"):
        tiny.train(photos, tmp_path / "first", OWN | {"train.steps": 4})


def test_weights_replaced_with_the_same_size_and_time_are_noticed(photos, tmp_path):
    file = tmp_path / "weights.safetensors"
    settings = OWN | {"model.weights": file}
    for seed in (0, 1):
        kernel = np.random.default_rng(seed).standard_normal((3, 3), np.float32)
        safetensors.numpy.save_file({"params/Dense_0/kernel": kernel}, file)
        os.utime(file, ns=(10**18, 10**18))
        tiny.train(photos, tmp_path / str(seed), settings)
        assert_run_scores_its_model(tmp_path / str(seed))
    with pytest.raises(UserError, match="weights have changed"):
        tiny.train(photos, tmp_path / "0", settings)

    record = tiny.read(tmp_path, "1/config.json")
    record |= {"format_version": 1, "weights_id": hashlib.sha256(file.read_bytes()).hexdigest()}
    (tmp_path / "1/config.json").write_text(json.dumps(record))
    assert tiny.train(photos, tmp_path / "1", settings) == tiny.read(tmp_path, "1/results.json")
    safetensors.numpy.save_file({"params/Dense_0/kernel": -kernel}, file)
    with pytest.raises(UserError, match="weights have changed"):
        tiny.train(photos, tmp_path / "1", settings)


def test_a_model_uses_its_stored_preprocessing_and_refuses_other_code(photos, tmp_path):
    tiny.train(photos, tmp_path, OWN)
    register(mean=0.1, std=1)
    assert_run_scores_its_model(tmp_path)
    register(nn.tanh)
    with pytest.raises(UserError, match="no longer gives the vectors"):
        bier_jax.load(tmp_path)


def test_a_model_is_what_its_file_says_and_not_what_its_name_means(finished_run, photos, tmp_path):
    folder, photo = (
        shutil.copytree(finished_run / "model", tmp_path / "model"),
        photos / "class 00/0.png",
    )

    def edited(**changes):
        stored = tiny.read(finished_run, "model/config.json")
        (folder / "config.json").write_text(json.dumps(stored | changes))
        return bier_jax.load(folder)

    original, renamed, shifted = edited(), edited(backbone="forgotten"), edited(mean=[0.3] * 3)
    assert original.model_id == renamed.model_id != shifted.model_id
    np.testing.assert_array_equal(renamed.embed(photo), original.embed(photo))
    assert not np.allclose(shifted.embed(photo), original.embed(photo), atol=1e-2)


def test_only_new_images_and_those_of_a_damaged_cache_are_computed(
    photos, tmp_path, monkeypatch, caplog
):
    monkeypatch.setenv("BIER_CACHE", str(tmp_path))
    own = shutil.copytree(photos, tmp_path / "photos")

    def computed(name):
        caplog.clear()
        tiny.train(own, tmp_path / name, OWN)
        assert_run_scores_its_model(tmp_path / name)
        return [r.args[0] for r in caplog.records if r.msg.startswith("Computing features")]

    # With no training, only the validation and test images are needed.
    assert (computed("first"), computed("again")) == ([24, 36], [])
    Image.new("RGB", (10, 10), "blue").save(np.load(tmp_path / "first/embeddings.npz")["paths"][0])
    assert computed("changed") == [1]
    for file in tmp_path.glob("bier_jax/features/*/*.npz"):
        file.write_bytes(file.read_bytes()[:-100])
    assert computed("damaged") == [24, 36]


def test_cached_features_come_back_with_their_copies(tmp_path, monkeypatch):
    monkeypatch.setenv("BIER_CACHE", str(tmp_path))
    keys = np.arange(20_000, 0, -1).astype(np.uint64)
    keys[[0, 7]] = keys[3]

    def compute(rows):
        yield np.repeat(keys[rows, None], 256, axis=1).astype(np.float32)

    for source in (compute, None):
        found = cached_features("id", keys, widths={"avg": 200, "max": 56}, compute=source)
        assert (found == keys[:, None]).all()


def test_a_pooling_that_is_named_twice_counts_once(photos, tmp_path):
    tiny.train(photos, tmp_path, OWN | {"model.pooling": "avg,max,avg"})
    assert bier_jax.load(tmp_path).width == 6


def test_a_model_that_is_not_square_trains_embeds_and_exports(photos, tmp_path, capsys):
    tiny.train(
        photos, tmp_path, {"image.resize": "18x10", "image.size": "16x8", "image.fit": "stretch"}
    )
    assert_run_scores_its_model(tmp_path)
    assert execute(["export", f"--model={tmp_path}", f"--out={tmp_path}/tall.onnx"]) == 0
    assert "(batch, 18, 10, 3)" in capsys.readouterr().out
