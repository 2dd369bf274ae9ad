"""Keeps tests off the user's cache and off any accelerator, and shares one small trained run."""

import os
import signal
import tempfile

import pytest
from hypothesis import HealthCheck, settings

from tests import tiny

collect_ignore_glob = ["*/peer_*.py"]  # Programs for the peer's Python.

# Parallel workers inherit the folder, and so share compiled programs.
if "PYTEST_XDIST_WORKER" not in os.environ:
    _cache = tempfile.TemporaryDirectory(prefix="bier-tests-")
    os.environ["BIER_CACHE"] = _cache.name
os.environ["JAX_PLATFORMS"] = "cpu"
# The tests' programs are tiny, so compiling them well costs more than running them.
os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
# A background job inherits these as ignored, and so would the processes that tests signal.
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_DFL)

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=15,
    database=None,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.differing_executors],
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    return tiny.write_photos(tmp_path_factory.mktemp("data") / "photos")


@pytest.fixture(scope="session")
def finished_run(photos, tmp_path_factory):
    """Read it only; a test that changes a run copies it first."""
    import bier_jax

    folder = tmp_path_factory.mktemp("finished") / "run"
    bier_jax.train(tiny.config(photos), folder)
    return folder


@pytest.fixture
def bier(capsys):
    """Runs a command, and gives its output or, if it should fail, its error."""
    from bier_jax.main import execute

    def call(*words, status=0):
        assert execute(list(map(str, words))) == status
        printed = capsys.readouterr()
        return printed.err if status else printed.out

    return call
