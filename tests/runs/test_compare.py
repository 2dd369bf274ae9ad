import json

import numpy as np
import pytest
import safetensors.numpy

from bier_jax.main import execute
from bier_jax.runs import compare
from tests import tiny
from tests.backbones import oracle


def test_an_interval_is_students():
    # The deviation is 1, and t at 97.5% with 2 degrees of freedom is 4.303.
    assert compare._over_seeds([1, 2, 3])["interval"] == pytest.approx(4.303 / 3**0.5, rel=1e-3)
    assert compare._over_seeds([1])["interval"] is None


def test_variants_are_tuned_on_validation_scored_once_and_resumed(photos, tmp_path, capsys):
    command = [
        *("compare", *tiny.flags(photos, tmp_path, {"model.frozen": True}), "--seeds=2"),
        *("--variant=one model.learners=1", "--variant=three model.learners=3"),
        "--tune=optimizer.head_learning_rate=0,0.03",
    ]
    assert execute([*command, "--json"]) == 0
    one, three = json.loads(capsys.readouterr().out)
    trials = {path: path.read_text() for path in (tmp_path / "trials").iterdir()}
    assert sum("test" in json.loads(trial) for trial in trials.values()) == 4
    for row in (one, three):
        best = max(row["tuning"], key=lambda trial: trial["map@r"])
        assert best | row["tuned"] == best
    paired = np.subtract(three["map@r"]["values"], one["map@r"]["values"])
    assert three["difference"]["map@r"]["values"] == pytest.approx(paired)
    assert (len(three["learner_recall@1"]), one["learner_correlation"]) == (3, None)

    written = {path: path.stat().st_mtime_ns for path in trials}
    assert execute(command) == 0
    assert {path: path.stat().st_mtime_ns for path in (tmp_path / "trials").iterdir()} == written
    assert f"{100 * three['map@r']['mean']:.2f} ±" in capsys.readouterr().out
    assert (tmp_path / "comparison.png").read_bytes().startswith(b"\x89PNG")


def test_checkpoints_in_folders_of_the_same_name_are_told_apart(bier, photos, tmp_path):
    first, second = (oracle.write("vit", tmp_path / side / "final")[0] for side in "ab")
    tensors = safetensors.numpy.load_file(f"{second}/model.safetensors")
    changed = {name: np.flip(tensor).copy() for name, tensor in tensors.items()}
    safetensors.numpy.save_file(changed, f"{second}/model.safetensors")
    flags = tiny.flags(photos, tmp_path / "compared", {"train.steps": 0})
    rows = bier("compare", *flags, f"--grid=model.backbone={first},{second}", "--seeds=1", "--json")
    assert json.loads(rows)[1]["difference"]["map@r"]["mean"] != 0


def test_a_shared_setting_need_only_apply_to_some_variant(bier, photos, tmp_path):
    flags = tiny.flags(photos, tmp_path, {"model.frozen": True, "train.steps": 1})
    command = ["compare", *flags, "--seeds=1", "--json", "--tune=diversity.lambda_div=0.1,1"]
    assert "lambda_div has no effect" in bier(*command, "--variant=plain", status=2)
    rows = bier(*command, "--variant=plain", "--variant=spread diversity.auxiliary=activation")
    assert [row["name"] for row in json.loads(rows)] == ["plain", "spread"]
