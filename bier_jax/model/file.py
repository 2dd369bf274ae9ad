"""A `model/` folder: `model.safetensors`, and a `config.json` with the preprocessing."""

import dataclasses
import hashlib
import json
import os
from typing import Any

import jax
import numpy as np
import safetensors
import safetensors.numpy
from etils import epath
from flax.traverse_util import flatten_dict, unflatten_dict

from bier_jax import files
from bier_jax.backbones import backbone as backbones
from bier_jax.errors import UserError, check_format_version
from bier_jax.model.model import Extractor, Model

FORMAT_VERSION = 2


def digest(arrays: Any, text: str = "") -> str:
    hashed = hashlib.sha256(text.encode())
    for array in jax.tree.leaves(arrays):
        hashed.update(np.ascontiguousarray(array).data)
    return hashed.hexdigest()[:16]


def save_model(folder: epath.Path, model: Model) -> str:
    """Writes the model and returns its id, a digest of its weights and settings."""
    flat = flatten_dict({**model.variables, "head": model.head}, sep="/")
    # safetensors writes a transposed view's memory as it lies.
    tensors = {name: np.ascontiguousarray(value) for name, value in flat.items()}
    settings = {
        **dataclasses.asdict(model.extractor),
        "group_sizes": model.group_sizes,
        "weighting": model.weighting,
    }
    model_id = digest(tensors, json.dumps(settings))
    with files.atomic(folder / "model.safetensors") as partial:
        partial.write_bytes(safetensors.numpy.save(tensors, {"model_id": model_id}))
    spec = backbones.BACKBONES[model.extractor.backbone]
    record = {"format_version": FORMAT_VERSION, "model_id": model_id, **settings}
    files.write_json(folder / "config.json", {**record, "mean": spec.mean, "std": spec.std})
    return model_id


def open_model(source: files.PathLike) -> tuple[Model, str]:
    """The model and its id, from a run folder, a `model/` folder or a backbone's name."""
    for folder in (epath.Path(source) / "model", epath.Path(source)):
        if (folder / "model.safetensors").exists():
            return _read(folder)
    name = os.fspath(source)
    if name in backbones.BACKBONES and backbones.weights_id(name, "") != backbones.RANDOM:
        return _pretrained(name), backbones.BACKBONES[name].weights
    published = sorted(name for name in backbones.BACKBONES if "/" in name)
    raise UserError(
        f"{source} holds no model. Give a finished run's folder, its model/ folder, or one of "
        f"these backbones: {', '.join(published)}."
    )


def _pretrained(name: str) -> Model:
    extractor = Extractor(name)
    variables = backbones.initial_variables(
        extractor.module(), image_size=extractor.size, weights="", key=jax.random.key(0)
    )
    return Model(extractor, variables, {}, (sum(extractor.widths(variables)),))


def _read(folder: epath.Path) -> tuple[Model, str]:
    try:
        record = files.read_json(folder / "config.json")
        check_format_version(record["format_version"], FORMAT_VERSION, folder)
        if record["format_version"] == 1:
            record["turns"] = 1
        tree = unflatten_dict(
            safetensors.numpy.load((folder / "model.safetensors").read_bytes()), "/"
        )
        settings = {field.name: record[field.name] for field in dataclasses.fields(Extractor)}
    except (OSError, ValueError, KeyError, safetensors.SafetensorError) as error:
        raise UserError(f"The model in {folder} is damaged ({error}). Copy it again.") from error
    if record["backbone"] not in backbones.BACKBONES:
        raise UserError(
            f"The model in {folder} uses the backbone '{record['backbone']}', which is not "
            "registered. Give the config file that registers it with --register=FILE."
        )
    extractor = Extractor(**{**settings, "pooling": tuple(record["pooling"])})
    variables = {name: tree.get(name, {}) for name in ("params", "batch_stats")}
    groups = tuple(record["group_sizes"])
    model = Model(extractor, variables, tree.get("head", {}), groups, record["weighting"])
    return model, record["model_id"]
