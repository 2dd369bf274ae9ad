"""The manual's commands and examples, with a small stand-in for the pretrained backbone."""

import functools
import re
import runpy
import shlex
import sys

import numpy as np
import pytest
import safetensors.numpy
from flax.traverse_util import flatten_dict
from PIL import Image

import bier_jax
from bier_jax.backbones.description import REGISTERED, Description, registered
from bier_jax.backbones.vit import VisionTransformer
from bier_jax.config import flatten
from bier_jax.main import execute, parse
from bier_jax.model.extractor import ImageExtractor
from bier_jax.model.model import untrained_model
from tests import tiny

PAGES = [tiny.ROOT / "README.md", *sorted((tiny.ROOT / "docs").glob("*.md"))]
EXAMPLES = tiny.ROOT / "docs/examples"


def commands(page):
    blocks = "".join(re.findall(r"```\w*\n(.*?)```", page.read_text(), re.DOTALL))
    lines = blocks.replace("\\\n", " ").splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("bier ")]


@pytest.fixture
def users_folder(photos, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "photos").symlink_to(photos)
    Image.open(photos / "class 05/0.png").save("query.jpg", quality=100, subsampling=0)
    name, weights = "facebook/dinov2-small", str(tmp_path / "stand-in.safetensors")
    trunk = functools.partial(VisionTransformer, width=64, patch=56, depth=1)
    stand_in = Description(name, REGISTERED, pretrained=True, folder=weights)
    monkeypatch.setitem(registered, name, (stand_in, trunk))
    variables = untrained_model(ImageExtractor(stand_in), "random").variables
    safetensors.numpy.save_file(flatten_dict(variables, sep="/"), weights)
    return tmp_path


def test_the_commands_from_photos_to_search_run(users_folder, capsys, monkeypatch):
    pages = [PAGES[0], *(tiny.ROOT / "docs" / name for name in ("using.md", "running.md"))]
    for words in (words for page in pages for words in commands(page)):
        assert execute(words) == 0, (words, capsys.readouterr().err)
    assert (
        np.load("short.npz")["embeddings"].shape[1] < np.load("gallery.npz")["embeddings"].shape[1]
    )

    names = {}
    exec(re.search(r"```python\n(.*?)```", pages[1].read_text(), re.DOTALL)[1], names)
    assert names["metrics"]["queries"] == 144

    capsys.readouterr()
    monkeypatch.setattr(sys, "argv", ["", "runs/folder", "gallery.npz", "query.jpg"])
    runpy.run_path(str(EXAMPLES / "faiss_index.py"))
    assert capsys.readouterr().out.splitlines()[0].endswith(names["matches"][0]["path"])


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_command_has_real_options_and_every_link_a_target(page):
    for args in map(parse, commands(page)):
        if "config" in args:
            assert bier_jax.load_config(args.config, args.changes).train.batch_size
    links = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_every_setting_is_documented():
    page = (tiny.ROOT / "docs/configuration.md").read_text()
    assert [
        key for key in flatten(bier_jax.default_config().to_dict()) if f"`{key}`" not in page
    ] == []


def test_the_loss_trains_someone_elses_model():
    # Chance is 3 in 63, and the inputs themselves are mostly noise.
    assert runpy.run_path(str(EXAMPLES / "own_training_loop.py"))["results"]["recall@1"] > 0.8


def test_a_config_file_registers_a_loss_and_a_backbone(photos, tmp_path, capsys):
    config = EXAMPLES / "own_loss_and_backbone.py"
    assert (
        execute([f"--config={config}", f"--config.data.root={photos}", f"--workdir={tmp_path}"])
        == 0
    )
    assert np.mean(tiny.losses(tmp_path)[-5:]) < np.mean(tiny.losses(tmp_path)[:5])
    del registered["patches"]
    assert execute(["evaluate", f"--model={tmp_path}"]) == 2
    assert "--register" in capsys.readouterr().err
    assert execute(["evaluate", f"--model={tmp_path}", f"--register={config}"]) == 0
