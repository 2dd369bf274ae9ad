"""The module that turns pixels into pooled features, and its first variables."""

import contextlib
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
from bier_jax.backbones.convert import convert
from bier_jax.backbones.convnext import ConvNeXt
from bier_jax.backbones.description import (
    REGISTERED,
    Description,
    check_weights,
    registered,
    with_statistics,
)
from bier_jax.backbones.googlenet import GoogLeNet
from bier_jax.backbones.pooling import parse, pool
from bier_jax.backbones.preprocessing import IMAGENET_MEAN, IMAGENET_STD
from bier_jax.backbones.resnet import ResNet
from bier_jax.backbones.small import DrawingNet, SmallNet
from bier_jax.backbones.vit import VisionTransformer
from bier_jax.errors import UserError, look_up

RANDOM = "random"
_TRUNKS: dict[str, Callable[..., nn.Module]] = {
    "convnext": ConvNeXt,
    "drawings": DrawingNet,
    "googlenet": GoogLeNet,
    "resnet": ResNet,
    "small": SmallNet,
    "vit": VisionTransformer,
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
        arguments `train`, `training`, `deterministic`, `update_statistics` and
        `use_running_average`. `tune_from` needs scopes named block0, block1 and so on.
      mean: Subtracted from pixels on a scale of 0 to 1; one value, or one for each channel.
      std: What they are then divided by.
    """
    if isinstance(trunk, nn.Module):
        raise UserError(f"Register the class {type(trunk).__name__}, not an instance of it.")
    registered[name] = with_statistics(Description(name, REGISTERED), mean, std), trunk


def _declared(function: Callable[..., Any], **options: Any) -> dict[str, Any]:
    """Those of `options` that `function` accepts."""
    parameters = inspect.signature(function).parameters
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return {name: value for name, value in options.items() if takes_all or name in parameters}


def _modes(trunk: nn.Module, *, train: bool, update: bool) -> dict[str, bool]:
    """The arguments that tell `trunk` whether it is training, under the names that it uses."""
    modes = {"train": train, "training": train, "deterministic": not train}
    modes |= {"update_statistics": update, "use_running_average": not update}
    _, *parameters = inspect.signature(trunk.__call__).parameters.values()
    for parameter in parameters:
        is_variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        if parameter.name not in modes and parameter.default is parameter.empty and not is_variadic:
            raise UserError(
                f"{type(trunk).__name__} needs the call argument '{parameter.name}'. Give it a "
                f"default, or name it one of: {', '.join(modes)}."
            )
    return {p.name: modes[p.name] for p in parameters if p.name in modes}


def _keep_statistics(method: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
    """Holds Flax's batch normalisation still, which a module's `train` would set moving."""
    if not (isinstance(context.module, nn.BatchNorm) and context.method_name == "__call__"):
        return method(*args, **kwargs)
    object.__setattr__(context.module, "use_running_average", True)
    return method(*args[:1], **kwargs | {"use_running_average": None})


class Backbone(nn.Module):
    """Maps NHWC pixels in 0..255 to one float32 (N, D) array for each entry of `pooling`."""

    description: Description
    trunk: Callable[..., nn.Module]
    pooling: tuple[str, ...]
    dtype: DTypeLike = jnp.float32
    train_statistics: bool = False
    tune_from: int = 0
    remat: bool = False

    @nn.compact
    def __call__(self, pixels: Array, train: bool = False) -> tuple[Array, ...]:
        description = self.description
        make = partial(self.trunk, **description.architecture)
        options = {"dtype": self.dtype, "remat": self.remat, "tune_from": self.tune_from}
        trunk = make(**_declared(make, **options))
        if type(trunk) is VisionTransformer:
            entries = map(parse, self.pooling)
            at_end = {kind for kind, block in entries if block in (-1, trunk.depth)}
            options["class_token_only"] = at_end <= {"cls", "auto"}
            trunk = make(**_declared(make, **options))
        nn.share_scope(self, trunk)
        mean, std = (255 * np.array(v, np.float32) for v in (description.mean, description.std))
        x = ((jnp.asarray(pixels, jnp.float32) - mean) * (1 / std)).astype(self.dtype)
        update = train and self.train_statistics
        with contextlib.nullcontext() if update else nn.intercept_methods(_keep_statistics):
            outputs = trunk(x, **_modes(trunk, train=train, update=update))
        outputs = outputs if isinstance(outputs, list | tuple) else [outputs]
        blocks = max(
            len(outputs), sum(n.startswith("block") for n in self.variables.get("params", ()))
        )
        if not 0 <= self.tune_from < blocks:
            raise UserError(
                f"Cannot tune from block {self.tune_from}: '{description.name}' has blocks 0 to "
                f"{blocks - 1}. To tune none of them, freeze the backbone."
            )
        return tuple(pool(outputs, entry) for entry in self.pooling)


def build_backbone(
    description: Description, *, pooling: Sequence[str], dtype: Any = jnp.float32, **training: Any
) -> Backbone:
    """The module. Each pooling entry is `KIND`, for the last block, or `KIND@BLOCK`."""
    name = description.name
    if description.family != REGISTERED:
        trunk = look_up("family of backbones", description.family, _TRUNKS)
    elif name in registered:
        _, trunk = registered[name]
    else:
        raise UserError(
            f"The backbone '{name}' is not registered. Give the config file that registers it "
            "with --register=FILE."
        )
    entries = (pooling,) if isinstance(pooling, str) else tuple(pooling)
    if not entries:
        raise UserError("The list of poolings is empty. Give at least one, such as 'auto'.")
    for entry in entries:
        parse(entry)
    if training.get("tune_from") and not _declared(trunk, tune_from=0):
        raise UserError(f"The backbone '{name}' has no tune_from field. Add one, or tune from 0.")
    return Backbone(description, trunk, entries, dtype=jnp.dtype(dtype), **training)


def initial_variables(
    backbone: Backbone, *, image_size: tuple[int, int], weights: str, key: Array
) -> dict[str, Any]:
    """The "params" and "batch_stats" to start from, for images of (height, width).

    `weights` is "" for the backbone's own, "random", a hub name, or a local file or folder.
    """

    def initialise(key: Array) -> dict[str, Any]:
        keys = {"params": key, "dropout": jax.random.fold_in(key, 1)}
        variables = backbone.init(keys, jnp.zeros((1, *image_size, 3), jnp.uint8))
        return {name: variables.get(name, {}) for name in ("params", "batch_stats")}

    description = backbone.description
    if weights == RANDOM or not (weights or description.pretrained):
        return jax.jit(initialise)(key)
    source = weights or description.folder or description.published_as
    if not source:
        raise UserError(f"The weights of '{description.name}' came from a folder. Give its path.")
    abstract = flatten_dict(jax.eval_shape(initialise, key), sep="/")
    shapes = {name: leaf.shape for name, leaf in abstract.items()}
    revision = description.revision if source == description.published_as else ""
    tensors = pretrained.read_weights(source, revision)
    converted = convert(tensors, description.family, description.architecture, size=image_size)
    for name in (*shapes, *converted):
        found = converted[name].shape if name in converted else "absent"
        if found != shapes.get(name):
            raise UserError(
                f"The weights {source} do not fit this backbone: {name} is {found} in them and "
                f"{shapes.get(name, 'absent')} in it. Choose the backbone that they were made for."
            )
    if weights and description.pretrained:
        check_weights(description, weights)
    arrays = {name: np.array(converted[name], np.float32, order="C") for name in shapes}
    return {"params": {}, "batch_stats": {}} | unflatten_dict(arrays, sep="/")


def trainable(backbone: Backbone, params: Any) -> Any:
    """`params` with True where the optimiser may change them.

    Batch normalisation is recognised by the name that Flax gives its scope, `BatchNorm_N`.
    """
    frozen_blocks = {f"block{index}" for index in range(backbone.tune_from)}

    def is_trainable(path: tuple[Any, ...], _: Any) -> bool:
        is_batch_norm = any(scope.startswith("BatchNorm") for scope in path)
        return path[0] not in frozen_blocks and (backbone.train_statistics or not is_batch_norm)

    return path_aware_map(is_trainable, params)
