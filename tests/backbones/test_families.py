"""Each family, from a tiny checkpoint in its publisher's form, on images that are not square."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
import pytest
from safetensors.numpy import save_file

from bier_jax.backbones.backbone import build_backbone, initial_variables, trainable
from bier_jax.backbones.description import Description, describe
from bier_jax.errors import UserError
from bier_jax.export.write import export
from tests.backbones import oracle
from tests.backbones.oracle import PIXELS


def load(description, pooling=("auto",), weights="", size=(16, 8), **options):
    backbone = build_backbone(description, pooling=pooling, **options)
    key = jax.random.key(0)
    return backbone, initial_variables(backbone, image_size=size, weights=weights, key=key)


def features(description, **options):
    backbone, variables = load(description, **options)
    return jax.jit(backbone.apply)(variables, PIXELS)


def assert_close(found, expected, tolerance=2e-5):
    assert found.shape == expected.shape
    assert np.linalg.norm(found - expected) < tolerance * np.linalg.norm(expected)


@pytest.mark.parametrize("name", oracle.MODELS)
def test_a_checkpoint_gives_its_publishers_features(name, tmp_path):
    folder, _, expected = oracle.write(name, tmp_path)
    assert_close(features(describe(folder))[0], expected)


def test_googlenet_gives_torchvisions_features(tmp_path):
    net, file = oracle.Net(), tmp_path / "weights.safetensors"
    pixels = np.random.default_rng(0).integers(0, 256, (1, 32, 32, 3), np.uint8)
    expected = oracle.googlenet(net, pixels / 127.5 - 1)
    save_file(net.tensors, file)

    backbone, variables = load(describe("googlenet"), weights=str(file), size=(32, 32))

    assert_close(jax.jit(backbone.apply)(variables, pixels)[0], expected)


@pytest.mark.parametrize("dtype", [np.float16, jnp.bfloat16])
def test_shards_of_16_bit_weights_load_without_the_text_towers(dtype, tmp_path):
    folder, net, expected = oracle.write("clip", tmp_path, dtype)
    (tmp_path / "model.safetensors").unlink()
    places = {
        name: "absent" if "text" in name else f"{len(name) % 2}.safetensors" for name in net.tensors
    }
    for shard in ("0.safetensors", "1.safetensors"):
        save_file({n: a for n, a in net.tensors.items() if places[n] == shard}, tmp_path / shard)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))

    assert_close(features(describe(folder))[0], expected)


def test_poolings_leave_out_the_class_token_and_the_registers(tmp_path):
    folder, net, _ = oracle.write("dinov2", tmp_path)
    tokens = oracle.dinov2_tokens(net, oracle.IMAGES)

    first, mean = features(describe(folder), pooling=["cls", "avg"])

    assert_close(first, tokens[:, 0])
    assert_close(mean, tokens[:, 3:].mean(1))


def test_without_a_class_token_every_token_is_a_patch(tmp_path):
    folder, net, _ = oracle.write("siglip", tmp_path)
    (mean,) = features(describe(folder), pooling=["avg"])
    assert_close(mean, oracle.siglip_tokens(net, oracle.IMAGES).mean(1))
    with pytest.raises(UserError, match="with a class token"):
        load(describe(folder), pooling=["cls"])


@pytest.mark.parametrize("name", ["siglip", "clip", "dinov3", "convnext_v2"])
def test_a_family_tunes_from_a_block_in_bfloat16_with_remat(name, tmp_path):
    folder, _, expected = oracle.write(name, tmp_path)
    backbone, variables = load(describe(folder), tune_from=2, remat=True, dtype="bfloat16")

    def loss(params):
        (found,) = backbone.apply({"params": params}, PIXELS, True)
        return (found**3).sum(), found

    gradients, found = jax.jit(jax.grad(loss, has_aux=True))(variables["params"])

    assert_close(found, expected, tolerance=0.05)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(gradients))
    assert jax.tree.map(np.any, jax.device_get(gradients)) == trainable(backbone, gradients)


@pytest.mark.parametrize("format", ["onnx", "stablehlo"])
@pytest.mark.parametrize("name", ["siglip", "clip", "dinov2", "dinov3", "convnext_v2"])
def test_a_family_exports(name, format, tmp_path):
    folder, _, expected = oracle.write(name, tmp_path)
    (backbone, variables), out = load(describe(folder)), tmp_path / "exported"

    def inputs(count):
        return jax.ShapeDtypeStruct((count, *PIXELS.shape[1:]), np.uint8)

    export(lambda x: backbone.apply(variables, x)[0], inputs, out, format=format, metadata={})

    if format == "onnx":
        (found,) = onnxruntime.InferenceSession(out).run(None, {"images": PIXELS})
    else:
        found = jax.export.deserialize(bytearray(out.read_bytes())).call(PIXELS)
    assert_close(found, expected)


def test_a_folders_description_is_stored_without_its_path(tmp_path):
    folder, _, expected = oracle.write("timm_convnext", tmp_path / "mine")
    description = describe(folder)

    text = json.dumps(description.to_json())
    stored = Description.from_json(json.loads(text))

    assert str(tmp_path) not in text
    assert (stored, hash(stored), stored.name) == (description, hash(description), "mine")
    assert_close(features(stored, weights=folder)[0], expected)
    with pytest.raises(UserError, match="came from a folder"):
        load(stored)


@pytest.mark.parametrize(
    ("name", "processor", "expected"),
    [
        (
            "siglip",
            {"size": {"height": 32, "width": 16}, "resample": 2},
            (32, 16, 32, 16, "stretch", "bilinear"),
        ),
        ("vit", {"size": 24}, (24, 24, 24, 24, "stretch", "bilinear")),
        ("clip", {"size": 40, "crop_size": 32}, (32, 32, 40, 40, "crop", "bicubic")),
        (
            "dinov2",
            {"size": {"shortest_edge": 48}, "crop_size": {"height": 32, "width": 32}},
            (32, 32, 48, 48, "crop", "bicubic"),
        ),
        (
            "dinov2",
            {"image_processor_type": "ViTImageProcessorFast"},
            (224, 224, 224, 224, "stretch", "bilinear"),
        ),
        (
            "vit",
            {"feature_extractor_type": "DeiTFeatureExtractor"},
            (224, 224, 256, 256, "stretch", "bicubic"),
        ),
        ("dinov2", {"do_resize": True}, (224, 224, 224, 224, "crop", "bicubic")),
        ("resnet", {"do_resize": True}, (384, 384, 384, 384, "stretch", "bicubic")),
        ("resnet", None, (224, 224, 256, 256, "crop", "bicubic")),
        ("dinov2", None, (224, 224, 256, 256, "crop", "bicubic")),
        ("resnet", {"size": 224, "crop_pct": 0.875}, (224, 224, 256, 256, "crop", "bicubic")),
        ("resnet", {"size": {"shortest_edge": 384}}, (384, 384, 384, 384, "stretch", "bicubic")),
    ],
)
def test_preprocessing_follows_the_image_processor(name, processor, expected, tmp_path):
    _, net, _ = oracle.write(name, tmp_path)
    found = describe(net.save(tmp_path / "other", oracle.MODELS[name][1], processor))
    assert (*found.size, *found.resize, found.fit, found.resample) == expected


def test_preprocessing_follows_timms_config(tmp_path):
    _, net, _ = oracle.write("timm_resnet", tmp_path)
    settings = {"input_size": [3, 90, 45], "crop_pct": 0.9, "crop_mode": "squash"}
    settings |= {"interpolation": "bilinear", "mean": [0, 0.5, 1]}

    found = describe(net.save(tmp_path, {"architecture": "resnet18", "pretrained_cfg": settings}))

    assert (found.size, found.resize, found.mean) == ((90, 45), (100, 50), (0, 0.5, 1))
    assert (found.fit, found.resample) == ("stretch", "bilinear")


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"model_type": "siglip2"}, "'siglip2'"),
        ({"model_type": "swin"}, "'swin'"),
        ({"model_type": "vit", "hidden_act": "relu"}, "'relu'"),
        ({"model_type": "resnet", "downsample_in_bottleneck": True}, "downsample_in_bottleneck"),
        ({"architecture": "resnet50d"}, "'resnet50d'"),
        ({"architecture": "resnext50_32x4d"}, "'resnext50_32x4d'"),
        ({"architecture": "naflexvit_base_patch16_siglip"}, "'naflexvit"),
        ({"architecture": "resnet50", "model_args": {"output_stride": 8}}, "output_stride=8"),
        ({"architecture": "convnext_tiny", "global_pool": "max"}, "'max'"),
    ],
)
def test_what_is_not_computed_is_refused_by_name(config, named, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(UserError, match=f"{named}.* families are SigLIP"):
        describe(str(tmp_path))


def test_timms_heads_follow_the_name_and_are_never_guessed_for_another_width(tmp_path):
    def heads(name, width):
        net = oracle.write("timm_registers", tmp_path)[1]
        net.tensors["norm.weight"] = np.ones(width, np.float32)
        return describe(net.save(tmp_path, {"architecture": name})).architecture["heads"]

    assert heads("vit_giant_patch14_224", 1408) == 16
    assert heads("vit_giant_patch14_reg4_dinov2", 1536) == 24
    assert heads("vit_base_patch16_plus_240", 896) == 14
    with pytest.raises(UserError, match="width of 1536 and no num_heads"):
        heads("vit_giant_patch14_224", 1536)


def test_a_timm_model_of_fixed_size_gets_the_size_that_it_was_built_for(tmp_path):
    _, net, _ = oracle.write("timm_registers", tmp_path)
    config = {
        "architecture": "vit_small_patch14_reg4_dinov2",
        "model_args": {"num_heads": 2, "img_size": 16},
        "pretrained_cfg": {"input_size": [3, 518, 518], "fixed_input_size": True},
    }
    assert describe(net.save(tmp_path, config)).size == (16, 16)


def test_an_early_clip_configs_second_tower_replaces_the_first_whole(tmp_path):
    _, net, expected = oracle.write("clip", tmp_path)
    config = {
        "model_type": "clip",
        "vision_config": {"hidden_act": "gelu"},
        "vision_config_dict": {"num_attention_heads": 2},
    }
    assert_close(features(describe(net.save(tmp_path, config)))[0], expected)


@pytest.mark.parametrize(
    ("tower", "mean", "named"),
    [
        ({"hidden_act": "gelu"}, 0.4, "activation=gelu"),
        ({"num_attention_heads": 4}, 0.4, "heads=4"),
        ({}, 0.5, "mean="),
    ],
)
def test_weights_that_fit_but_were_made_for_another_computation_are_refused(
    tower, mean, named, tmp_path
):
    folder, net, _ = oracle.write("clip", tmp_path / "one")
    config = {"model_type": "clip", "vision_config": {"num_attention_heads": 2} | tower}
    other = net.save(tmp_path / "other", config, {"image_mean": mean, "image_std": 0.3})
    with pytest.raises(UserError, match=f"need {named}.* as the backbone"):
        load(describe(folder), weights=other)
