"""Features against the publishers' implementations, on real photos. Downloads the weights.

BIER_PEER_PYTHON names a Python with torchvision, timm and transformers, and BIER_TEST_DATA a
folder whose `cub_sample` holds JPEG files. Add `-s` to see the errors.
"""

import os
import subprocess
from pathlib import Path

import jax
import numpy as np
import pytest
from PIL import Image

from bier_jax.backbones.backbone import build_backbone, initial_variables

PEER, DATA = os.environ.get("BIER_PEER_PYTHON"), os.environ.get("BIER_TEST_DATA")
pytestmark = pytest.mark.skipif(
    not (PEER and DATA), reason="needs BIER_PEER_PYTHON and BIER_TEST_DATA"
)


def check_parity(name, size, folder, weights=("",)):
    photos = sorted(Path(DATA, "cub_sample").rglob("*.jpg"))[:3]
    pixels = np.stack([Image.open(path).convert("RGB").resize((size, size)) for path in photos])
    np.save(folder / "pixels.npy", pixels)
    subprocess.run([PEER, Path(__file__).with_name("peer_features.py"), folder, name], check=True)
    expected = np.load(folder / "features.npy")
    backbone = build_backbone(name, pooling=["auto"])
    apply = jax.jit(backbone.apply)
    for source in weights:
        variables = initial_variables(
            backbone, image_size=size, weights=source, key=jax.random.key(0)
        )
        (found,) = apply(variables, pixels)
        error = np.max(np.linalg.norm(found - expected, axis=1) / np.linalg.norm(expected, axis=1))
        print(f"{name} at {size} px: relative error {error:.1e}")
        assert error < 1e-3


@pytest.mark.parametrize(
    ("name", "size"),
    [
        ("timm/resnet18.a1_in1k", 224),
        ("timm/resnet50.a1_in1k", 224),
        ("timm/resnet50.tv_in1k", 227),
        ("timm/vit_small_patch16_224.dino", 224),
        ("facebook/dinov2-small", 224),
        ("facebook/dinov2-small", 160),
        ("facebook/dinov2-base", 112),
        ("google/vit-base-patch16-224", 224),
    ],
)
def test_published_weights_give_the_publishers_features(name, size, tmp_path):
    check_parity(name, size, tmp_path)


@pytest.mark.parametrize("size", [224, 100])
def test_googlenet_matches_torchvision_from_both_containers(size, tmp_path):
    files = [str(tmp_path / name) for name in ("archive.pth", "stream.pth")]
    check_parity("googlenet", size, tmp_path, files)
