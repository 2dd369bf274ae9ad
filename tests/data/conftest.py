import os
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image


@pytest.fixture
def cache(tmp_path_factory, monkeypatch):
    """An empty cache, for tests that look inside it."""
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("BIER_CACHE", str(folder))
    return folder / "bier_jax"


@pytest.fixture
def write_image(tmp_path):
    """Writes noise that depends on the file's name below `tmp_path`, so that all images differ."""

    def write(name, size=(20, 16)):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        rng = np.random.default_rng(zlib.crc32(str(name).encode()))
        Image.fromarray(rng.integers(256, size=(size[1], size[0], 3), dtype=np.uint8)).save(path)
        return path

    return write


@pytest.fixture
def photos(write_image, tmp_path):
    """A folder of 3 classes of 7 images."""
    for label in "abc":
        for number in range(7):
            write_image(f"photos/{label}/{number}.png")
    return tmp_path / "photos"


@pytest.fixture
def real_data():
    """Finds a real data set in the folder that BIER_TEST_DATA names, or skips the test."""

    def find(name):
        root = os.environ.get("BIER_TEST_DATA")
        if not root or not Path(root, name).exists():
            pytest.skip(f"Needs {name}/ in the folder that BIER_TEST_DATA names.")
        return Path(root, name)

    return find
