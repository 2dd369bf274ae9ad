import huggingface_hub
import jax
import numpy as np
import pytest
from safetensors.numpy import save_file

from bier_jax.backbones.backbone import build_backbone, initial_variables
from bier_jax.backbones.convert import resize_positions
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


def test_the_hub_is_asked_only_for_what_is_not_cached(tensors, tmp_path, monkeypatch):
    def offline(*_, **__):
        raise ConnectionError("no route")

    save_file(tensors, tmp_path / "cached")
    cache = {"owner/cached": str(tmp_path / "cached")}
    monkeypatch.setattr(
        huggingface_hub, "try_to_load_from_cache", lambda name, *_, **__: cache.get(name)
    )
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", offline)

    assert set(load("owner/cached")["params"]) == {"block0", "block1"}
    with pytest.raises(ConnectionError, match=r"Could not download .*owner/other .*no route"):
        load("owner/other")


def test_positions_are_resized_with_pytorchs_bicubic_kernel():
    positions = np.random.default_rng(0).random((1 + 4 * 4, 3))
    # Halving samples midway between pixels, where Keys' kernel with a = -0.75 has the taps
    # (-3, 19, 19, -3) / 32. The tap beyond the edge falls on the edge.
    halve = np.array([[16, 19, -3, 0], [0, -3, 19, 16]]) / 32

    expected = [positions[0], *np.kron(halve, halve) @ positions[1:]]
    np.testing.assert_allclose(resize_positions(positions, (2, 2)), expected)
    np.testing.assert_allclose(resize_positions(positions, (4, 4)), positions)
