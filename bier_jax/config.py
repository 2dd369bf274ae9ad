"""Default settings, config files, overrides and validation. See `docs/configuration.md`."""

import ast
import importlib.resources
import inspect
import math
import os
import runpy
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from bier_jax.errors import UserError, unknown

_DEFAULTS: dict[str, Any] = {
    "seed": 0,
    "cpu_advice": "",
    "data": {
        "layout": "folder",
        "root": "",
        "name": "",
        "crop_to_box": False,
        "validation_share": 0.2,
        "validation_classes": "random",
        "split_seed": 0,
        "store": "auto",
    },
    "image": {"resize": 256, "size": 224, "fit": "crop"},
    "augment": {
        "flip": True,
        "min_area": 1.0,
        "distortion": 0.0,
        "turned_classes": False,
    },
    "model": {
        "backbone": "timm/resnet50.tv_in1k",
        "weights": "",
        "pooling": ("auto",),
        "frozen": False,
        "tune_from": 0,
        "train_statistics": False,
        "remat": False,
        "precision": "auto",
        "width": 512,
        "learners": 3,
        "group_sizes": (),
        "weighting": "score",
        "flip_average": False,
        "turn_per_learner": False,
    },
    "head": {
        "shrinkages": (),
        "whiten_again": False,
        "again_pooling": (),
        "again_group_sizes": (),
        "dropout": 0.0,
    },
    "loss": {"name": "multi_similarity", "options": {}, "rule": "relative"},
    "diversity": {
        "init": "none",
        "init_steps": 300,
        "auxiliary": "none",
        "lambda_div": 5e-5,
        "lambda_w": 1e5,
    },
    "optimizer": {
        "name": "adamw",
        "learning_rate": 5e-5,
        "head_learning_rate": 1e-3,
        "weight_decay": 1e-4,
        "warmup_share": 0.05,
        "schedule": "cosine",
        "average": 0.0,
    },
    "train": {
        "steps": -1,
        "batch_size": 128,
        "per_class": 4,
        "log_every": 0,
        "validate_every": 0,
        "checkpoint_every": 0,
        "fall_back": True,
        "refit": "none",
        "shard_parameters": False,
    },
}
_DIVERSITY_LOSSES = ("none", "activation", "adversarial")
_CHOICES = {
    "data.validation_classes": ("random", "adjacent"),
    "data.store": ("auto", "device", "disk", "stream"),
    "image.fit": ("crop", "pad", "stretch"),
    "model.precision": ("auto", "float32", "bfloat16"),
    "model.weighting": ("score", "paper"),
    "diversity.init": _DIVERSITY_LOSSES,
    "diversity.auxiliary": _DIVERSITY_LOSSES,
    "train.refit": ("none", "training", "all"),
}
# Every other number may be anything from 0 up.
_RANGES = {
    "seed": (0, 2**31 - 1),
    "data.validation_share": (0, 0.9),
    "image.resize": (8, 4096),
    "image.size": (8, 4096),
    "augment.min_area": (0.01, 1),
    "augment.distortion": (0, 0.5),
    "model.width": (1, 65536),
    "model.learners": (1, 64),
    "head.dropout": (0, 0.95),
    "optimizer.warmup_share": (0, 1),
    "optimizer.average": (0, 0.99999),
    "train.steps": (-1, 2**31 - 1),
    "train.batch_size": (3, 2**20),
    "train.per_class": (2, 2**20),
}
_ITEM_TYPES = {
    "model.pooling": str,
    "model.group_sizes": int,
    "head.shrinkages": float,
    "head.again_pooling": str,
    "head.again_group_sizes": int,
}
_OPEN_SECTION = "loss.options."


def default_config(changes: Mapping[str, Any] | None = None) -> ConfigDict:
    """The locked defaults, with `changes` such as `{"train.steps": 100}` applied."""
    return with_changes(ConfigDict(_DEFAULTS), changes or {})


def recorded_settings(record: Mapping[str, Any]) -> dict[str, Any]:
    """A run's settings by dotted key. A key newer than the run has its default."""
    return flatten(_DEFAULTS) | flatten(record["config"])


def flatten(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat = {}
    for name, value in tree.items():
        if isinstance(value, Mapping):
            flat.update(flatten(value, f"{prefix}{name}."))
        else:
            flat[prefix + name] = value
    return flat


def with_changes(config: ConfigDict, changes: Mapping[str, Any]) -> ConfigDict:
    """A locked copy of `config` with the dotted keys of `changes` set, and every value checked."""
    defaults = flatten(_DEFAULTS)
    settings = flatten(config.to_dict())
    if changes.get("loss.name", config.loss.name) != config.loss.name:
        # One loss's constants mean nothing to another.
        settings = {k: v for k, v in settings.items() if not k.startswith(_OPEN_SECTION)}
    result = ConfigDict(_DEFAULTS)
    for key, value in {**settings, **changes}.items():
        if key.startswith(_OPEN_SECTION):
            result.loss.options[key.removeprefix(_OPEN_SECTION)] = _literal(value)
        elif key in defaults:
            section, _, name = key.rpartition(".")
            (result[section] if section else result)[name] = _checked(
                key, value, type(defaults[key])
            )
        else:
            raise unknown("config key", key, defaults)
    result.lock()
    result.loss.options.unlock()
    return result


def _literal(value: Any) -> Any:
    """The value that text from a command line stands for."""
    if not isinstance(value, str):
        return value
    try:
        return ast.literal_eval({"true": "True", "false": "False"}.get(value.lower(), value))
    except (ValueError, SyntaxError):
        return value


def _checked(key: str, value: Any, kind: type) -> Any:
    if kind is tuple:
        items = value.strip("()[]").split(",") if isinstance(value, str) else value
        items = items if isinstance(items, Iterable) else [items]
        items = [item.strip(" '\"") if isinstance(item, str) else item for item in items]
        return tuple(_checked(key, item, _ITEM_TYPES[key]) for item in items if item != "")
    if kind is str:
        if key in _CHOICES and value not in _CHOICES[key]:
            raise unknown(key, str(value), _CHOICES[key])
        return str(value)
    parsed = _literal(value)
    if kind is bool:
        if parsed not in (True, False):
            raise UserError(f"{key} must be true or false, not {value!r}.")
        return bool(parsed)
    low, high = _RANGES.get(key, (0, math.inf))
    is_number = hasattr(parsed, "__float__") and not isinstance(parsed, bool)
    if not (
        is_number and math.isfinite(parsed) and low <= parsed <= high and kind(parsed) == parsed
    ):
        noun = "a whole number" if kind is int else "a number"
        span = f"from {low} to {high}" if high < math.inf else f"of {low} or more"
        raise UserError(f"{key} must be {noun} {span}, not {value!r}.")
    return kind(parsed)


def validated(config: ConfigDict) -> ConfigDict:
    """A locked copy, once the settings are known to fit together."""
    config = with_changes(config, {})
    model, root = config.model, config.data.root
    if root and "://" not in root:  # The run's record must hold in any working directory.
        config.data.root = os.path.abspath(os.path.expanduser(root))
    if config.image.size > config.image.resize:
        raise UserError("image.size is cut out of image.resize, so it cannot be larger.")
    groups = {"model.group_sizes": model.group_sizes}
    if may_whiten_again(config):
        groups["head.again_group_sizes"] = config.head.again_group_sizes
    for key, sizes in groups.items():
        if sizes and (min(sizes) < 1 or (len(sizes), sum(sizes)) != (model.learners, model.width)):
            raise UserError(
                f"{key} must be model.learners ({model.learners}) positive sizes that "
                f"sum to model.width ({model.width})."
            )
    if model.learners > model.width:
        raise UserError("model.learners cannot exceed model.width.")
    if config.train.per_class >= config.train.batch_size:
        raise UserError("train.per_class must be below train.batch_size, or no pair is negative.")
    if config.augment.flip and config.augment.turned_classes:
        raise UserError("With augment.turned_classes a mirror image is another class: unset flip.")
    if not all(0 < shrinkage <= 1 for shrinkage in config.head.shrinkages):
        raise UserError("Each of head.shrinkages must be above 0 and at most 1.")
    if config.head.whiten_again and not config.head.shrinkages:
        raise UserError("Whitening needs head.shrinkages: give some, or unset head.whiten_again.")
    if model.turn_per_learner and (model.frozen or not config.augment.turned_classes):
        raise UserError(
            "Only a backbone tuned with augment.turned_classes knows turned images: unset "
            "model.turn_per_learner."
        )
    return config


def may_whiten_again(config: ConfigDict) -> bool:
    """Never with a frozen backbone, whose head would only return to its start."""
    return config.head.whiten_again and not config.model.frozen


def data_source(data: Any) -> dict[str, Any]:
    """Those of a config's `data` settings that say which images to read."""
    return {key: data[key] for key in ("layout", "root", "name", "crop_to_box")}


def validation_split(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The options of `make_splits`, from settings by dotted key."""
    return {
        "validation_share": settings["data.validation_share"],
        "adjacent": settings["data.validation_classes"] == "adjacent",
        "seed": settings["data.split_seed"],
    }


def run_config_file(name: str) -> dict[str, Any]:
    """Runs a config file and returns its globals. `configs/NAME.py` may be a shipped one."""
    path = Path(name)
    if not path.is_file() and path.parent.name in ("configs", ""):
        shipped = Path(str(importlib.resources.files("bier_jax.configs")))
        if not (shipped / path.name).is_file():
            names = (f"configs/{file.name}" for file in shipped.glob("[!_]*.py"))
            raise unknown("config file", name, names)
        path = shipped / path.name
    if not path.is_file() or path.suffix != ".py":
        raise UserError(f"{name} is not a config file. Give a Python file with a get_config().")
    return runpy.run_path(str(path))


def split_recipe(name: str) -> tuple[str, str]:
    file, separator, recipe = name.rpartition(".py:")
    return (f"{file}.py", recipe) if separator else (name, "")


def load_config(name: str, changes: Mapping[str, Any] | None = None) -> ConfigDict:
    """The config of `FILE`, or of `FILE:RECIPE`, with `changes` applied."""
    file, recipe = split_recipe(str(name))
    get_config = run_config_file(file).get("get_config")
    if get_config is None:
        raise UserError(f"{name} defines no get_config().")
    if recipe and not inspect.signature(get_config).parameters:
        raise UserError(f"{file} has no recipes. Leave out ':{recipe}'.")
    try:
        config = get_config(recipe) if recipe else get_config()
    except (AttributeError, KeyError, TypeError) as error:  # How a locked config refuses a change.
        raise UserError(f"In {name}: {' '.join(str(error).split())}") from error
    if not isinstance(config, ConfigDict):
        raise UserError(f"get_config() in {name} must return what default_config() gives.")
    return with_changes(config, changes or {})
