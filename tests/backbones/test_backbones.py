import json
from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax.traverse_util import flatten_dict

from bier_jax.backbones import layers
from bier_jax.backbones.backbone import (
    build_backbone,
    initial_variables,
    register_backbone,
    trainable,
)
from bier_jax.backbones.description import Description, describe, released
from bier_jax.backbones.kernels import attention, convolution, max_pool
from bier_jax.backbones.vit import VisionTransformer
from bier_jax.errors import UserError

KEY = jax.random.key(0)
PIXELS = np.random.default_rng(0).integers(0, 256, (2, 16, 16, 3), np.uint8)


def shapes_of(backbone, size):
    initialise = partial(initial_variables, backbone, image_size=(size, size), weights="random")
    return jax.eval_shape(initialise, key=KEY)


def filled(backbone, size):
    """Random variables with nothing to compile."""
    random = np.random.default_rng(0)

    def fill(leaf):
        low, high = (-0.1, 0.1) if leaf.ndim > 1 else (0.5, 1)
        return random.uniform(low, high, leaf.shape).astype(np.float32)

    return jax.tree.map(fill, shapes_of(backbone, size))


@pytest.fixture
def tiny_vit():
    register_backbone("tiny_vit", partial(VisionTransformer, width=64, patch=8, depth=2))


# The totals in torchvision's documentation, less the classifier over 1,000 classes.
@pytest.mark.parametrize(
    ("name", "total", "width"),
    [
        ("resnet18", 11_689_512, 512),
        ("resnet34", 21_797_672, 512),
        ("resnet50", 25_557_032, 2048),
        ("resnet101", 44_549_160, 2048),
        ("googlenet", 6_624_904, 1024),
        ("google/vit-base-patch16-224", 86_567_656, 768),
    ],
)
def test_architectures_have_the_published_size(name, total, width):
    params = shapes_of(build_backbone(describe(name), pooling=["auto"]), 224)["params"]
    assert sum(leaf.size for leaf in jax.tree.leaves(params)) == total - (width + 1) * 1000


@pytest.mark.parametrize(("name", "remat"), [("small", False), ("tiny_vit", True)])
def test_gradients_reach_exactly_the_trainable_parameters(name, remat, tiny_vit):
    backbone = build_backbone(describe(name), pooling=["avg", "avg@1"], tune_from=2, remat=remat)
    variables = filled(backbone, 16)

    def loss(params):
        parts = backbone.apply(variables | {"params": params}, PIXELS, True)
        return sum(jnp.square(part).sum() for part in parts)

    moved = jax.tree.map(np.any, jax.device_get(jax.jit(jax.grad(loss))(variables["params"])))

    assert moved == trainable(backbone, variables["params"])
    assert not any(jax.tree.leaves(moved["block1"]))
    assert any(jax.tree.leaves(moved["block2"]))


def test_statistics_move_only_in_tuned_blocks_while_training():
    backbone = build_backbone(
        describe("small"), pooling=["avg"], train_statistics=True, tune_from=2
    )
    variables = filled(backbone, 16)

    def blocks_that_move(train):
        apply = jax.jit(partial(backbone.apply, train=train, mutable="batch_stats"))
        new = flatten_dict(apply(variables, PIXELS)[1]["batch_stats"])
        old = flatten_dict(variables["batch_stats"])
        return {path[0] for path in old if not np.array_equal(old[path], new[path])}

    assert blocks_that_move(train=True) == {"block2", "block3"}
    assert blocks_that_move(train=False) == set()
    assert all(jax.tree.leaves(trainable(backbone, variables["params"])["block2"]))


@pytest.mark.parametrize("name", ["small", "tiny_vit"])
def test_bfloat16_gives_nearly_the_same_float32_features(name, tiny_vit):
    exact, fast = (
        build_backbone(describe(name), pooling=["auto"], dtype=t) for t in ("float32", "bfloat16")
    )
    variables = filled(fast, 16)

    (expected,), (found,) = (jax.jit(model.apply)(variables, PIXELS) for model in (exact, fast))

    assert found.dtype == np.float32
    assert 0 < np.linalg.norm(found - expected) < 0.02 * np.linalg.norm(expected)


@pytest.mark.parametrize(
    ("name", "platform"), [("resnet18", "tpu"), ("resnet18", "gpu"), ("tiny_vit", "tpu")]
)
def test_a_training_step_lowers_for_accelerators(name, platform, tiny_vit, monkeypatch):
    for module in (attention, convolution, layers, max_pool):
        monkeypatch.setattr(module, "target_platform", lambda _: platform)
    backbone = build_backbone(describe(name), pooling=["auto"], dtype=jnp.bfloat16)
    variables = shapes_of(backbone, 16)
    step = jax.jit(jax.grad(lambda variables: backbone.apply(variables, PIXELS, True)[0].sum()))

    platforms = ["cuda" if platform == "gpu" else platform]
    program = jax.export.export(step, platforms=platforms)(variables).mlir_module()

    assert ("stablehlo.convolution" in program) == (name == "resnet18")
    assert "stablehlo.scatter" not in program


@pytest.mark.parametrize("other", ["avg", "avg@2", "avg@1"])
def test_a_pooling_gives_the_same_features_alone_and_beside_another(other, tiny_vit):
    both = build_backbone(describe("tiny_vit"), pooling=["cls", other])
    variables = filled(both, 16)
    for entry, expected in zip(both.pooling, both.apply(variables, PIXELS), strict=True):
        (alone,) = build_backbone(describe("tiny_vit"), pooling=[entry]).apply(variables, PIXELS)
        np.testing.assert_allclose(alone, expected, atol=1e-5)


class OwnNetwork(nn.Module):
    @nn.compact
    def __call__(self, x):
        return x * self.param("gain", nn.initializers.constant(2), ())


def test_a_plain_module_becomes_a_backbone_with_its_own_normalisation():
    register_backbone("own", OwnNetwork, mean=(0.1, 0.2, 0.3), std=0.5)
    backbone = build_backbone(describe("own"), pooling=["auto"])
    variables = initial_variables(backbone, image_size=(16, 16), weights="", key=KEY)

    (features,) = backbone.apply(variables, PIXELS)

    assert variables == {"params": {"gain": 2}, "batch_stats": {}}
    expected = 2 * (PIXELS.mean((1, 2)) / 255 - (0.1, 0.2, 0.3)) / 0.5
    np.testing.assert_allclose(features, expected, atol=1e-5)
    with pytest.raises(UserError, match="no tune_from field"):
        build_backbone(describe("own"), pooling=["auto"], tune_from=1)


def test_equal_settings_give_equal_backbones_so_that_compiled_code_is_shared():
    assert (
        len(
            {build_backbone(describe("resnet18"), pooling=[kind]) for kind in ("avg", "avg", "gem")}
        )
        == 2
    )


@pytest.mark.parametrize(
    ("name", "pooling", "size", "message"),
    [
        ("resnet5O", ["avg"], 16, "Did you mean 'resnet50'"),
        ("small", ["gme"], 16, "Unknown pooling"),
        ("small", [], 16, "at least one"),
        ("small", ["avg@last"], 16, "block number"),
        ("small", ["avg@9"], 16, "blocks 0 to 3"),
        ("small", ["cls"], 16, "vision transformer"),
        ("tiny_vit", ["cls"], 4, "size of 8 or more"),
    ],
)
def test_mistakes_are_explained(name, pooling, size, message, tiny_vit):
    with pytest.raises(UserError, match=message):
        shapes_of(build_backbone(describe(name), pooling=pooling), size)


@pytest.mark.parametrize(("name", "last"), [("small", 3), ("tiny_vit", 2)])
def test_tuning_from_a_block_that_is_not_there_is_refused(name, last, tiny_vit):
    shapes_of(build_backbone(describe(name), pooling=["auto"], tune_from=last), 16)
    with pytest.raises(UserError, match=f"has blocks 0 to {last}"):
        shapes_of(build_backbone(describe(name), pooling=["auto"], tune_from=last + 1), 16)


@pytest.mark.parametrize("name", ["resnet34", "timm/resnet34.a1_in1k", "facebook/dinov2-small"])
def test_a_description_survives_json_and_an_early_model_file(name):
    description = describe(name)
    stored = Description.from_json(json.loads(json.dumps(description.to_json())))
    early = released(name, [0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    assert len({description, stored, early}) == 1
    assert (stored.resize, stored.size, stored.pretrained) == ((256, 256), (224, 224), True)


def test_registered_code_gets_the_stored_normalisation():
    stored = released("own", [0.5] * 3, [0.25] * 3)
    with pytest.raises(UserError, match="--register=FILE"):
        build_backbone(stored, pooling=["auto"])
    register_backbone("own", OwnNetwork, mean=0, std=1)

    (found,) = build_backbone(stored, pooling=["auto"]).apply({"params": {"gain": 1.0}}, PIXELS)

    np.testing.assert_allclose(found, (PIXELS.mean((1, 2)) / 255 - 0.5) / 0.25, atol=1e-5)


class Modes(nn.Module):
    def __call__(self, x, gain=7, *, train, deterministic, update_statistics, use_running_average):
        return jnp.array([[gain, train, deterministic, update_statistics, use_running_average]])


@pytest.mark.parametrize(
    ("train", "statistics", "expected"),
    [(False, True, [7, 0, 1, 0, 1]), (True, False, [7, 1, 0, 0, 1]), (True, True, [7, 1, 0, 1, 0])],
)
def test_call_arguments_are_filled_by_name(train, statistics, expected):
    register_backbone("own", Modes)
    backbone = build_backbone(describe("own"), pooling=["auto"], train_statistics=statistics)
    assert backbone.apply({}, PIXELS, train)[0].tolist() == [expected]


def test_a_call_argument_that_cannot_be_filled_is_named():
    class Masked(nn.Module):
        def __call__(self, x, mask):
            return x * mask

    register_backbone("own", Masked)
    with pytest.raises(UserError, match="call argument 'mask'"):
        shapes_of(build_backbone(describe("own"), pooling=["auto"]), 16)


def test_dropout_trains_while_frozen_statistics_stay_in_use():
    class Usual(nn.Module):
        @nn.compact
        def __call__(self, x, training):
            x = nn.BatchNorm(use_running_average=not training, epsilon=0)(x)
            return nn.Dropout(0.5, deterministic=not training)(x)

    register_backbone("own", Usual, mean=-1, std=1)
    backbone = build_backbone(describe("own"), pooling=["flat"])
    variables = initial_variables(backbone, image_size=(16, 16), weights="", key=KEY)

    (found,) = backbone.apply(variables, PIXELS, True, rngs={"dropout": KEY})

    kept = np.asarray(found) != 0
    assert 0.4 < kept.mean() < 0.6
    np.testing.assert_allclose(found[kept], 2 * (PIXELS.reshape(2, -1)[kept] / 255 + 1), rtol=1e-5)
