"""Every setting, and how a user's changes apply to a recipe. See `docs/configuration.md`."""

import ast
import dataclasses
import itertools
import math
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from ml_collections import ConfigDict

from bier_jax.errors import UserError, unknown

Settings = dict[str, Any]  # By dotted key.
AUTO = "auto"
_LOSS_OPTIONS = "loss.options."


class Need(NamedTuple):
    """What the other settings must be for a setting to have any effect."""

    text: str
    holds: Callable[[Settings], Any]


def reads_vectors(root: str) -> bool:
    return root.lower().endswith(".npz")


def _set(key: str) -> Need:
    return Need(key, lambda settings: settings[key] not in (False, (), "none"))


_IMAGES = Need("images as data", lambda s: not reads_vectors(s["data.root"]))
_TUNED = Need("a backbone that is tuned", lambda s: _IMAGES.holds(s) and not s["model.frozen"])
_ENSEMBLE = Need("two model.learners or more", lambda s: s["model.learners"] > 1)
_TFDS = Need("data.layout=tfds", lambda s: s["data.layout"] == "tfds")
_CROPS = Need("no augment.distortion", lambda s: not s["augment.distortion"])
_UNTURNED = Need("no augment.turned_classes", lambda s: not s["augment.turned_classes"])
_VALIDATED = Need("a data.validation_share above 0", lambda s: s["data.validation_share"] > 0)
_DIVERSITY_LOSSES = ("none", "activation", "adversarial")


@dataclasses.dataclass(frozen=True)
class Setting:
    """A setting has the type of its default, unless it is a list of `item`s or `sides`."""

    default: Any
    low: float = 0
    high: float = math.inf
    choices: tuple[str, ...] = ()
    item: type | None = None
    sides: bool = False  # One side of a square, or a height and a width.
    needs: tuple[Need, ...] = ()
    unset: Any = None  # The value that asks for nothing, if that is not the default.

    @property
    def idle(self) -> Any:
        return self.default if self.unset is None else self.unset

    def unmet(self, settings: Settings) -> Need | None:
        return next((need for need in self.needs if not need.holds(settings)), None)


# A setting comes after those that it needs.
SETTINGS = {
    "seed": Setting(0, high=2**31 - 1),
    "cpu_advice": Setting(""),
    "data.layout": Setting("folder"),
    "data.root": Setting(""),
    "data.name": Setting("", needs=(_TFDS,)),
    "data.crop_to_box": Setting(False, needs=(_IMAGES,)),
    "data.validation_share": Setting(0.2, high=0.9),
    "data.validation_classes": Setting("random", choices=("random", "adjacent")),
    "data.split_seed": Setting(0),
    "data.store": Setting(AUTO, choices=(AUTO, "device", "disk", "stream")),
    "effort": Setting("none", choices=("none", "quick", "normal", "thorough"), needs=(_VALIDATED,)),
    "image.resize": Setting(AUTO, 8, 4096, sides=True, needs=(_IMAGES,)),
    "image.size": Setting(AUTO, 8, 4096, sides=True, needs=(_IMAGES,)),
    "image.fit": Setting(AUTO, choices=(AUTO, "crop", "pad", "stretch"), needs=(_IMAGES,)),
    "augment.turned_classes": Setting(False, needs=(_TUNED,)),
    "augment.flip": Setting(True, needs=(_UNTURNED,), unset=False),
    "augment.lighting": Setting(0.0, high=2, needs=(_TUNED,)),
    "augment.distortion": Setting(0.0, high=0.5, needs=(_TUNED,)),
    "augment.min_area": Setting(1.0, 0.01, 1, needs=(_TUNED, _CROPS)),
    "model.backbone": Setting("timm/resnet50.tv_in1k", needs=(_IMAGES,)),
    "model.weights": Setting("", needs=(_IMAGES,)),
    "model.pooling": Setting((AUTO,), item=str, needs=(_IMAGES,)),
    "model.frozen": Setting(False, needs=(_IMAGES,), unset=True),
    "model.tune_from": Setting(0, needs=(_TUNED,)),
    "model.train_statistics": Setting(False, needs=(_TUNED,)),
    "model.remat": Setting(False, needs=(_TUNED,)),
    "model.precision": Setting(AUTO, choices=(AUTO, "float32", "bfloat16"), needs=(_IMAGES,)),
    "model.width": Setting(512, 1, 65536),
    "model.learners": Setting(3, 1, 64),
    "model.group_sizes": Setting((), 1, item=int),
    "model.weighting": Setting("score", choices=("score", "paper")),
    "model.flip_average": Setting(False, needs=(_IMAGES,)),
    "model.turn_per_learner": Setting(False, needs=(_set("augment.turned_classes"),)),
    "head.shrinkages": Setting((), 1e-9, 1, item=float),
    "head.centring": Setting(1.0, high=1, needs=(_set("head.shrinkages"),)),
    "head.whiten_again": Setting(False, needs=(_TUNED, _set("head.shrinkages"))),
    "head.again_pooling": Setting((), item=str, needs=(_set("head.whiten_again"),)),
    "head.again_group_sizes": Setting((), 1, item=int, needs=(_set("head.whiten_again"),)),
    "head.dropout": Setting(0.0, high=0.95),
    "loss.name": Setting("multi_similarity"),
    "loss.rule": Setting("relative"),
    "diversity.init": Setting("none", choices=_DIVERSITY_LOSSES, needs=(_ENSEMBLE,)),
    "diversity.init_steps": Setting(300, needs=(_set("diversity.init"),)),
    "diversity.auxiliary": Setting("none", choices=_DIVERSITY_LOSSES),
    "diversity.lambda_div": Setting(5e-5, needs=(_set("diversity.auxiliary"),)),
    "diversity.lambda_w": Setting(1e5, needs=(_set("diversity.auxiliary"),)),
    "optimizer.name": Setting("adamw"),
    "optimizer.learning_rate": Setting(5e-5, needs=(_TUNED,)),
    "optimizer.head_learning_rate": Setting(1e-3),
    "optimizer.weight_decay": Setting(1e-4),
    "optimizer.warmup_share": Setting(0.05, high=1),
    "optimizer.schedule": Setting("cosine"),
    "optimizer.average": Setting(0.0, high=0.99999),
    "train.steps": Setting(-1, -1, 2**31 - 1),
    "train.batch_size": Setting(128, 3, 2**20),
    "train.per_class": Setting(4, 2, 2**20),
    "train.log_every": Setting(0),
    "train.validate_every": Setting(0),
    "train.checkpoint_every": Setting(0),
    "train.fall_back": Setting(True),
    "train.refit": Setting("none", choices=("none", "training", "all")),
    "train.refit_further": Setting(0.0, high=100, needs=(_set("train.refit"),)),
    "train.shard_parameters": Setting(False),
}
DEFAULTS = {key: setting.default for key, setting in SETTINGS.items()}
_SIZES = ("model.group_sizes", "head.again_group_sizes")
POOLINGS = ("model.pooling", "head.again_pooling")


class _Origin(NamedTuple):
    """What a config was made of. It travels with the config, for the next change."""

    recipe: Settings
    given: Settings
    result: Settings
    stated: frozenset[str]  # The recipe's keys that someone set: no default or suggestion.


class _Section(ConfigDict):
    """Remembers what is assigned to it, since a value that stays the same would not show."""

    def __init__(self, values: Mapping[str, Any] | None = None, **options: Any) -> None:
        parts = {k: _Section(v) if isinstance(v, dict) else v for k, v in (values or {}).items()}
        super().__init__(parts, **options | {"type_safe": False})  # `_checked` sees to the types.
        self.__dict__["_assigned"] = set()

    def __setitem__(self, key: str, value: Any) -> None:
        super().__setitem__(key, value)
        vars(self).get("_assigned", set()).add(key)


def _assigned(section: ConfigDict) -> set[str]:
    inner = ((name, part) for name, part in section.items() if isinstance(part, ConfigDict))
    deeper = {f"{name}.{key}" for name, part in inner for key in _assigned(part)}
    return deeper.union(vars(section).get("_assigned", ()))


def default_config(
    changes: Mapping[str, Any] | None = None, *, suggested: Mapping[str, Any] | None = None
) -> ConfigDict:
    """The locked defaults, with `changes` such as `{"train.steps": 100}` applied.

    `suggested` settings apply too, but a run with an `effort` may replace them, as it may defaults.
    """
    defaults = _build(DEFAULTS, {}, frozenset())
    config = with_suggestions(defaults, suggested) if suggested else defaults
    return as_recipe(with_changes(config, changes or {}))


def as_recipe(config: ConfigDict) -> ConfigDict:
    """A copy whose settings all give way to later changes, as a config file's do."""
    origin = _origin(config)
    return _build(origin.result, {}, origin.stated.union(origin.given))


def with_changes(config: ConfigDict, changes: Mapping[str, Any]) -> ConfigDict:
    """A locked copy with the dotted keys of `changes` set, and every value checked."""
    now = settings_of(config)
    if changes.get("loss.name", config.loss.name) != config.loss.name:
        # One loss's constants mean nothing to another.
        now = {key: value for key, value in now.items() if not key.startswith(_LOSS_OPTIONS)}
    recipe, given, made, stated = vars(config).get("_origin") or _Origin({}, {}, {}, frozenset())
    recipe = DEFAULTS | {key: value for key, value in recipe.items() if key in now}
    given = {key: value for key, value in now.items() if key in given or value is not made.get(key)}
    given = {key: _checked(key, value) for key, value in {**given, **changes}.items()}
    return _build(recipe, given, stated | _assigned(config))


def open_keys(config: ConfigDict) -> frozenset[str]:
    """The keys that neither the config's file nor the user has set."""
    origin = _origin(config)
    # Whoever gives a loss's constants has that loss in mind.
    implied = {"loss.name"} if config.loss.options else set()
    return frozenset(SETTINGS) - origin.stated - origin.given.keys() - implied


def with_suggestions(config: ConfigDict, suggestions: Mapping[str, Any]) -> ConfigDict:
    """A copy with those of `suggestions` that are for open keys and have an effect."""
    origin, allowed = _origin(config), open_keys(config)
    taken = {key: _checked(key, value) for key, value in suggestions.items() if key in allowed}
    tried = _followed(origin.recipe | taken, origin.given)
    idle = {key: SETTINGS[key].idle for key in allowed if SETTINGS[key].unmet(tried)}
    return _build(origin.recipe | taken | idle, origin.given, origin.stated)


def _origin(config: ConfigDict) -> _Origin:
    return vars(with_changes(config, {}))["_origin"]


def settings_of(config: ConfigDict) -> Settings:
    return flatten(config.to_dict())


def flatten(tree: Mapping[str, Any], prefix: str = "") -> Settings:
    flat = {}
    for name, value in tree.items():
        if isinstance(value, Mapping):
            flat.update(flatten(value, f"{prefix}{name}."))
        else:
            flat[prefix + name] = value
    return flat


def nested(settings: Settings) -> dict[str, Any]:
    tree: dict[str, Any] = {"loss": {"options": {}}}
    for key, value in settings.items():
        *sections, name = key.split(".", 2)
        branch = tree
        for section in sections:
            branch = branch.setdefault(section, {})
        branch[name] = value
    return tree


def validated(config: ConfigDict) -> ConfigDict:
    """A locked copy, once the settings are known to fit together."""
    root = str(config.data.root)
    if root and "://" not in root:  # The run's record must hold in any working directory.
        root = os.path.abspath(os.path.expanduser(root))
    config = with_changes(config, {"data.root": root})
    stated = {key: SETTINGS[key] for key in SETTINGS.keys() - open_keys(config)}
    wants_tuning = any(_TUNED in s.needs and config[key] != s.idle for key, s in stated.items())
    if config.effort != "none" and wants_tuning:
        config = with_suggestions(config, {"model.frozen": False})
    model, settings = config.model, settings_of(config)
    for key, setting in SETTINGS.items():
        if settings[key] != setting.idle and (need := setting.unmet(settings)):
            raise UserError(f"{key} has no effect here: it needs {need.text}. Leave it out.")
    for key in _SIZES:
        if (sizes := settings[key]) and (len(sizes), sum(sizes)) != (model.learners, model.width):
            raise UserError(
                f"{key} must be model.learners ({model.learners}) sizes that sum to model.width "
                f"({model.width})."
            )
    if model.learners > model.width:
        raise UserError("model.learners cannot exceed model.width.")
    if config.train.per_class >= config.train.batch_size:
        raise UserError("train.per_class must be below train.batch_size, or no pair is negative.")
    return config


def _build(recipe: Settings, given: Settings, stated: frozenset[str]) -> ConfigDict:
    config = _Section(nested(_followed(recipe, given))).lock()
    config.loss.options.unlock()
    vars(config)["_origin"] = _Origin(recipe, given, settings_of(config), stated)
    return config


def _followed(recipe: Settings, given: Settings) -> Settings:
    """The recipe with the given settings, and with those that depend on them brought along."""
    settings = recipe | given
    if given.get("model.group_sizes") and "model.learners" not in given:
        settings["model.learners"] = len(given["model.group_sizes"])
    for key, setting in SETTINGS.items():
        if key in given:
            continue
        if key in _SIZES and sum(recipe[key]) == recipe["model.width"]:
            settings[key] = _scaled(
                recipe[key], settings["model.width"], settings["model.learners"]
            )
        if key in POOLINGS and settings["model.backbone"] != recipe["model.backbone"]:
            settings[key] = setting.default
        if setting.unmet(settings) and not setting.unmet(recipe):
            settings[key] = setting.idle
    return settings


def _scaled(sizes: tuple[int, ...], width: int, learners: int) -> tuple[int, ...]:
    """The same shares of another width; or none, which has the sizes derived."""
    ends = [round(end * width / sum(sizes)) for end in itertools.accumulate(sizes, initial=0)]
    scaled = tuple(end - start for start, end in itertools.pairwise(ends))
    return scaled if len(scaled) == learners and all(scaled) else ()


def _checked(key: str, value: Any) -> Any:
    if key.startswith(_LOSS_OPTIONS):
        return _literal(value)
    if key not in SETTINGS:
        raise unknown("config key", key, SETTINGS)
    setting = SETTINGS[key]
    if setting.item:
        return tuple(_scalar(key, item, setting.item) for item in _items(value))
    if setting.sides and value != AUTO:
        listed = _items(value.lower().replace("x", ",") if isinstance(value, str) else value)
        if len(listed) not in (1, 2):
            raise UserError(f"{key} must be one side, or height and width as in 224x112.")
        height, width = (_scalar(key, side, int) for side in (listed[0], listed[-1]))
        return height if height == width else (height, width)
    return _scalar(key, value, type(setting.default))


def _items(value: Any) -> list[Any]:
    items = value.strip("()[]").split(",") if isinstance(value, str) else value
    items = items if isinstance(items, Iterable) else [items]
    stripped = (item.strip(" '\"") if isinstance(item, str) else item for item in items)
    return [item for item in stripped if item != ""]


def _scalar(key: str, value: Any, kind: type) -> Any:
    setting = SETTINGS[key]
    if kind is str:
        if setting.choices and value not in setting.choices:
            raise unknown(key, str(value), setting.choices)
        return str(value)
    parsed, low, high = _literal(value), setting.low, setting.high
    if kind is bool:
        if parsed not in (True, False):
            raise UserError(f"{key} must be true or false, not {value!r}.")
        return bool(parsed)
    is_number = hasattr(parsed, "__float__") and not isinstance(parsed, bool)
    if not (
        is_number and math.isfinite(parsed) and low <= parsed <= high and kind(parsed) == parsed
    ):
        noun = "a whole number" if kind is int else "a number"
        span = f"from {low} to {high}" if high < math.inf else f"of {low} or more"
        raise UserError(f"{key} must be {noun} {span}, not {value!r}.")
    return kind(parsed)


def _literal(value: Any) -> Any:
    """The value that text from a command line stands for."""
    if not isinstance(value, str):
        return value
    try:
        return ast.literal_eval({"true": "True", "false": "False"}.get(value.lower(), value))
    except (ValueError, SyntaxError):
        return value
