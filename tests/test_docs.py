"""The manual's commands and examples, with a small stand-in for the pretrained backbone."""

import dataclasses
import re
import runpy
import shlex
import sys

import flax.linen as nn
import numpy as np
import pytest
import safetensors.numpy
from etils import epath
from flax.traverse_util import flatten_dict
from PIL import ExifTags, Image

import bier_jax
from bier_jax.backbones.description import REGISTERED, Description, describe, registered
from bier_jax.config import flatten
from bier_jax.main import execute, parse
from bier_jax.model.extractor import ImageExtractor
from bier_jax.model.file import save_model
from bier_jax.model.model import untrained_model
from tests import tiny

README, DOCS = tiny.ROOT / "README.md", tiny.ROOT / "docs"
PAGES = [README, tiny.ROOT / "CHANGELOG.md", *sorted(DOCS.glob("*.md"))]
EXAMPLES = DOCS / "examples"


class Patches(nn.Module):
    """A grid of mean colours, at any size of image."""

    @nn.compact
    def __call__(self, x, update_statistics):
        rows, columns = (side // 4 for side in x.shape[1:3])
        grid = nn.avg_pool(x, (rows, columns), (rows, columns))[:, :4, :4].reshape(-1, 16, 3)
        return nn.Dense(64)(grid.reshape(-1, 1, 48).repeat(2, axis=1))


def commands(page):
    blocks = "".join(re.findall(r"```\w*\n(.*?)```", page.read_text(), re.DOTALL))
    lines = blocks.replace("\\\n", " ").splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("bier ")]


def run_python(page):
    names = {}
    exec(re.search(r"```python\n(.*?)```", page.read_text(), re.DOTALL)[1], names)
    return names


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.fixture
def users_folder(photos, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "photos").symlink_to(photos)
    Image.open(photos / "class 05/0.png").save("query.jpg", quality=100, subsampling=0)
    weights = str(tmp_path / "stand-in.safetensors")
    trunk = Patches
    for name in ("facebook/dinov2-small", "google/siglip2-base-patch16-224"):
        stand_in = Description(name, REGISTERED, pretrained=True, folder=weights)
        monkeypatch.setitem(registered, name, (stand_in, trunk))
    variables = untrained_model(ImageExtractor(stand_in), "random").variables
    safetensors.numpy.save_file(flatten_dict(variables, sep="/"), weights)
    return tmp_path


def test_the_commands_from_photos_to_search_run(users_folder, bier):
    for page in (README, DOCS / "gallery.md", DOCS / "using.md", DOCS / "running.md"):
        for words in commands(page):
            if words[0] != "serve":  # It would not return.
                bier(*words)
    assert (
        np.load("short.npz")["embeddings"].shape[1] < np.load("gallery.npz")["embeddings"].shape[1]
    )

    names = run_python(README)
    assert names["matches"][0]["path"] == "photos/class 05/0.png"
    assert run_python(DOCS / "using.md")["metrics"]["queries"] == 144
    assert run_python(DOCS / "gallery.md")["counts"]["unchanged"] == 144


def test_the_commands_for_vectors_run(users_folder, bier):
    vectors = np.random.default_rng(0).normal(size=(144, 16))
    np.savez("vectors.npz", embeddings=vectors, labels=np.arange(144) // 6)
    np.savez("new.npz", embeddings=vectors[[77]])
    printed = {words[0]: bier(*words) for words in commands(DOCS / "vectors.md")}
    assert printed["search"].splitlines()[1].split() == ["1", "1.0000", "77", "label=12"]
    assert len(np.load("features.npz")["labels"]) == 144


@pytest.mark.parametrize(("fit", "resample"), [("crop", "bicubic"), ("stretch", "bilinear")])
def test_pillow_feeds_an_exported_model_as_embed_does(fit, resample, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    backbone = dataclasses.replace(
        describe("small"), resize=(20, 12), size=(16, 8), fit=fit, resample=resample
    )
    save_model(epath.Path("model"), untrained_model(ImageExtractor(backbone, ("flat",))))
    sideways = Image.Exif()
    sideways[ExifTags.Base.Orientation] = 6
    pixels = np.random.default_rng(0).integers(0, 256, (37, 29, 3), np.uint8)
    Image.fromarray(pixels).save("photo.jpg", exif=sideways)
    model = bier_jax.load("model")
    model.export("model.onnx")

    monkeypatch.setattr(sys, "argv", ["", "model.onnx", "model/config.json", "photo.jpg"])
    found = runpy.run_path(str(EXAMPLES / "feed_onnx.py"))["vectors"]
    np.testing.assert_allclose(found, model.embed("photo.jpg"), atol=1e-5)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_command_has_real_options_and_every_link_a_target(page):
    for args in map(parse, commands(page)):
        if "config" in args:
            assert bier_jax.load_config(args.config, args.changes).train.batch_size
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)


def test_the_readme_lists_every_page():
    text = README.read_text()
    assert [page.name for page in DOCS.glob("*.md") if f"(docs/{page.name})" not in text] == []


def test_the_table_of_keys_has_every_setting_and_no_other():
    rows = (DOCS / "configuration.md").read_text().partition("## Keys")[2].splitlines()
    listed = re.findall("`(.*?)`", "".join(row.split("|")[1] for row in rows if "|" in row))
    assert set(listed) == {*flatten(bier_jax.default_config().to_dict()), "loss.options.NAME"}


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
