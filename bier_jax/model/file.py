"""A `model/` folder: `model.safetensors`, and a `config.json` that says how to run it."""

import dataclasses
import json
import os
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy
from etils import epath
from flax.errors import FlaxError
from flax.traverse_util import flatten_dict, unflatten_dict

from bier_jax import files
from bier_jax.backbones.description import BUILT_IN, Description, describe, released
from bier_jax.errors import UserError, check_format_version
from bier_jax.model.extractor import (
    NAMING_KEYS,
    Extractor,
    ImageExtractor,
    VectorExtractor,
    same_probe,
)
from bier_jax.model.model import Model, Strangers, digest, untrained_model

FORMAT_VERSION = 3
_STRANGERS = "strangers/"
_WHAT_TO_GIVE = "Give a finished run's folder, its model/ folder, or a backbone's name on the hub."


def save_model(folder: epath.Path, model: Model) -> str:
    """Writes the model and returns its id."""
    tensors, settings = _tensors(model), _settings(model)
    model_id = _identity(tensors, settings)
    if model.trained_on is not None:
        tensors["trained_on"] = model.trained_on
    if model.strangers:
        tensors |= {_STRANGERS + key: value for key, value in model.strangers._asdict().items()}
    with files.atomic(folder / "model.safetensors") as partial:
        partial.write_bytes(safetensors.numpy.save(tensors, {"model_id": model_id}))
        (folder / "config.json").unlink(missing_ok=True)  # It must never describe other weights.
    record = {"format_version": FORMAT_VERSION, "model_id": model_id, **settings}
    files.write_json(folder / "config.json", record)
    return model_id


def open_model(source: files.PathLike) -> tuple[Model, list[str]]:
    """A model from a run folder, a `model/` folder or a published backbone.

    Its id comes with it, and then any that an earlier release gave to the same vectors.
    """
    for folder in (epath.Path(source) / "model", epath.Path(source)):
        if (folder / "model.safetensors").exists() and (record := _record(folder)):
            return _read(folder, record)
    name, place = os.fspath(source), epath.Path(source)
    # A mistyped `runs/NAME` must not be sent to the hub as the name of a model.
    is_path = place.exists() or ("/" in name and name not in BUILT_IN and place.parent.exists())
    if is_path and (not (place / "config.json").exists() or _record(place)):
        raise UserError(f"{source} holds no model. {_WHAT_TO_GIVE}")
    try:
        description = describe(name)
    except UserError as error:
        raise UserError(f"{error} {_WHAT_TO_GIVE}") from error
    if not description.pretrained:
        raise UserError(f"The backbone '{source}' has no published weights. Train it first.")
    model = untrained_model(ImageExtractor(description))
    return model, [_identity(_tensors(model), _settings(model)), description.published_as]


def _tensors(model: Model) -> dict[str, np.ndarray]:
    flat = flatten_dict({**model.variables, "head": model.head}, sep="/")
    # safetensors writes a transposed view's memory as it lies.
    return {name: np.asarray(value, order="C") for name, value in flat.items()}


def _settings(model: Model) -> dict[str, Any]:
    extractor = model.extractor
    settings = dict(vars(extractor))
    if isinstance(extractor, ImageExtractor):
        settings |= extractor.backbone.to_json() | extractor.preprocessing
        settings["backbone"] = settings.pop("name")
    return settings | {key: getattr(model, key) for key in ("group_sizes", "weighting", "probe")}


def _identity(tensors: dict[str, np.ndarray], settings: dict[str, Any]) -> str:
    """It follows what is computed, and not what that is called."""
    named = ("format_version", "model_id", "backbone", *NAMING_KEYS)
    computed = {key: value for key, value in settings.items() if key not in named}
    return digest(tensors, json.dumps(computed, sort_keys=True))


def _record(folder: epath.Path) -> dict[str, Any] | None:
    """The folder's `config.json`, unless that is another library's."""
    try:
        record = files.read_json(folder / "config.json")
    except (FileNotFoundError, ValueError) as error:
        raise _damaged(folder, error) from error
    return record if "format_version" in record else None


def _read(folder: epath.Path, record: dict[str, Any]) -> tuple[Model, list[str]]:
    check_format_version(record["format_version"], FORMAT_VERSION, folder)
    try:
        tensors = _read_tensors(folder / "model.safetensors", record["model_id"])
        notes = [key for key in tensors if key.startswith(_STRANGERS)]
        strangers = {key.removeprefix(_STRANGERS): tensors.pop(key) for key in notes}
        trained_on, tree = tensors.pop("trained_on", None), unflatten_dict(tensors, "/")
        model = Model(
            _extractor(record),
            variables={name: tree.get(name, {}) for name in ("params", "batch_stats")},
            head=tree.get("head", {}),
            group_sizes=tuple(record["group_sizes"]),
            weighting=record["weighting"],
            trained_on=trained_on,
            strangers=Strangers(**strangers) if strangers else None,
        )
    except (ValueError, KeyError, TypeError, safetensors.SafetensorError) as error:
        raise _damaged(folder, error) from error
    _check_code(model, record.get("probe"), folder)
    is_released = record["format_version"] < 3
    return model, [record["model_id"] if is_released else _identity(tensors, record)]


def _read_tensors(file: epath.Path, model_id: str) -> dict[str, np.ndarray]:
    data = file.read_bytes()
    tensors = safetensors.numpy.load(data)
    header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
    if header.get("__metadata__", {}).get("model_id", model_id) != model_id:
        raise ValueError("its two files belong to different models")
    return tensors


def _extractor(record: dict[str, Any]) -> Extractor:
    if "backbone" not in record:
        return VectorExtractor(record["width"], record["made_by"])
    name = record["backbone"]
    if record["format_version"] < 3:  # These name their architecture instead of describing it.
        record = {"turns": 1} | released(name, record["mean"], record["std"]).to_json() | record
    sides = {key: np.broadcast_to(record[key], 2).tolist() for key in ("resize", "size")}
    fields = {field.name for field in dataclasses.fields(Description) if field.compare}
    described = {key: value for key, value in record.items() if key in fields}
    description = Description.from_json(described | sides | {"name": name})
    pooling = tuple(record["pooling"])
    return ImageExtractor(description, pooling, record["flip_average"], turns=record["turns"])


def _check_code(model: Model, stored: list[float] | None, folder: epath.Path) -> None:
    try:
        found = model.probe
    except (FlaxError, TypeError, ValueError):  # How code fails on weights of other shapes.
        found, stored = [], [1]
    if stored and not same_probe(found, stored):
        raise UserError(
            f"The registered backbone no longer gives the vectors that the model in {folder} was "
            "saved with. Register the code that it was trained with."
        )


def _damaged(folder: epath.Path, error: Exception) -> UserError:
    return UserError(
        f"The model in {folder} is damaged ({error}). Copy it again, or finish its run."
    )
