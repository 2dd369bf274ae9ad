"""The same run on one device, on several, and on several hosts."""

import os
import shutil
import subprocess
import sys

import jax
import numpy as np
import pytest

import bier_jax
from benchmarks.jobs import step_program
from bier_jax import UserError, mesh
from bier_jax.training.sources import Batch
from tests import tiny


def rewind(run, folder):
    """A copy of a finished run, as it stood after step 8."""
    shutil.copytree(run, folder)
    shutil.rmtree(folder / "checkpoints/12")
    (folder / "results.json").unlink()
    return folder


def assert_same_run(run, reference):
    np.testing.assert_allclose(tiny.losses(run)[:4], tiny.losses(reference)[:4], atol=1e-5)
    np.testing.assert_allclose(tiny.losses(run), tiny.losses(reference), atol=1e-3)
    results, expected = (tiny.read(folder, "results.json") for folder in (run, reference))
    assert results["map@r"] == pytest.approx(expected["map@r"], abs=0.01)
    assert results["untrained"] == pytest.approx(expected["untrained"])


def test_four_devices_train_as_one_does(photos, finished_run, tmp_path):
    tiny.finish(tiny.start(tiny.flags(photos, tmp_path), devices=4))
    assert_same_run(tmp_path, finished_run)


def test_a_checkpoint_moves_from_one_device_to_eight_and_back(photos, finished_run, tmp_path):
    run = rewind(finished_run, tmp_path / "run")
    layout = {"train.shard_parameters": True, "model.remat": True}
    log = tiny.finish(tiny.start(tiny.flags(photos, run, layout), devices=8))
    assert "checkpoint of step 8" in log
    assert_same_run(run, finished_run)
    reference = shutil.copytree(finished_run, tmp_path / "reference")
    for folder in (run, reference):
        tiny.train(photos, folder, {"train.steps": 16})
    assert_same_run(run, reference)


def test_two_hosts_of_two_devices_train_evaluate_save_and_resume(photos, finished_run, tmp_path):
    first, layout = tmp_path / "first", {"train.shard_parameters": True}
    tiny.finish(tiny.start(tiny.flags(photos, first, layout), devices=2, hosts=2))
    assert_same_run(first, finished_run)
    second = rewind(first, tmp_path / "second")
    log = tiny.finish(tiny.start(tiny.flags(photos, second, layout), devices=2, hosts=2))
    assert log.count("checkpoint of step 8") == 2
    assert tiny.losses(second) == tiny.losses(first)
    assert tiny.read(second, "results.json") == tiny.read(first, "results.json")


def test_embedding_uses_every_device_and_gives_the_same_vectors(photos, finished_run, tmp_path):
    script = (
        "import sys, jax, bier_jax.main as m, bier_jax.model.runner as r; run = r.Runner.run\n"
        "def seen(self, weights, batches):\n"
        "    print(len(jax.tree.leaves(weights)[0].devices()), self.batch_size % 4)\n"
        "    return run(self, weights, batches)\n"
        "r.Runner.run = seen; m.main()"
    )
    words = ["embed", f"--model={finished_run}", f"--out={tmp_path}/four.npz", photos]
    printed = subprocess.check_output(
        [sys.executable, "-c", script, *words], env={**os.environ, "JAX_NUM_CPU_DEVICES": "4"}
    )
    assert printed.startswith(b"4 0")
    found = np.load(tmp_path / "four.npz")
    expected = bier_jax.load(finished_run).embed(found["paths"])
    np.testing.assert_allclose(found["embeddings"], expected, atol=1e-5)


def test_a_batch_that_does_not_divide_is_refused_with_the_nearest_sizes(monkeypatch):
    monkeypatch.setattr(mesh.Devices, "count", 8)
    with pytest.raises(UserError, match="96 or 104"):
        mesh.Devices.first().check_batch_size(100)


@pytest.mark.parametrize("backbone", ["resnet18", "facebook/dinov2-small"])
def test_the_step_lowers_for_a_tpu(backbone, monkeypatch):
    settings = {"model.backbone": backbone, "model.precision": "bfloat16", "loss.name": "triplet"}
    trainer, initial_state, constants = step_program(
        settings | {"diversity.auxiliary": "adversarial"}
    )
    state, rows = jax.eval_shape(initial_state), jax.ShapeDtypeStruct((128,), np.int32)
    batch = Batch(jax.ShapeDtypeStruct((999, 256, 256, 3), np.uint8), rows, rows)
    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")
    traced = trainer.jit(state, batch).trace(state, constants, batch)
    program = traced.lower(lowering_platforms=("tpu",)).as_text()
    assert "stablehlo.dot_general" in program
    assert "xbf16>" in program
    assert all(leaf.dtype == np.float32 for leaf in jax.tree.leaves(state.params))


def test_this_xla_knows_the_options_that_a_gpu_gets(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(jax, "default_backend", lambda: "gpu")
        options = mesh.compiler_options(brief=True)
    assert options
    assert jax.jit(lambda x: x + 1, compiler_options=options)(1) == 2
