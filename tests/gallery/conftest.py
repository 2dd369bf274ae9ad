import shutil

import pytest

import bier_jax
from bier_jax.embedder import Embedder


@pytest.fixture(scope="session")
def model(finished_run):
    return bier_jax.load(finished_run)


@pytest.fixture
def shop(photos, tmp_path, monkeypatch):
    """The working folder, with four classes of six photos."""
    for number in range(4):
        shutil.copytree(photos / f"class 0{number}", tmp_path / f"shop/photos/class 0{number}")
    monkeypatch.chdir(tmp_path / "shop")
    return tmp_path / "shop"


@pytest.fixture
def embedded(monkeypatch):
    """The name of each file that reaches a model."""
    names, batches = [], Embedder.batches

    def watched(self, records, broken):
        names.extend(path.rpartition("/")[2] for path in records.paths.tolist())
        return batches(self, records, broken)

    monkeypatch.setattr(Embedder, "batches", watched)
    return names
