import logging
import resource
import shutil

import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from etils import epath

from bier_jax import UserError
from bier_jax.errors import may_pass
from bier_jax.runs import checkpoint
from bier_jax.runs.checkpoint import Checkpoints


def arrays(step):
    return {"weights": jnp.asarray(np.random.default_rng(step).random(50_000, np.float32))}


def save(folder, *steps):
    checkpoints = Checkpoints(epath.Path(folder))
    try:
        for step in steps:
            checkpoints.save(step, arrays(step), {"note": step})
    finally:
        checkpoints.close()


def restored_step(folder):
    step, found, notes = Checkpoints(epath.Path(folder)).restore(arrays(0))
    np.testing.assert_array_equal(found["weights"], arrays(step)["weights"])
    assert notes == {"note": step}
    return step


def contents(folder):
    return {p.relative_to(folder): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkpoints")
    save(folder, 1, 2)
    return folder


@pytest.fixture
def folder(saved, tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint, "RETRY_SECONDS", (0, 0))
    return shutil.copytree(saved, tmp_path / "checkpoints")


def fail_reads(monkeypatch, errors):
    restore = ocp.StandardCheckpointHandler.restore

    def failing(*args, **options):
        if errors:
            raise errors.pop()
        return restore(*args, **options)

    monkeypatch.setattr(ocp.StandardCheckpointHandler, "restore", failing)


@pytest.mark.parametrize(
    ("error", "passing"),
    [
        (ConnectionResetError(104, "Connection reset by peer"), True),
        (ValueError("UNAVAILABLE: Error reading 'd/1': CURL error"), True),
        (ValueError("ABORTED: All 32 retry attempts failed"), True),
        (ValueError("PERMISSION_DENIED: Error opening [os_error_code='13']"), False),
        (ValueError("FAILED_PRECONDITION: Error reading [os_error_code='9']"), False),
        (PermissionError(13, "Permission denied"), False),
        (RuntimeError("RESOURCE_EXHAUSTED: Out of memory"), False),
        (MemoryError(), False),
    ],
)
def test_a_fault_in_reading_is_retried_and_costs_no_checkpoint(
    saved, folder, monkeypatch, error, passing
):
    errors = [error] * 5
    fail_reads(monkeypatch, errors)
    with pytest.raises(UserError, match="unharmed") as raised:
        restored_step(folder)
    assert may_pass(raised.value) == passing
    assert restored_step(folder) == 2
    assert contents(folder) == contents(saved)


@pytest.mark.parametrize("harm", ["cut", "deleted"])
def test_whichever_file_is_harmed_the_run_goes_on_and_nothing_is_lost(saved, tmp_path, harm):
    steps = set()
    for number, (name, content) in enumerate(contents(saved / "2").items()):
        folder = shutil.copytree(saved, tmp_path / str(number))
        (folder / "2" / name).write_bytes(content[: len(content) // 2])
        if harm == "deleted":
            (folder / "2" / name).unlink()
        before, step = contents(folder / "2"), restored_step(folder)
        steps.add(step)
        save(folder, 3)
        assert {path.name for path in folder.glob("[0-9]")} == {str(step), "3"}, name
        (kept,) = folder.glob("2" if step == 2 else "damaged-2-*")
        assert contents(kept) == before
    assert 1 in steps


def test_a_failed_write_gives_one_error_and_no_tracebacks(folder, caplog):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, before[1]))
    try:
        with pytest.raises(UserError, match=r"Could not write a checkpoint.*too large"):
            save(folder, 3)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert [record for record in caplog.records if record.levelno >= logging.ERROR] == []
    assert restored_step(folder) == 2
