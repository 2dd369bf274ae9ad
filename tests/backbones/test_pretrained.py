import tarfile

import jax
import numpy as np
import pytest
from safetensors.numpy import save_file

from bier_jax.backbones.backbone import build_backbone, initial_variables
from bier_jax.backbones.description import Description
from bier_jax.errors import UserError


@pytest.fixture
def tensors():
    """A ResNet of one unit, with timm's names."""
    random = np.random.default_rng(0)
    shapes = {
        "conv1.weight": (64, 3, 7, 7),
        "layer1.0.conv1.weight": (64, 64, 3, 3),
        "layer1.0.conv2.weight": (64, 64, 3, 3),
        "fc.weight": (10, 64),
    }
    for norm in ("bn1", "layer1.0.bn1", "layer1.0.bn2"):
        shapes |= {f"{norm}.{n}": (64,) for n in ("weight", "bias", "running_mean", "running_var")}
    return {name: random.random(shape).astype(np.float16) for name, shape in shapes.items()}


def load(weights):
    backbone = build_backbone(Description("tiny", "resnet", {"depths": (1,)}), pooling=["avg"])
    return initial_variables(
        backbone, image_size=(16, 16), weights=str(weights), key=jax.random.key(0)
    )


def test_a_folder_of_weights_loads_as_float32_in_our_layout(tensors, tmp_path):
    save_file(tensors, tmp_path / "model.safetensors")

    variables = load(tmp_path)

    kernel = variables["params"]["block0"]["conv1"]["kernel"]
    assert kernel.dtype == np.float32
    assert kernel[5, 6, 2, 40] == tensors["conv1.weight"][40, 2, 5, 6]
    statistics = variables["batch_stats"]["block1"]["unit0"]["conv2"]["BatchNorm_0"]
    np.testing.assert_array_equal(statistics["var"], tensors["layer1.0.bn2.running_var"])


@pytest.mark.parametrize(
    "change", [{"bn1.bias": (32,)}, {"layer1.1.bn1.bias": (64,)}, {"bn1.bias": None}]
)
def test_weights_of_another_architecture_are_refused(change, tensors, tmp_path):
    kept = {name: array for name, array in tensors.items() if name not in change}
    added = {name: np.zeros(shape) for name, shape in change.items() if shape}
    save_file(kept | added, tmp_path / "model.safetensors")
    with pytest.raises(UserError, match="do not fit this backbone"):
        load(tmp_path)


@pytest.mark.parametrize("name", ["weights.safetensors", "weights.pth"])
def test_missing_and_damaged_files_are_named(name, tmp_path):
    with pytest.raises(UserError, match=f"no weights at .*{name}"):
        load(tmp_path / name)
    (tmp_path / name).write_bytes(b"<html>Not found</html>")
    with pytest.raises(UserError, match=f"Cannot read weights from .*{name}"):
        load(tmp_path / name)


def test_the_tar_format_of_early_pytorch_is_named_as_the_cause(tmp_path):
    with tarfile.open(tmp_path / "old.pth", "w") as archive:
        archive.addfile(tarfile.TarInfo("storages"))
    with pytest.raises(UserError, match="tar format of early PyTorch"):
        load(tmp_path / "old.pth")


def test_a_file_that_was_cut_short_is_refused(tensors, tmp_path):
    file = tmp_path / "model.safetensors"
    save_file(tensors, file)
    file.write_bytes(file.read_bytes()[:-2])
    with pytest.raises(UserError, match="Cannot read weights"):
        load(tmp_path)
