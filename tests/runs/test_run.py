import json
import shutil

import numpy as np
import pytest
from etils import epath
from PIL import Image

import bier_jax
from bier_jax import UserError, files
from bier_jax.runs import lock
from bier_jax.training import loop
from bier_jax.training.judge import Candidate, Judge, choose
from tests import tiny

FROZEN = {"model.frozen": True, "head.shrinkages": "0.1,0.5"}


@pytest.fixture
def run(finished_run, tmp_path):
    return shutil.copytree(finished_run, tmp_path / "run")


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("[!.]*") if path.is_file()}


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
    curve = [(0.6, 0.1), (0.6, 0.4), (0.4, 0.9), (0.7, 0.3), (0.9, 0.4)]
    candidates = [
        Candidate(None, step, validation={"recall@1": recall, "map@r": precision})
        for step, (recall, precision) in enumerate(curve)
    ]
    assert choose(candidates, floor={"recall@1": 0.5, "map@r": 0.2}).step == 1
    assert choose(candidates).step == 2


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
    def peaking_at_step_8(judge, candidate, **options):
        found = validated(judge, candidate, **options)
        found.validation["map@r"] = float(candidate.step == 8)
        return found

    validated, models = Judge.validated, []
    monkeypatch.setattr(Judge, "validated", peaking_at_step_8)
    for steps in (12, 16):
        tiny.train(photos, tmp_path, FROZEN | {"train.refit": "training", "train.steps": steps})
        models.append(bier_jax.load(tmp_path).model_id)
    assert models[0] == models[1]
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
    with lock.exclusive(epath.Path(tmp_path)), pytest.raises(UserError, match=r"process \d+"):
        tiny.train(photos, tmp_path)


@pytest.mark.parametrize("name", ["config.json", "embeddings.npz", "metrics.jsonl"])
def test_a_users_own_files_are_left_alone(photos, tmp_path, name):
    (tmp_path / name).write_text("mine")
    with pytest.raises(UserError, match=name):
        tiny.train(photos, tmp_path)
    assert (tmp_path / name).read_text() == "mine"


def test_a_gallery_that_the_user_put_in_a_runs_folder_is_never_replaced(photos, tmp_path):
    parts = ["train"] * 120 + ["query", "gallery"] * 12
    images = zip(sorted(photos.glob("*/*")), parts, strict=True)
    table, gallery = tmp_path / "table.csv", tmp_path / "run/gallery.npz"
    rows = [f"{path},{path.parent.name},{part}" for path, part in images]
    table.write_text("\n".join(["path,label,split", *rows]))
    for steps in (0, 4):  # The run's own is replaced.
        tiny.train(table, tmp_path / "run", FROZEN | {"train.steps": steps})
    np.savez(gallery, embeddings=np.eye(12), labels=list("abcdefghijkl"))
    before = gallery.read_bytes()
    with pytest.raises(UserError, match=r"would overwrite .*gallery\.npz"):
        tiny.train(table, tmp_path / "run", FROZEN | {"train.steps": 8})
    assert gallery.read_bytes() == before
    gallery.unlink()
    assert tiny.train(table, tmp_path / "run", FROZEN | {"train.steps": 8})["steps"] == 8


def test_an_extension_killed_between_its_models_files_leaves_no_mixture(photos, run, monkeypatch):
    write_json = files.write_json

    def killed(path, value):
        if "model_id" in value:
            raise KeyboardInterrupt
        write_json(path, value)

    described = (run / "model/config.json").read_bytes()
    longer = {"train.steps": 40}
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(files, "write_json", killed)
        tiny.train(photos, run, longer)
    assert not any((run / name).exists() for name in ("model/config.json", "results.json"))
    (run / "model/config.json").write_bytes(described)
    with pytest.raises(UserError, match="different models"):
        bier_jax.load(run)
    assert tiny.train(photos, run, longer)["extended_from"] == [12]
    assert bier_jax.load(run).open_gallery(run / "embeddings.npz").vectors.shape == (36, 12)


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


def test_a_broken_image_is_left_out_of_a_run(photos, tmp_path):
    own = shutil.copytree(photos, tmp_path / "photos")
    (own / "class 00" / "0.png").write_bytes(b"")
    assert len(tiny.train(own, tmp_path / "run")["data"]["broken_images"]) == 1


def test_a_refit_logs_after_the_runs_steps_and_an_extension_replaces_it(photos, tmp_path):
    changes = {"model.frozen": True, "head.shrinkages": "", "train.refit": "training"}
    for steps in (12, 16):
        best = tiny.train(photos, tmp_path, changes | {"train.steps": steps})["best_step"]
        refitted = [row["step"] for row in tiny.metrics(tmp_path) if row["phase"] == "refit"]
        assert refitted == list(range(steps + 1, steps + 1 + best))
        assert [path.name for path in tmp_path.glob("checkpoints/refit*")] == [f"refit-{steps}"]


def test_a_refit_on_all_classes_changes_the_model_and_not_the_figures(bier, photos, tmp_path):
    plain, final = (
        tiny.train(photos, tmp_path / refit, FROZEN | {"train.refit": refit})
        for refit in ("none", "all")
    )
    assert (final["map@r"], final["refit"]) == (plain["map@r"], "all")
    assert bier_jax.load(tmp_path / "none").model_id != bier_jax.load(tmp_path / "all").model_id
    scored = json.loads(bier("evaluate", f"--model={tmp_path}/all", "--json"))
    assert scored["map@r"] == pytest.approx(plain["map@r"])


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
        {"loss.name": "arcface", "loss.options.sub_centres": 2},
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


@pytest.mark.parametrize("loss", ["activation", "adversarial"])
def test_a_decorrelating_start_lowers_the_learners_correlation(photos, tmp_path, loss):
    start = {"model.frozen": True, "head.shrinkages": "", "train.steps": 1}
    start |= {"optimizer.head_learning_rate": 0}
    plain = tiny.train(photos, tmp_path / "plain", start)
    spread = tiny.train(photos, tmp_path / "spread", start | {"diversity.init": loss})
    assert spread["learner_correlation"] < 0.9 * plain["learner_correlation"]


def test_the_moving_average_is_that_of_the_weights_after_each_step(photos, tmp_path):
    """Under a constant rate, a longer run passes through the weights of each shorter one."""
    steady = FROZEN | {"optimizer.schedule": "constant", "optimizer.warmup_share": 0}
    steady |= {"data.validation_share": 0, "optimizer.head_learning_rate": 0.05}

    def kernel(name, steps, changes=()):
        tiny.train(photos, tmp_path / name, steady | {"train.steps": steps, **dict(changes)})
        return bier_jax.load(tmp_path / name).model.head["kernel"]

    expected = kernel("start", 1, {"optimizer.head_learning_rate": 0})
    for step, share in enumerate((9 / 10, 0.85, 0.85), start=1):
        last = kernel("plain", step)
        expected = expected + share * (last - expected)
    found = kernel("averaged", 3, {"optimizer.average": 0.15})
    assert np.linalg.norm(found - expected) < 0.01 * np.linalg.norm(last - expected)


def test_only_the_tuned_blocks_change(photos, finished_run, tmp_path):
    changes = {"model.tune_from": 1, "model.train_statistics": False, "data.validation_share": 0}
    tiny.train(photos, tmp_path / "start", changes | {"train.steps": 0})
    tiny.train(photos, tmp_path / "tuned", changes)
    start, tuned = (bier_jax.load(tmp_path / name).model.variables for name in ("start", "tuned"))
    np.testing.assert_equal(tuned["params"]["block0"], start["params"]["block0"])
    np.testing.assert_equal(tuned["batch_stats"], start["batch_stats"])
    kernels = [v["params"]["block1"]["ConvNorm_0"]["kernel"] for v in (start, tuned)]
    assert not np.array_equal(*kernels)
