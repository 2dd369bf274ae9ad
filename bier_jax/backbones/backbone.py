"""The table of backbones, and the module that turns pixels into pooled features."""

import dataclasses
import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict, path_aware_map, unflatten_dict
from jax import Array
from jax.typing import DTypeLike

from bier_jax.backbones import pretrained
from bier_jax.backbones.convert import Converter, convert_googlenet, convert_resnet, convert_vit
from bier_jax.backbones.googlenet import GoogLeNet
from bier_jax.backbones.pooling import parse, pool
from bier_jax.backbones.resnet import ResNet
from bier_jax.backbones.small import DrawingNet, SmallNet
from bier_jax.backbones.vit import VisionTransformer
from bier_jax.errors import UserError, look_up

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
_HALF = (0.5, 0.5, 0.5)
RANDOM = "random"


@dataclasses.dataclass(frozen=True)
class BackboneSpec:
    """An architecture, the normalisation of its input (on a scale of 0 to 1), and its weights."""

    trunk: Callable[..., nn.Module]
    mean: tuple[float, ...] = IMAGENET_MEAN
    std: tuple[float, ...] = IMAGENET_STD
    weights: str = RANDOM
    converter: Converter | None = None


def _resnet(weights: str, depths: tuple[int, ...], bottleneck: bool = False) -> BackboneSpec:
    trunk = partial(ResNet, depths=depths, bottleneck=bottleneck)
    return BackboneSpec(trunk, weights=weights, converter=convert_resnet)


def _vit(weights: str, **architecture: Any) -> BackboneSpec:
    trunk = partial(VisionTransformer, **architecture)
    return BackboneSpec(trunk, weights=weights, converter=convert_vit)


_PUBLISHED = (
    _resnet("timm/resnet18.a1_in1k", (2, 2, 2, 2)),
    _resnet("timm/resnet50.a1_in1k", (3, 4, 6, 3), bottleneck=True),
    _resnet("timm/resnet50.tv_in1k", (3, 4, 6, 3), bottleneck=True),
    _vit("timm/vit_small_patch16_224.dino", width=384, patch=16),
    _vit("facebook/dinov2-small", width=384, patch=14, layer_scale=True),
    _vit("facebook/dinov2-base", width=768, patch=14, layer_scale=True),
    dataclasses.replace(
        _vit("google/vit-base-patch16-224", width=768, patch=16, epsilon=1e-12),
        mean=_HALF,
        std=_HALF,
    ),
)
BACKBONES: dict[str, BackboneSpec] = {spec.weights: spec for spec in _PUBLISHED}
BACKBONES |= {
    "resnet18": BACKBONES["timm/resnet18.a1_in1k"],
    "resnet34": _resnet("timm/resnet34.a1_in1k", (3, 4, 6, 3)),
    "resnet50": BACKBONES["timm/resnet50.tv_in1k"],
    "resnet101": _resnet("timm/resnet101.a1_in1k", (3, 4, 23, 3), bottleneck=True),
    # torchvision's `transform_input` turns ImageNet's normalisation into this one.
    "googlenet": BackboneSpec(GoogLeNet, _HALF, _HALF, "googlenet-1378be20.pth", convert_googlenet),
    "small": BackboneSpec(SmallNet, _HALF, _HALF),
    "drawings": BackboneSpec(DrawingNet, _HALF, _HALF),
}


def register_backbone(
    name: str,
    trunk: Callable[..., nn.Module],
    *,
    mean: float | Sequence[float] = IMAGENET_MEAN,
    std: float | Sequence[float] = IMAGENET_STD,
) -> None:
    """Makes a Linen module of your own available as the backbone `name`.

    Args:
      name: What configs call it.
      trunk: A module class, or a function that makes a module. The module maps normalised NHWC
        images to one (N, H, W, C) or (N, D) array, or to a list of them, one for each block. It
        gets whichever it declares of the fields `dtype`, `remat` and `tune_from` and the call
        argument `update_statistics`. `tune_from` needs scopes named block0, block1 and so on.
      mean: Subtracted from pixels on a scale of 0 to 1; one value, or one for each channel.
      std: What they are then divided by.
    """
    if isinstance(trunk, nn.Module):
        raise UserError(f"Register the class {type(trunk).__name__}, not an instance of it.")
    mean, std = (tuple(np.broadcast_to(values, 3).tolist()) for values in (mean, std))
    BACKBONES[name] = BackboneSpec(trunk, mean, std)


def _declared(function: Callable[..., Any], **options: Any) -> dict[str, Any]:
    """Those of `options` that `function` accepts."""
    parameters = inspect.signature(function).parameters
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return {name: value for name, value in options.items() if takes_all or name in parameters}


class Backbone(nn.Module):
    """Maps NHWC pixels in 0..255 to one float32 (N, D) array for each entry of `pooling`."""

    spec: BackboneSpec
    pooling: tuple[str, ...]
    dtype: DTypeLike = jnp.float32
    train_statistics: bool = False
    tune_from: int = 0
    remat: bool = False

    @nn.compact
    def __call__(self, pixels: Array, train: bool = False) -> tuple[Array, ...]:
        options = {"dtype": self.dtype, "remat": self.remat, "tune_from": self.tune_from}
        trunk = self.spec.trunk(**_declared(self.spec.trunk, **options))
        if type(trunk) is VisionTransformer:
            entries = map(parse, self.pooling)
            at_end = {kind for kind, block in entries if block in (-1, trunk.depth)}
            options["class_token_only"] = at_end <= {"cls", "auto"}
            trunk = self.spec.trunk(**_declared(self.spec.trunk, **options))
        nn.share_scope(self, trunk)
        mean, std = (255 * np.array(v, np.float32) for v in (self.spec.mean, self.spec.std))
        x = ((jnp.asarray(pixels, jnp.float32) - mean) * (1 / std)).astype(self.dtype)
        update = train and self.train_statistics
        takes_mode = len(inspect.signature(trunk.__call__).parameters) > 1
        outputs = trunk(x, update) if takes_mode else trunk(x)
        outputs = outputs if isinstance(outputs, list | tuple) else [outputs]
        return tuple(pool(outputs, entry) for entry in self.pooling)


def build_backbone(
    name: str,
    *,
    pooling: Sequence[str],
    dtype: DTypeLike = jnp.float32,
    train_statistics: bool = False,
    tune_from: int = 0,
    remat: bool = False,
) -> Backbone:
    """The backbone `name`. Each pooling entry is `KIND`, for the last block, or `KIND@BLOCK`."""
    spec = look_up("backbone", name, BACKBONES)
    entries = (pooling,) if isinstance(pooling, str) else tuple(pooling)
    if not entries:
        raise UserError("The list of poolings is empty. Give at least one, such as 'auto'.")
    for entry in entries:
        parse(entry)
    if tune_from and not _declared(spec.trunk, tune_from=tune_from):
        raise UserError(f"The backbone '{name}' has no tune_from field. Add one, or tune from 0.")
    return Backbone(spec, entries, jnp.dtype(dtype), train_statistics, tune_from, remat)


def initial_variables(
    backbone: Backbone, *, image_size: int, weights: str, key: Array
) -> dict[str, Any]:
    """The "params" and "batch_stats" to start from.

    `weights` is "" for the backbone's default, "random", a hub name, or a local file or folder.
    """

    def initialise(key: Array) -> dict[str, Any]:
        variables = backbone.init(key, jnp.zeros((1, image_size, image_size, 3), jnp.uint8))
        return {name: variables.get(name, {}) for name in ("params", "batch_stats")}

    weights = weights or backbone.spec.weights
    if weights == RANDOM:
        return jax.jit(initialise)(key)
    abstract = flatten_dict(jax.eval_shape(initialise, key), sep="/")
    shapes = {name: leaf.shape for name, leaf in abstract.items()}
    # With no converter, the file holds our own names.
    converter = backbone.spec.converter or (lambda tensors, _: tensors)
    arrays = pretrained.load(weights, converter, shapes)
    return {"params": {}, "batch_stats": {}} | unflatten_dict(arrays, sep="/")


def weights_id(name: str, weights: str) -> str:
    """Identifies the initial weights without reading them. It is "random" for random ones."""
    weights = weights or look_up("backbone", name, BACKBONES).weights
    file = None if weights == RANDOM else pretrained.local_file(weights)
    if file is None:
        return weights
    status = file.stat()
    return f"{file.resolve()}:{status.st_size}:{status.st_mtime_ns}"


def trainable(backbone: Backbone, params: Any) -> Any:
    """`params` with True where the optimiser may change them.

    Batch normalisation is recognised by the name that Flax gives its scope, `BatchNorm_N`.
    """
    frozen_blocks = {f"block{index}" for index in range(backbone.tune_from)}

    def is_trainable(path: tuple[Any, ...], _: Any) -> bool:
        is_batch_norm = any(scope.startswith("BatchNorm") for scope in path)
        return path[0] not in frozen_blocks and (backbone.train_statistics or not is_batch_norm)

    return path_aware_map(is_trainable, params)
