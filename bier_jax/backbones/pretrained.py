"""Finds and reads a checkpoint's files, on disk or on the Hugging Face hub."""

import dataclasses
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from bier_jax import files
from bier_jax.backbones import hub, torch_file
from bier_jax.errors import UserError

GOOGLENET_FILE = "googlenet-1378be20.pth"
GOOGLENET_URL = f"https://download.pytorch.org/models/{GOOGLENET_FILE}"
GOOGLENET_SHA256 = "1378be20a8e875cf1568b8a71654e704449655e34711a959a38b04fb34905cef"

_WEIGHTS_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_TORCH_SUFFIXES = (".pth", ".pt", ".bin")
_DTYPES = {"F64": "f8", "F32": "f4", "F16": "f2", "BF16": jnp.bfloat16, "I64": "i8", "I32": "i4"}


def _is_wanted(tensor: str) -> bool:
    """Whether it belongs to the image tower of a model that may also have one for text."""
    return not re.match(r"text_(model|projection)\.|logit_(scale|bias)$|.*position_ids$", tensor)


@dataclasses.dataclass(frozen=True)
class Folder:
    name: Path

    def first(self, choices: Sequence[str]) -> Path:
        """The first of these files that the checkpoint has."""
        for choice in choices:
            if (self.name / choice).is_file():
                return self.name / choice
        raise hub.NotFound(
            f"There is no {choices[0]} in {self.name}. Give a folder that transformers or timm "
            "saved a model in."
        )


@dataclasses.dataclass(frozen=True)
class OnHub:
    name: str
    revision: str

    @classmethod
    def latest(cls, name: str) -> "OnHub":
        """At the commit that the cache holds, or else the newest. Snapshots are named by it."""
        return cls(name, cls(name, "").first(["config.json"]).parent.name)

    def first(self, choices: Sequence[str]) -> Path:
        return hub.fetch(self.name, choices, self.revision, wanted=_is_wanted)


Checkpoint = Folder | OnHub


def is_hub_name(name: str) -> bool:
    is_file = name.endswith((".safetensors", *_TORCH_SUFFIXES))
    return bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+", name)) and not (is_file or Path(name).exists())


def read_settings(file: Path) -> dict[str, Any]:
    """The object in a JSON file, without the keys that are null."""
    try:
        return {key: value for key, value in files.read_json(file).items() if value is not None}
    except (OSError, ValueError, AttributeError) as error:
        raise UserError(f"Cannot read {file} ({error}). Download or save it again.") from error


def read_weights(weights: str, revision: str) -> dict[str, np.ndarray]:
    """The tensors of a hub name, a folder or a file."""
    if is_hub_name(weights):
        return read_tensors(OnHub(weights, revision))
    path = Path(weights).expanduser()
    if path.is_dir():
        return read_tensors(Folder(path))
    if path.is_file():
        return _read(path)
    if weights == GOOGLENET_FILE:
        return _read(_download_googlenet())
    raise UserError(
        f"There are no weights at {path}. Give a .safetensors or .pth file, a hub name such as "
        "timm/resnet50.tv_in1k, or 'random'."
    )


def read_tensors(checkpoint: Checkpoint) -> dict[str, np.ndarray]:
    """The tensors of the image tower. A shard that holds none of them is not fetched."""
    file = checkpoint.first(_WEIGHTS_FILES)
    if file.suffix != ".json":
        return _read(file)
    places = read_settings(file).get("weight_map", {})
    tensors: dict[str, np.ndarray] = {}
    for shard in sorted({shard for name, shard in places.items() if _is_wanted(name)}):
        tensors |= _read(checkpoint.first([Path(shard).name]))
    return tensors


def _download_googlenet() -> Path:
    import pooch  # Slow to import.

    with hub.downloading(GOOGLENET_URL):
        folder = files.cache_dir("weights")
        return Path(pooch.retrieve(GOOGLENET_URL, GOOGLENET_SHA256, GOOGLENET_FILE, path=folder))


def _read(file: Path) -> dict[str, np.ndarray]:
    try:
        if file.suffix in _TORCH_SUFFIXES:
            return torch_file.read_state_dict(file, _is_wanted)
        return _map_safetensors(file)
    except (OSError, *torch_file.READ_ERRORS) as error:
        raise UserError(
            f"Cannot read weights from {file}: {error}. Download it again, or save the model's "
            "state dict as .safetensors."
        ) from error


def _map_safetensors(file: Path) -> dict[str, np.ndarray]:
    """Views of the file, so that a tensor costs nothing until it is used, unlike the library's."""
    data = np.memmap(file, mode="r")
    start = 8 + int.from_bytes(data[:8].tobytes(), "little")
    if start > len(data):
        raise ValueError("it is not a safetensors file")
    header = json.loads(data[8:start].tobytes())
    header.pop("__metadata__", None)
    return {
        name: np.ndarray(
            entry["shape"], _DTYPES[entry["dtype"]], data, offset=start + entry["data_offsets"][0]
        )
        for name, entry in header.items()
        if _is_wanted(name)
    }
