import numpy as np
import pytest

from bier_jax import UserError, default_config, load, load_config, mesh, recipes
from bier_jax.config import validated, with_changes
from bier_jax.runs import pipeline
from bier_jax.runs.folder import RunFolder
from bier_jax.runs.plan import make_plan
from tests import tiny
from tests.backbones import oracle

SHIPPED = sorted(path.name for path in (tiny.ROOT / "configs").glob("[!_]*.py"))


RECIPES = [f"cars.py:{name}" for name in recipes.RECIPES]


def plan_of(name, changes=()):
    return make_plan(validated(load_config(f"configs/{name}", dict(changes))), mesh.Devices.first())


@pytest.mark.parametrize("name", SHIPPED + RECIPES)
def test_width_learners_and_backbone_each_change_alone(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def heads(changes=()):
        recipe = plan_of(name, changes).recipe
        return [head for head in (recipe.starts.head, recipe.last_head) if head]

    for before, head in zip(heads(), heads({"model.width": 256}), strict=True):
        shares = np.divide(before.group_sizes, sum(before.group_sizes))
        np.testing.assert_allclose(np.divide(head.group_sizes, 256), shares, atol=0.03)
    for learners in (1, 2, 4):
        assert {len(head.group_sizes) for head in heads({"model.learners": learners})} == {learners}
    for backbone in ("resnet18", "facebook/dinov2-base"):
        extractor = plan_of(name, {"model.backbone": backbone}).corpus.extractor
        assert (extractor.backbone.name, extractor.pooling) == (backbone, ("auto",))
        assert not any(head.more_pooling for head in heads({"model.backbone": backbone}))


@pytest.mark.parametrize(
    ("name", "family", "change", "sizes"),
    [
        ("cars.py", "dinov2", {"model.width": 256, "data.validation_share": 0}, (32, 224)),
        ("cars.py:a-bier", "timm_convnext", {"model.learners": 1}, (512,)),
        ("omniglot.py", "siglip", {"model.learners": 1}, (512,)),
    ],
)
def test_a_changed_recipe_trains(photos, tmp_path, name, family, change, sizes):
    backbone, _, _ = oracle.write(family, tmp_path / "backbone")
    short = {"train.steps": 2, "train.batch_size": 16, "train.fall_back": False}
    small = {"data.layout": "folder", "data.root": photos, "image.size": 16, "image.resize": 16}
    config = load_config(f"configs/{name}", short | small | change | {"model.backbone": backbone})
    pipeline.train(validated(config), RunFolder(tmp_path / "run"))
    assert np.isfinite(tiny.losses(tmp_path / "run")[1])
    assert load(tmp_path / "run").group_sizes == sizes


def test_a_loss_option_that_is_deleted_stays_so():
    config = load_config("configs/omniglot.py")
    del config.loss.options["base"]
    assert not validated(config).loss.options.to_dict()


def test_a_recipes_last_head_follows_too():
    last = {"head.again_pooling": "gem@3", "head.again_group_sizes": "32,480", "model.learners": 2}
    recipe = default_config({"head.shrinkages": 0.5, "head.whiten_again": True, **last})
    head = validated(with_changes(recipe, {"model.width": 256, "model.backbone": "small"})).head
    assert (head.again_group_sizes, head.again_pooling) == ((16, 240), ())


def test_an_assignment_is_a_change_like_any_other():
    config = load_config("configs/cars_cpu.py")
    config.model.width, config.model.backbone = 256, "resnet18"
    model = validated(config).model
    assert (model.group_sizes, model.pooling) == ((32, 224), ("auto",))


def test_what_the_user_gave_outlasts_later_changes():
    config = load_config("configs/cars_cpu.py", {"model.pooling": "max"})
    assert with_changes(config, {"model.backbone": "resnet18"}).model.pooling == ("max",)


def test_a_recipes_settings_give_way_where_they_no_longer_apply():
    config = validated(load_config("configs/cars.py", {"model.frozen": True}))
    assert (config.head.whiten_again, config.augment.min_area) == (False, 1)
    assert not validated(default_config({"augment.turned_classes": True})).augment.flip


@pytest.mark.parametrize(
    ("changes", "resize", "size"),
    [
        ({}, (256, 256), (224, 224)),
        ({"image.size": 448}, (512, 512), (448, 448)),
        ({"image.resize": 128}, (128, 128), (112, 112)),
        ({"image.size": "224x112"}, (256, 128), (224, 112)),
        ({"image.size": 100, "image.resize": 100}, (100, 100), (100, 100)),
    ],
)
def test_image_sides_that_are_not_given_follow_the_backbone(changes, resize, size):
    backbone = plan_of("cars_cpu.py", changes).corpus.extractor.backbone
    assert (backbone.resize, backbone.size) == (resize, size)


def test_text_becomes_each_settings_type():
    config = default_config(
        {
            "train.steps": "1e3",
            "model.frozen": "TRUE",
            "data.root": "2024",
            "model.pooling": "max+avg, gem@3",
            "model.group_sizes": "(96, 160, 256)",
            "head.shrinkages": "0.1",
            "loss.options.beta": "40",
        }
    )
    assert (config.train.steps, config.model.frozen, config.data.root) == (1000, True, "2024")
    assert config.model.pooling == ("max+avg", "gem@3")
    assert (config.model.group_sizes, config.head.shrinkages) == ((96, 160, 256), (0.1,))
    assert config.loss.options.beta == 40


def test_another_loss_starts_without_the_first_ones_constants():
    config = default_config({"loss.options.beta": 40})
    assert not with_changes(config, {"loss.name": "triplet"}).loss.options.to_dict()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"train.step": 5}, "Did you mean 'train.steps'"),
        ({"train.steps": "many"}, "whole number"),
        ({"train.steps": 1.5}, "whole number"),
        ({"optimizer.learning_rate": "nan"}, "must be a number"),
        ({"optimizer.learning_rate": -1}, "0 or more"),
        ({"model.frozen": "perhaps"}, "true or false"),
        ({"image.fit": "crops"}, "Did you mean 'crop'"),
        ({"image.size": 300, "image.resize": 256}, "cannot be larger"),
        ({"model.group_sizes": "1,2,3"}, "sum to model.width"),
        ({"head.whiten_again": True}, "whiten_again has no effect.*head.shrinkages"),
        ({"model.turn_per_learner": True}, "it needs augment.turned_classes"),
        ({"model.frozen": True, "optimizer.learning_rate": 1}, "needs a backbone that is tuned"),
        ({"diversity.lambda_div": 1}, "needs diversity.auxiliary"),
        ({"data.root": "vectors.npz", "model.frozen": False}, "needs images as data"),
        ({"image.size": "1x2x3"}, "224x112"),
    ],
)
def test_a_bad_setting_is_named(changes, message):
    with pytest.raises(UserError, match=message):
        make_plan(validated(default_config(changes)), mesh.Devices.first())


def test_a_misspelt_key_in_a_config_file_suggests_the_right_one(tmp_path):
    file = tmp_path / "mine.py"
    file.write_text(
        "import bier_jax\n"
        "def get_config():\n"
        "    config = bier_jax.default_config()\n"
        "    config.train.stepz = 3\n"
    )
    with pytest.raises(UserError, match='Did you mean "steps"'):
        load_config(str(file))


def test_a_misspelt_config_file_suggests_a_shipped_one():
    with pytest.raises(UserError, match=r"configs/cars\.py"):
        load_config("configs/car.py")
