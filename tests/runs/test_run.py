import shutil

import numpy as np
import pytest
from etils import epath
from PIL import Image

import bier_jax
from bier_jax import UserError
from bier_jax.runs import run_folder
from bier_jax.training import loop
from bier_jax.training.features import FeatureReader
from bier_jax.training.fit import Fit
from bier_jax.training.selection import Selection
from tests import tiny

FROZEN = {"model.frozen": True, "head.shrinkages": "0.1,0.5"}


@pytest.fixture
def run(finished_run, tmp_path):
    return shutil.copytree(finished_run, tmp_path / "run")


def contents(folder):
    files = (path for path in folder.rglob("[!.]*") if path.is_file())
    return {path: path.read_bytes() for path in files}


def test_a_run_learns_and_writes_its_folder(finished_run):
    results = tiny.read(finished_run, "results.json")
    assert results["map@r"] > results["untrained"]["map@r"]
    assert (results["queries"], len(results["learner_recall@1"])) == (36, 3)
    assert [row["step"] for row in tiny.metrics(finished_run)] == list(range(13))
    assert "jax" in tiny.read(finished_run, "config.json")["versions"]
    assert sorted(path.name for path in (finished_run / "checkpoints").iterdir()) == ["12", "8"]
    assert list((finished_run / "tensorboard").glob("events.*"))
    assert (finished_run / "report.html").stat().st_size > 10_000


def test_the_model_kept_is_the_best_on_validation(finished_run):
    curve = {
        r["step"]: r["validation/map@r"] for r in tiny.metrics(finished_run) if r["step"] % 4 == 0
    }
    results = tiny.read(finished_run, "results.json")
    assert results["best_step"] == max(curve, key=curve.get)
    assert results["validation"]["map@r"] == max(curve.values())


def test_a_peak_outlasts_a_decline_and_nothing_below_the_floor_is_kept():
    selection = Selection(None, floor={"recall@1": 0.5, "map@r": 0.2})
    for step, (recall, precision) in enumerate([(0.6, 0.1), (0.6, 0.4), (0.4, 0.9), (0.7, 0.3)]):
        selection.consider(step, 4, f"weights {step}", {"recall@1": recall, "map@r": precision})
    assert (selection.step, selection.weights) == (1, "weights 1")


def test_a_head_that_validates_below_the_backbone_is_not_handed_back(photos, tmp_path):
    poor = {"model.frozen": True, "model.width": 1, "model.learners": 1, "train.fall_back": True}
    results = tiny.train(photos, tmp_path, poor)
    assert results["kept"] == "backbone"
    assert results["validation"] == results["untrained_validation"]
    assert bier_jax.load(tmp_path).width == 2 * 2 * 96


def test_no_steps_scores_the_untrained_model(photos, finished_run, tmp_path):
    results = tiny.train(photos, tmp_path, {"train.steps": 0, "diversity.init": "activation"})
    assert results["map@r"] == tiny.read(finished_run, "results.json")["untrained"]["map@r"]
    assert not (tmp_path / "checkpoints").exists()


def test_a_finished_run_does_nothing_even_if_its_data_has_moved(photos, run, tmp_path):
    before = contents(run)
    assert tiny.train(photos, run, {"train.log_every": 2}) == tiny.read(run, "results.json")
    assert contents(run) == before
    moved = shutil.copytree(photos, tmp_path / "moved")
    tiny.train(moved, run)
    assert tiny.read(run, "config.json")["config"]["data"]["root"] == str(moved)
    assert [path.name for path, data in contents(run).items() if data != before[path]] == [
        "config.json"
    ]


def test_an_extension_that_finds_nothing_better_refits_the_same_model(
    photos, tmp_path, monkeypatch
):
    consider = Selection.consider
    monkeypatch.setattr(
        Selection, "consider", lambda s, step, *a: step == 8 and consider(s, step, *a)
    )
    models = []
    for steps in (12, 16):
        tiny.train(photos, tmp_path, FROZEN | {"train.refit": "training", "train.steps": steps})
        models.append(bier_jax.load(tmp_path).model_id)
    assert models[0] == models[1]
    assert [path.name for path in tmp_path.glob("checkpoints/refit*")] == ["refit-16"]
    assert [row["step"] for row in tiny.metrics(tmp_path)] == list(range(16 + 8 + 1))


def test_a_run_that_saved_nothing_does_not_claim_its_folder(photos, run):
    shutil.rmtree(run / "checkpoints")
    (run / "results.json").unlink()
    assert tiny.train(photos, run, {"seed": 1, "train.steps": 0})["kept"] == "backbone"


def test_more_steps_extend_a_run(photos, run):
    before = tiny.metrics(run)
    results = tiny.train(photos, run, {"train.steps": 16})
    assert (results["steps"], results["extended_from"]) == (16, [12])
    assert tiny.metrics(run)[:13] == before
    assert [row["step"] for row in tiny.metrics(run)] == list(range(17))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"seed": 1, "loss.rule": "none"}, r"loss\.rule \(was.*seed \(was 0"),
        ({"train.steps": 4}, "shortened"),
    ],
)
def test_another_config_is_refused_and_nothing_is_overwritten(photos, run, changes, message):
    before = contents(run)
    with pytest.raises(UserError, match=message):
        tiny.train(photos, run, changes)
    assert contents(run) == before


def test_changed_data_is_refused(photos, run, tmp_path):
    changed = shutil.copytree(photos, tmp_path / "changed")
    Image.new("RGB", (10, 10)).save(changed / "class 03" / "0.png")
    with pytest.raises(UserError, match="have changed"):
        tiny.train(changed, run)


def test_a_folder_in_use_is_refused(photos, tmp_path):
    with run_folder.exclusive(epath.Path(tmp_path)), pytest.raises(UserError, match=r"process \d+"):
        tiny.train(photos, tmp_path)


def test_a_buckets_lease_is_refused_while_renewed_and_free_after(tmp_path, monkeypatch):
    monkeypatch.setattr(run_folder, "LEASE_SECONDS", 3)
    owner = epath.Path(tmp_path / ".owner")
    with run_folder._lease(owner), pytest.raises(UserError, match="Another run"):
        run_folder._lease(owner).__enter__()
    assert not owner.exists()


@pytest.mark.parametrize("name", ["config.json", "embeddings.npz", "metrics.jsonl"])
def test_a_users_own_files_are_left_alone(photos, tmp_path, name):
    (tmp_path / name).write_text("mine")
    with pytest.raises(UserError, match=name):
        tiny.train(photos, tmp_path)
    assert (tmp_path / name).read_text() == "mine"


@pytest.mark.parametrize("store", ["disk", "stream"])
def test_every_store_gives_the_same_run(photos, finished_run, tmp_path, store):
    tiny.train(photos, tmp_path, {"data.store": store})
    np.testing.assert_allclose(tiny.losses(tmp_path), tiny.losses(finished_run), rtol=1e-5)


@pytest.mark.parametrize(("seconds", "kept"), [(3600, ["12"]), (0, ["12", "9"])])
def test_automatic_checkpoints_wait_until_there_is_work_to_lose(
    photos, tmp_path, monkeypatch, seconds, kept
):
    monkeypatch.setattr(loop, "_SECONDS_BETWEEN_AUTOMATIC_CHECKPOINTS", seconds)
    tiny.train(photos, tmp_path, {"train.checkpoint_every": 0})
    assert sorted(path.name for path in (tmp_path / "checkpoints").iterdir()) == kept


def test_the_step_compiled_while_decoding_serves_despite_a_broken_image(
    photos, tmp_path, monkeypatch
):
    own = shutil.copytree(photos, tmp_path / "photos")
    (own / "class 00" / "0.png").write_bytes(b"")
    calls, lower = [], Fit._lower
    monkeypatch.setattr(Fit, "_lower", lambda *a: calls.append(1) or lower(*a))
    results = tiny.train(own, tmp_path / "run")
    assert (len(results["data"]["broken_images"]), len(calls)) == (1, 1)


def test_features_are_computed_once_and_again_when_an_image_changes(photos, tmp_path, monkeypatch):
    own = shutil.copytree(photos, tmp_path / "photos")
    Image.new("RGB", (10, 10), "red").save(own / "class 00" / "0.png")
    passes, read = [], FeatureReader.read
    monkeypatch.setattr(FeatureReader, "read", lambda *a: passes.append(1) or read(*a))
    tiny.train(own, tmp_path / "first", FROZEN)
    tiny.train(own, tmp_path / "second", FROZEN | {"optimizer.head_learning_rate": 1e-3})
    assert len(passes) == 1
    Image.new("RGB", (10, 10), "blue").save(own / "class 00" / "0.png")
    tiny.train(own, tmp_path / "third", FROZEN)
    assert len(passes) == 2


def test_a_refit_on_all_classes_changes_the_model_and_not_the_figures(photos, tmp_path):
    plain, final = (
        tiny.train(photos, tmp_path / refit, FROZEN | {"train.refit": refit})
        for refit in ("none", "all")
    )
    assert (final["map@r"], final["refit"]) == (plain["map@r"], "all")
    assert bier_jax.load(tmp_path / "none").model_id != bier_jax.load(tmp_path / "all").model_id


@pytest.mark.parametrize(
    "changes",
    [
        {
            "diversity.init": "activation",
            "diversity.auxiliary": "adversarial",
            "loss.name": "binomial",
        },
        {
            "diversity.init": "adversarial",
            "diversity.auxiliary": "activation",
            "optimizer.name": "sgd",
            "diversity.lambda_div": 0.01,
            "diversity.lambda_w": 100,
        },
        {"loss.name": "proxy_anchor", "optimizer.average": 0.9, "model.weighting": "paper"},
    ],
)
def test_each_part_of_the_method_trains(photos, tmp_path, changes):
    tiny.train(
        photos,
        tmp_path,
        {"model.frozen": True, "head.shrinkages": "", "train.steps": 40, **changes},
    )
    losses = [row.get("metric_loss", row["loss"]) for row in tiny.metrics(tmp_path)[1:]]
    assert np.mean(losses[-8:]) < np.mean(losses[:8])
    assert set(bier_jax.load(tmp_path).model.head) == {"mean", "kernel"}


def test_only_the_tuned_blocks_change(photos, finished_run, tmp_path):
    changes = {"model.tune_from": 1, "model.train_statistics": False, "data.validation_share": 0}
    tiny.train(photos, tmp_path / "start", changes | {"train.steps": 0})
    tiny.train(photos, tmp_path / "tuned", changes)
    start, tuned = (bier_jax.load(tmp_path / name).model.variables for name in ("start", "tuned"))
    np.testing.assert_equal(tuned["params"]["block0"], start["params"]["block0"])
    np.testing.assert_equal(tuned["batch_stats"], start["batch_stats"])
    kernels = [v["params"]["block1"]["ConvNorm_0"]["kernel"] for v in (start, tuned)]
    assert not np.array_equal(*kernels)
