"""Features against the publishers' implementations. Published weights are downloaded.

BIER_PEER_PYTHON names a Python with torchvision, timm and transformers, and BIER_TEST_DATA a
folder whose `cub_sample` holds JPEG files. Add `-s` to see the errors.
"""

import os
import subprocess
from pathlib import Path

import jax
import numpy as np
import pytest

from bier_jax.backbones.backbone import build_backbone, initial_variables
from bier_jax.backbones.description import describe, with_statistics

PEER, DATA = os.environ.get("BIER_PEER_PYTHON"), os.environ.get("BIER_TEST_DATA")
pytestmark = pytest.mark.skipif(not PEER, reason="needs BIER_PEER_PYTHON")


def run_peer(*arguments):
    subprocess.run([PEER, Path(__file__).with_name("peer_features.py"), *arguments], check=True)


def worst_error(description, file, sources=("",)):
    """The largest distance from the peer's features, as a share of their norm."""
    peer, errors = np.load(file), []
    backbone = build_backbone(description, pooling=["auto"])
    apply, size = jax.jit(backbone.apply), peer["pixels"].shape[1:3]
    for source in sources:
        variables = initial_variables(
            backbone, image_size=size, weights=str(source), key=jax.random.key(0)
        )
        (found,) = apply(variables, peer["pixels"])
        distances = np.linalg.norm(found - peer["features"], axis=1)
        errors.append(distances / np.linalg.norm(peer["features"], axis=1))
    print(f"{description.name} at {file.stem}: relative error {np.max(errors):.1e}")
    return np.max(errors)


@pytest.mark.skipif(not DATA, reason="needs BIER_TEST_DATA")
@pytest.mark.parametrize(
    "name",
    [
        "google/siglip2-base-patch16-224",
        "facebook/dinov2-with-registers-small",
        "timm/convnext_tiny.fb_in22k",
        "microsoft/resnet-50",
        "timm/resnet18.a1_in1k",
        "timm/resnet50.a1_in1k",
        "timm/resnet50.tv_in1k",
        "timm/vit_small_patch16_224.dino",
        "facebook/dinov2-small",
        "facebook/dinov2-base",
        "google/vit-base-patch16-224",
    ],
)
def test_published_weights_give_the_publishers_features(name, tmp_path):
    description = describe(name)
    run_peer(tmp_path, "published", name, *sorted(Path(DATA, "cub_sample").rglob("*.jpg"))[:3])
    assert worst_error(description, tmp_path / "{}x{}.npz".format(*description.size)) < 1e-4
    # A built-in name keeps its features, and this one's positions lack timm's antialiasing.
    if name != "timm/vit_small_patch16_224.dino":
        assert worst_error(description, tmp_path / "224x112.npz") < 1e-4


def test_random_models_of_every_family_give_the_publishers_features(tmp_path):
    run_peer(tmp_path, "random")
    errors = {}
    for file in sorted(tmp_path.glob("*/*.npz")):
        folder = file.parent
        state_dicts = list(folder.glob("*.pth"))
        if folder.name == "googlenet":
            errors[file] = worst_error(describe("googlenet"), file, state_dicts)
        else:
            description = with_statistics(describe(str(folder)), mean=0.5, std=0.25)
            errors[file] = worst_error(description, file, ["", *state_dicts])
    assert errors
    assert not {file: error for file, error in errors.items() if not error < 1e-4}
