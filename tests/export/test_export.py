import inspect
import json
import os
import sys
from functools import partial
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import onnx
import onnxruntime
import pytest

from bier_jax.backbones.backbone import Backbone
from bier_jax.backbones.description import REGISTERED, Description
from bier_jax.backbones.googlenet import Inception
from bier_jax.backbones.pooling import KINDS
from bier_jax.backbones.resnet import ResNet
from bier_jax.backbones.vit import VisionTransformer
from bier_jax.errors import UserError
from bier_jax.export.write import export

SIZE = 20
IMAGES = np.random.default_rng(0).integers(0, 256, (5, SIZE, SIZE, 3), np.uint8)


class OwnNetwork(nn.Module):
    """GoogLeNet's unit, and layers that the built-in trunks do not use."""

    @nn.compact
    def __call__(self, x):
        x = Inception(jnp.float32, (4,) * 6)(x, False)
        x = nn.gelu(nn.GroupNorm(2)(nn.Conv(8, (3, 2), feature_group_count=2)(x)))
        x = nn.avg_pool(nn.leaky_relu(x), (2, 2), (2, 2), "SAME")
        return nn.silu(jnp.pad(x, ((0, 0), (1, 0), (0, 2), (0, 0))))


TRUNKS = {
    "resnet": partial(ResNet, depths=(1,)),
    "vit": partial(VisionTransformer, width=128, patch=7, depth=1, layer_scale=True),
    "own": OwnNetwork,
}


def write(embed, size, format, out, metadata):
    def inputs(count):
        return jax.ShapeDtypeStruct((count, *size, 3), np.uint8)

    export(embed, inputs, out, format=format, metadata=metadata)


def make_embed(name):
    kinds = tuple(kind for kind in KINDS if kind != "cls")
    backbone = Backbone(Description(name, REGISTERED), TRUNKS[name], (*kinds, "avg@0"), remat=True)
    random = np.random.default_rng(0)

    def fill(leaf):
        low, high = (-0.1, 0.1) if leaf.ndim > 1 else (0.5, 1)
        return jnp.asarray(random.uniform(low, high, leaf.shape).astype(np.float32))

    shapes = jax.eval_shape(backbone.init, jax.random.key(0), IMAGES[:, 2:-2, 2:-2])
    variables = jax.tree.map(fill, shapes)

    def embed(images):
        crops, count = images[:, 2:-2, 2:-2], images.shape[0]
        parts = backbone.apply(variables, jnp.concatenate([crops, crops[:, :, ::-1]]))
        features = jnp.concatenate(parts, axis=1)
        features = features[:count] + 2 * features[count:]
        features = jnp.sign(features) * jnp.abs(features) ** 1.5
        return features / jnp.linalg.norm(features, axis=1, keepdims=True)

    return embed


@pytest.mark.parametrize("name", TRUNKS)
def test_onnx_gives_the_models_vectors_at_another_batch_size(name, tmp_path):
    embed, out = make_embed(name), tmp_path / "model.onnx"

    write(embed, (SIZE, SIZE), "onnx", out, {"model_id": "abc"})

    model = onnx.load(out)
    onnx.checker.check_model(model, full_check=True)
    assert {entry.key: entry.value for entry in model.metadata_props} == {"model_id": "abc"}
    assert any(node.op_type == "Conv" for node in model.graph.node) == (name != "vit")
    (found,) = onnxruntime.InferenceSession(out).run(["embeddings"], {"images": IMAGES})
    np.testing.assert_allclose(found, jax.jit(embed)(IMAGES), atol=1e-5)


def test_stablehlo_gives_the_models_vectors_and_serves_every_platform(tmp_path):
    embed, out = make_embed("resnet"), tmp_path / "model.stablehlo"

    write(embed, (SIZE, SIZE), "stablehlo", out, {"model_id": "abc"})

    exported = jax.export.deserialize(bytearray(out.read_bytes()))
    assert exported.platforms == ("cpu", "cuda", "tpu")
    np.testing.assert_allclose(exported.call(IMAGES), jax.jit(embed)(IMAGES), atol=1e-5)
    assert json.loads((tmp_path / "model.stablehlo.json").read_text()) == {"model_id": "abc"}


def colours(images):
    return images.astype(jnp.float32).mean((1, 2))


@pytest.mark.parametrize(
    ("embed", "format", "message"),
    [
        (lambda x: colours(x) - colours(x).mean(0) / 2 - 60, "onnx", "differs from the original"),
        (lambda x: colours(x) * np.nan, "stablehlo", "differs from the original"),
        (lambda x: jnp.sort(colours(x)), "onnx", "'sort'.*stablehlo"),
        (colours, "onx", "Did you mean 'onnx'"),
    ],
)
def test_a_failed_export_leaves_the_old_file(embed, format, message, tmp_path):
    (tmp_path / "model").write_text("old")

    with pytest.raises(UserError, match=message):
        write(embed, (SIZE, SIZE), format, tmp_path / "model", {})

    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_missing_onnx_names_the_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(UserError, match=r"bier_jax\[onnx\]"):
        write(colours, (SIZE, SIZE), "onnx", tmp_path / "model.onnx", {})


def test_images_need_not_be_square(tmp_path):
    write(colours, (6, 10), "onnx", tmp_path / "model.onnx", {})
    (images,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").get_inputs()
    assert images.shape[1:] == [6, 10, 3]


@pytest.mark.parametrize("format", ["onnx", "stablehlo"])
def test_a_file_names_no_folder_of_its_maker(format, tmp_path):
    def embed(images):
        return nn.softmax(colours(images) / 255)

    settings = dict(jax.config.values)
    jax.jit(embed)(IMAGES)
    write(embed, (SIZE, SIZE), format, tmp_path / "model", {"model_id": __file__})
    written = b"".join(path.read_bytes() for path in tmp_path.iterdir())
    for source in (__file__, jax.__file__, inspect.getfile(export)):
        assert os.fsencode(Path(source).parents[1]) not in written
    assert jax.config.values == settings
