"""What a model gains after training: a head whitened again, and more views of each image."""

import shutil

import numpy as np
import pytest
from PIL import Image

import bier_jax
from tests import tiny

AGAIN = {"head.whiten_again": True}


@pytest.mark.parametrize(
    "learners", [{"model.learners": 1}, {"model.learners": 2, "head.again_group_sizes": "1,5"}]
)
def test_whitening_again_makes_the_tuned_features_white_within_classes(photos, tmp_path, learners):
    """Learners that shared an axis would put a 1 off the diagonal."""
    unshrunk = {"head.shrinkages": "1e-4", "model.pooling": "avg@0", "data.validation_share": 0}
    changes = AGAIN | unshrunk | learners | {"model.width": 6}
    assert tiny.train(photos, tmp_path, changes)["whitened_again"]
    model, tested = bier_jax.load(tmp_path).model, np.load(tmp_path / "embeddings.npz")["labels"]
    folders = [folder for folder in sorted(photos.iterdir()) if folder.name not in tested]
    pixels = np.stack([Image.open(path) for folder in folders for path in folder.iterdir()])
    outputs = np.asarray(model.extractor.features(model.variables, pixels)) @ model.head["kernel"]
    by_class = outputs.reshape(len(folders), -1, 6)
    within = np.cov((by_class - by_class.mean(1, keepdims=True)).reshape(-1, 6).T)
    np.testing.assert_allclose(within / within.diagonal().mean(), np.eye(6), atol=0.15)
    assert model.group_sizes == ((6,), (1, 5))[learners["model.learners"] - 1]


@pytest.mark.parametrize(
    ("trained", "whitened", "is_better"), [("10,1,1", "4,4,4", True), ("4,4,4", "10,1,1", False)]
)
def test_the_head_that_validates_better_is_kept_and_refitted(
    photos, tmp_path, trained, whitened, is_better
):
    """With learners of one dimension, two signs carry most of the score."""
    shared = {"model.group_sizes": trained, "train.refit": "training"}
    plain = tiny.train(photos, tmp_path / "plain", shared)
    last = AGAIN | {"head.again_group_sizes": whitened}
    again = tiny.train(photos, tmp_path / "again", shared | last)
    gain = again["validation"]["map@r"] - plain["validation"]["map@r"]
    assert (again["whitened_again"], np.sign(gain)) == (is_better, int(is_better))

    again, plain = (bier_jax.load(tmp_path / name) for name in ("again", "plain"))
    np.testing.assert_equal(again.model.variables, plain.model.variables)
    assert (again.model_id != plain.model_id) == is_better


def test_a_run_killed_after_its_last_checkpoint_whitens_the_same_head(photos, tmp_path):
    first = tiny.train(photos, tmp_path, AGAIN)
    (tmp_path / "results.json").unlink()
    shutil.rmtree(tmp_path / "model")
    assert tiny.train(photos, tmp_path, AGAIN) == first


def test_extra_poolings_feed_the_last_head_and_leave_training_alone(photos, tmp_path):
    unshrunk = {"head.shrinkages": "1e-4", "model.pooling": "avg@1", "data.validation_share": 0}
    plain = AGAIN | unshrunk | {"model.learners": 1, "model.width": 6, "model.flip_average": True}
    tiny.train(photos, tmp_path / "plain", plain)
    tiny.train(photos, tmp_path / "extra", plain | {"head.again_pooling": "gem@0,avg@1"})
    extra = bier_jax.load(tmp_path / "extra")
    model = extra.model
    np.testing.assert_equal(model.variables, bier_jax.load(tmp_path / "plain").model.variables)
    assert model.extractor.pooling == ("avg@1", "gem@0")
    assert np.abs(model.head["kernel"][model.extractor.widths(model.variables)[0] :]).max() > 0

    gallery = extra.open_gallery(tmp_path / "extra/embeddings.npz")
    np.testing.assert_allclose(extra.embed(list(gallery.paths)), gallery.vectors, atol=1e-3)
    extra.export(tmp_path / "model.onnx")  # An export checks its own vectors.


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("head.again_pooling", "gem@9", "blocks 0 to 3"),
        ("head.again_pooling", "gme@1", "gem"),
        ("head.again_group_sizes", "4,8", "again_group_sizes must be model.learners"),
    ],
)
def test_a_last_head_that_cannot_be_built_is_refused_at_once(photos, tmp_path, key, value, cause):
    with pytest.raises(bier_jax.UserError, match=cause):
        tiny.train(photos, tmp_path, AGAIN | {key: value})
    assert not (tmp_path / "metrics.jsonl").exists()


def test_each_learner_embeds_its_own_turn_of_the_image(photos, tmp_path):
    turned = {"augment.flip": False, "augment.turned_classes": True, "data.validation_share": 0}
    tiny.train(photos, tmp_path / "plain", turned)
    tiny.train(photos, tmp_path / "turns", turned | {"model.turn_per_learner": True})
    plain, turns = bier_jax.load(tmp_path / "plain"), bier_jax.load(tmp_path / "turns")
    gallery = turns.open_gallery(tmp_path / "turns/embeddings.npz")
    pixels = np.stack([Image.open(path) for path in gallery.paths])

    learners = np.split(np.arange(plain.width), np.cumsum(plain.group_sizes)[:-1])
    expected = np.hstack(
        [plain.embed(np.rot90(pixels, k, (1, 2)))[:, own] for k, own in enumerate(learners)]
    )
    np.testing.assert_allclose(gallery.vectors, expected, atol=1e-4)
    np.testing.assert_allclose(turns.embed(pixels), expected, atol=1e-4)
    turns.export(tmp_path / "model.onnx")  # An export checks its own vectors.


def test_flip_averaging_embeds_a_mirror_image_alike_and_exports(photos, tmp_path):
    frozen = {"model.frozen": True, "model.flip_average": True}
    tiny.train(photos, tmp_path, frozen)
    model, pixels = bier_jax.load(tmp_path), np.array(Image.open(photos / "class 00/0.png"))
    plain, mirrored, upside_down = model.embed([pixels, pixels[:, ::-1], pixels[::-1]])
    np.testing.assert_allclose(mirrored, plain, atol=1e-5)
    assert not np.allclose(upside_down, plain, atol=1e-2)
    for format in ("onnx", "stablehlo"):
        model.export(tmp_path / f"model.{format}", format)
