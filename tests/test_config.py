import pytest

from bier_jax import UserError, default_config, load_config
from bier_jax.config import validated, with_changes
from tests import tiny

SHIPPED = sorted(path.name for path in (tiny.ROOT / "configs").glob("[!_]*.py"))


@pytest.mark.parametrize("name", SHIPPED)
def test_every_shipped_config_loads_from_any_folder(name, tmp_path, monkeypatch):
    from bier_jax import mesh
    from bier_jax.training import plan

    monkeypatch.chdir(tmp_path)
    config = validated(load_config(f"configs/{name}"))
    trainer = plan.make_trainer(config, mesh.Devices.first())
    assert sum(trainer.objective.group_sizes) == config.model.width
    assert not config.data.crop_to_box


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
        ({"image.size": 300}, "cannot be larger"),
        ({"model.group_sizes": "1,2,3"}, "sum to model.width"),
        ({"head.whiten_again": True}, "or unset head.whiten_again"),
        ({"model.turn_per_learner": True}, "unset model.turn_per_learner"),
    ],
)
def test_a_bad_setting_is_named(changes, message):
    with pytest.raises(UserError, match=message):
        validated(default_config(changes))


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
