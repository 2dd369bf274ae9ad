import os
import random
import re
import shutil
import signal
import time

import numpy as np
import orbax.checkpoint as ocp
import pytest

import bier_jax
from bier_jax import UserError
from bier_jax.core import losses
from bier_jax.main import execute
from tests import tiny

KILLS = int(os.environ.get("BIER_KILLS", 3))


@pytest.fixture
def unfinished(finished_run, tmp_path):
    run = shutil.copytree(finished_run, tmp_path / "run")
    (run / "results.json").unlink()
    return run


def same_outcome(run, other):
    return all(
        (run / name).read_bytes() == (other / name).read_bytes()
        for name in ("results.json", "model/model.safetensors")
    ) and tiny.losses(run) == tiny.losses(other)


def wait_for(process, condition):
    while not condition():
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.002)


def last_logged_step(run):
    log = run / "metrics.jsonl"
    return max(
        map(int, re.findall(r'"step": (\d+),', log.read_text() if log.exists() else "")), default=0
    )


def test_kills_at_random_moments_change_nothing(photos, tmp_path):
    """BIER_KILLS=20 gives the long version. Every other kill comes during a save."""
    changes, moments = {"train.steps": 8 * KILLS + 12}, random.Random(0)
    run = tmp_path / "killed"
    for kill in range(KILLS):
        process = tiny.start(tiny.flags(photos, run, changes))
        goal = 8 * kill + moments.randint(5, 8)
        wait_for(process, lambda goal=goal: last_logged_step(run) >= goal)
        if kill % 2 == 0:
            wait_for(process, lambda: list(run.glob("checkpoints/*tmp*")))
        time.sleep(moments.uniform(0, 0.03))
        process.kill()
        tiny.finish(process, -signal.SIGKILL)
    for folder in (run, tmp_path / "whole"):
        tiny.train(photos, folder, changes)
    assert same_outcome(run, tmp_path / "whole")
    assert [row["step"] for row in tiny.metrics(run)] == list(range(changes["train.steps"] + 1))


@pytest.mark.parametrize(("stop", "hosts"), [(signal.SIGINT, 1), (signal.SIGTERM, 2)])
def test_a_stop_signal_saves_and_exits(photos, tmp_path, stop, hosts):
    endless = {"train.steps": 10**6, "train.checkpoint_every": 10**6, "train.validate_every": 10**6}
    process = tiny.start(tiny.flags(photos, tmp_path, endless), devices=hosts, hosts=hosts)
    wait_for(process, lambda: last_logged_step(tmp_path) >= 2)
    process.send_signal(stop)
    log = tiny.finish(process, 75)
    step = last_logged_step(tmp_path)
    assert log.count(f"Stopped at step {step}.") == hosts
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == [str(step)]


def test_a_damaged_checkpoint_falls_back_to_the_one_before(
    photos, finished_run, unfinished, caplog
):
    files = [path for path in (unfinished / "checkpoints/12").rglob("*") if path.is_file()]
    largest = max(files, key=lambda path: path.stat().st_size)
    largest.write_bytes(largest.read_bytes()[:1000])
    tiny.train(photos, unfinished)
    assert "checkpoint of step 12 is damaged" in caplog.text
    assert same_outcome(unfinished, finished_run)


def test_with_no_sound_checkpoint_nothing_is_deleted(photos, unfinished):
    for step in ("8", "12"):
        shutil.rmtree(unfinished / "checkpoints" / step / "arrays")
    with pytest.raises(UserError, match="No checkpoint"):
        tiny.train(photos, unfinished)
    assert len(list((unfinished / "checkpoints").iterdir())) == 2


def test_a_full_disk_is_named_and_harms_no_earlier_checkpoint(
    photos, unfinished, monkeypatch, caplog
):
    async def fail(*args, **kwargs):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(ocp.StandardCheckpointHandler, "async_save", fail)
        with pytest.raises(UserError, match="the disk is full"):
            tiny.train(photos, unfinished, {"train.steps": 16})
    caplog.set_level("INFO", "bier_jax")
    assert tiny.train(photos, unfinished, {"train.steps": 16})["steps"] == 16
    assert "Continuing from the checkpoint of step 12" in caplog.text


def test_a_cache_write_that_is_cut_short_names_its_file(photos, tmp_path, monkeypatch, capsys):
    def cut_short(*args, **options):
        raise OSError("55296 requested and 51168 written")  # NumPy's words for a full disk.

    monkeypatch.setenv("BIER_CACHE", str(tmp_path))
    monkeypatch.setattr(np, "savez", cut_short)
    assert execute(tiny.flags(photos, tmp_path / "run")) == 2
    assert re.search(r"Could not write .*bier_jax.* disk is not full", capsys.readouterr().err)


def test_a_loss_that_turns_nan_stops_the_run_at_its_step(photos, unfinished, monkeypatch):
    broken = bier_jax.core.pairwise(lambda scores, same: scores * float("nan"))
    monkeypatch.setitem(losses.LOSSES, "multi_similarity", lambda: broken)
    with pytest.raises(UserError, match="at step 13"):
        tiny.train(photos, unfinished, {"train.steps": 20, "train.log_every": 10})
    assert sorted(path.name for path in (unfinished / "checkpoints").iterdir()) == ["12", "8"]


def test_vectors_that_overflow_at_validation_are_divergence_with_its_step(photos, tmp_path):
    """One step at this rate leaves weights that are finite, and features that are not."""
    wild = {
        "optimizer.learning_rate": 1e30,
        "train.validate_every": 1,
        "model.train_statistics": False,
    }
    with pytest.raises(UserError, match="stopped being finite at step 1"):
        tiny.train(photos, tmp_path, wild)
