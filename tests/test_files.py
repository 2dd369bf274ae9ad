import os
import pwd
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from PIL import Image

from bier_jax import files
from bier_jax.data.prepare import prepare
from bier_jax.data.sources import read_dataset
from bier_jax.errors import UserError


@pytest.fixture
def blocked(tmp_path, monkeypatch):
    """A file in the cache folder's place stops even root."""
    (tmp_path / "cache").write_text("mine")
    monkeypatch.setenv("BIER_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_a_cache_that_cannot_be_written_lasts_as_long_as_the_process(blocked):
    code = (
        "from bier_jax.files import cache_dir\n"
        "(cache_dir('pixels') / 'a').write_text('kept')\n"
        "print((cache_dir('pixels') / 'a').read_text(), cache_dir())"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    text, folder = done.stdout.strip().split(" ", 1)
    assert (text, Path(folder).exists(), blocked.read_text()) == ("kept", False, "mine")
    assert done.stderr.count("BIER_CACHE") == 1


def test_the_cache_command_works_without_a_cache(blocked):
    files.clear_caches()
    assert set(files.cache_sizes().values()) == {0}


def test_with_no_writable_folder_at_all_only_writing_fails(monkeypatch):
    def refuse(**_):
        raise PermissionError

    monkeypatch.setattr(tempfile, "TemporaryFile", refuse)
    folder = files.cache_dir("surveys")
    with pytest.raises(OSError, match="BIER_CACHE"):
        files.write_json(folder / "a.json", 1)


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    root = tmp_path_factory.mktemp("prepared")
    for label in "ab":
        (root / "photos" / label).mkdir(parents=True)
        Image.new("L", (4, 4)).save(root / "photos" / label / "0.png")
    prepare(read_dataset("folder", str(root / "photos")), root / "out")
    return str(root / "out")


def test_files_of_a_user_with_no_name_are_read(prepared, tmp_path, monkeypatch):
    (tmp_path / "a").write_text("abc")
    os.utime(tmp_path / "a", (5, 7))
    monkeypatch.setattr(pwd, "getpwuid", lambda uid: {}[uid])
    assert files.status(tmp_path / "a") == files.Status(size=3, modified=7)
    assert read_dataset("folder", prepared).records.labels.tolist() == ["a", "b"]


def test_prepared_data_names_the_package_that_it_lacks(prepared, monkeypatch):
    monkeypatch.setitem(sys.modules, "array_record", None)
    with pytest.raises(UserError, match="array-record package, which has no build for Windows"):
        read_dataset("folder", prepared)
