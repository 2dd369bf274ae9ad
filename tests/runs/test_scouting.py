"""Runs that choose their own settings, with tiny stand-ins for the two pretrained backbones."""

import copy
import csv
import shutil

import flax.linen as nn
import numpy as np
import pytest
from PIL import Image

import bier_jax
from bier_jax import UserError, mesh
from bier_jax.backbones.description import REGISTERED, Description, registered
from bier_jax.config import open_keys, validated
from bier_jax.runs import pipeline
from bier_jax.runs.data import RunData
from bier_jax.runs.folder import RunFolder
from bier_jax.runs.plan import make_plan
from bier_jax.runs.scouting import tuning
from bier_jax.runs.scouting.scout import scout
from tests import tiny

CHEAP, COSTLY = "facebook/dinov2-small", "google/siglip2-base-patch16-224"


class Pixels(nn.Module):
    """The image itself, but for the channels that it is blind to."""

    channels: int = 3

    def __call__(self, x, update_statistics):
        return x[..., : self.channels].reshape(len(x), -1)


class Bottleneck(nn.Module):
    """Too few random features for any head, until they are tuned."""

    @nn.compact
    def __call__(self, x, update_statistics):
        return nn.Dense(6)(x.reshape(len(x), -1))


@pytest.fixture
def backbones(monkeypatch):
    def use(cheap, costly):
        for name, trunk in ((CHEAP, cheap), (COSTLY, costly)):
            description = Description(name, REGISTERED, size=(8, 8), resize=(8, 8))
            monkeypatch.setitem(registered, name, (description, trunk))

    use(Pixels, Pixels)
    return use


def config(root, changes=()):
    changes = {"data.root": root, "model.width": 16, **dict(changes)}
    return validated(bier_jax.load_config("configs/folder.py", changes))


def chosen(root, changes=()):
    asked = config(root, changes)
    return scout(asked, RunData(make_plan(asked, mesh.Devices.first()), may_be_tiny=True))[0]


def train(root, folder, changes=()):
    return pipeline.train(config(root, changes), RunFolder(folder))


def write(folder, draw, classes=24, per_class=6):
    """`draw(of_class, of_photo)` makes pixels from two random generators."""
    for label, number in np.ndindex(classes, per_class):
        pixels = draw(np.random.default_rng(label), np.random.default_rng([label, number, 1]))
        (folder / f"{label:02}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels.clip(0, 255).astype("u1")).save(folder / f"{label:02}/{number}.png")
    return folder


def test_a_costlier_backbone_is_taken_only_if_it_ranks_better(backbones, photos):
    frozen = {"model.frozen": True}
    assert chosen(photos, frozen).model.backbone == CHEAP
    backbones(Bottleneck, Pixels)
    assert chosen(photos, frozen).model.backbone == COSTLY
    for own in ({"model.backbone": CHEAP}, {"model.pooling": "avg"}, {"effort": "quick"}):
        assert chosen(photos, frozen | own).model.backbone == CHEAP


def test_tall_things_that_differ_at_their_ends_are_seen_whole(backbones, tmp_path):
    def lamp(of_class, of_photo):
        pixels = of_photo.normal(128, 5, (32, 8, 3))
        pixels[:8] = of_class.uniform(0, 255, 3)
        return pixels

    lamps = write(tmp_path / "lamps", lamp)
    assert dict(chosen(lamps, {"effort": "quick"}).image) == {
        "fit": "stretch",
        "size": (16, 8),
        "resize": (16, 8),
    }
    assert chosen(lamps, {"image.fit": "crop", "effort": "quick"}).image.fit == "crop"


@pytest.mark.parametrize("either_way", [True, False])
def test_a_mirror_image_is_the_same_thing_if_photos_face_either_way(
    backbones, tmp_path, either_way
):
    def thing(of_class, of_photo):
        pixels = of_class.normal(128, 40, (8, 8, 3)) + of_photo.normal(0, 10, (8, 8, 3))
        return pixels[:, ::-1] if either_way and of_photo.random() < 0.5 else pixels

    found = chosen(write(tmp_path, thing), {"optimizer.learning_rate": 0.5})
    assert (found.model.frozen, found.optimizer.learning_rate) == (False, 0.5)
    assert found.augment.flip == either_way


def test_fine_tuning_that_pays_is_kept_refitted_and_continued(
    backbones, photos, tmp_path, monkeypatch
):
    backbones(Bottleneck, Bottleneck)
    monkeypatch.setitem(tuning._RECIPE, "optimizer.learning_rate", 0.03)
    monkeypatch.setitem(tuning._RECIPE, "augment.min_area", 1.0)
    whole, stopped = tmp_path / "whole", tmp_path / "stopped"
    results = train(photos, whole)

    assert "fine-tuned on 144 images, in 16 dimensions" in results["verdict"][0]
    gain = results["gain"]["map@r"]
    assert gain["mean"] == pytest.approx(results["map@r"] - results["untrained"]["map@r"])
    assert gain["mean"] > gain["interval"] > 0

    shutil.copytree(whole, stopped, ignore=shutil.ignore_patterns("refit-*", "model", "results.*"))
    monkeypatch.setattr(pipeline, "scout", None)  # What it chose is on record.
    assert train(photos, stopped) == results
    file = "model/model.safetensors"
    assert (stopped / file).read_bytes() == (whole / file).read_bytes()
    with pytest.raises(UserError, match=r"loss\.name"):
        train(photos, stopped, {"loss.name": "multi_similarity"})


def test_fine_tuning_that_gains_nothing_is_dropped(backbones, photos):
    backbones(Bottleneck, Bottleneck)  # The shipped rate is far too low for these.
    assert chosen(photos).model.frozen


@pytest.mark.parametrize("width", [8, 32])
def test_vectors_that_no_head_improves_come_back_as_they_rank(tmp_path, width):
    random, labels = np.random.default_rng(0), np.arange(240) // 8
    vectors = random.normal(size=(30, 16))[labels] + random.normal(0, 0.01, (240, 16))
    np.savez(tmp_path / "v.npz", embeddings=vectors, labels=labels)

    results = train(tmp_path / "v.npz", tmp_path / "run", {"model.width": width})

    found = bier_jax.load(tmp_path / "run").embed(vectors)
    assert (results["kept"], results["map@r"], found.shape) == ("backbone", 1, (240, width))
    if width > 16:
        unit = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
        np.testing.assert_allclose(found @ found.T, unit @ unit.T, atol=1e-5)


@pytest.mark.parametrize(("classes", "per_class"), [(1, 1), (1, 5), (3, 1), (5, 3), (2, 4)])
def test_too_little_data_gives_the_backbone_and_says_so(
    backbones, bier, tmp_path, classes, per_class
):
    photos, run = tiny.write_photos(tmp_path / "photos", classes, per_class), tmp_path / "run"
    command = ["--config=configs/folder.py", f"--config.data.root={photos}", f"--workdir={run}"]
    for _ in range(2):
        assert "too little data" in bier(*command)
    assert "too little data" in (run / "report.html").read_text()
    assert bier_jax.load(run).embed(next(photos.glob("*/*"))).shape == (1, 512)


def test_a_test_part_that_the_data_names_is_not_learnt_from(backbones, photos, tmp_path):
    rows = [
        (p, p.parent.name, "test" if p.parent.name > "class 19" else "train")
        for p in sorted(photos.glob("*/*"))
    ]
    with open(tmp_path / "table.csv", "w", newline="") as file:
        csv.writer(file).writerows([("path", "label", "split"), *rows])
    results = train(tmp_path / "table.csv", tmp_path / "run", {"effort": "quick", "train.steps": 2})
    assert "head fitted on 120 images" in results["verdict"][0]


def test_a_copy_reaches_the_table_and_the_verdict(backbones, tmp_path):
    photos = tiny.write_photos(tmp_path / "photos", classes=3, per_class=2)
    shutil.copy(photos / "class 00/0.png", photos / "class 01/copy.png")
    results = train(photos, tmp_path / "run")
    with open(tmp_path / "run/suspects.csv", encoding="utf-8-sig") as file:
        (row,) = csv.DictReader(file)
    assert (row["finding"], {row["label"], row["other_label"]}) == (
        "identical",
        {"class 00", "class 01"},
    )
    assert any("Near-duplicates: 1," in line for line in results["verdict"])


def test_a_config_file_keeps_what_it_states_even_at_the_default(backbones, photos, tmp_path):
    source = (tiny.ROOT / "configs/folder.py").read_text()
    own = '{"train.refit": "none", "head.centring": 1.0, "model.frozen": True}'
    (tmp_path / "own.py").write_text(source.replace("default_config({},", f"default_config({own},"))
    asked = validated(bier_jax.load_config(tmp_path / "own.py", {"data.root": photos}))
    found, _ = scout(asked, RunData(make_plan(asked, mesh.Devices.first()), may_be_tiny=True))
    assert (found.train.refit, found.head.centring) == ("none", 1)
    assert len(found.head.shrinkages) == 1


def test_a_setting_counts_as_given_when_it_is_assigned_or_implied(photos):
    asked = config(photos, {"loss.options.alpha": 3, "head.whiten_again": False})
    assert asked.model.frozen and {"model.frozen", "loss.name"} & open_keys(asked) == {
        "model.frozen"
    }
    asked.model.frozen = True
    assert "model.frozen" not in open_keys(validated(copy.deepcopy(asked)))


def test_a_large_gain_counts_though_there_are_only_two_classes(tmp_path):
    labels, random = np.arange(200) % 2, np.random.default_rng(0)
    vectors = np.c_[labels + random.normal(0, 0.1, 200), random.normal(0, 5, (200, 7))]
    np.savez(tmp_path / "v.npz", embeddings=vectors, labels=labels)
    assert chosen(tmp_path / "v.npz").train.steps != 0
