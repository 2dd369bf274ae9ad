"""Finds published weights, on disk or on the Hugging Face hub, and fits them to a trunk."""

import re
from collections.abc import Callable
from pathlib import Path

import numpy as np
import safetensors.numpy

from bier_jax.backbones import torch_file
from bier_jax.backbones.convert import Shapes, Tensors
from bier_jax.backbones.hub import hub_file
from bier_jax.errors import UserError

_FILE_NAME = "model.safetensors"
_TORCH_SUFFIXES = (".pth", ".pt", ".bin")


def local_file(weights: str) -> Path | None:
    """The file that `weights` names, or None if it is the name of a model on the hub."""
    path = Path(weights).expanduser()
    has_file_suffix = path.suffix in (".safetensors", *_TORCH_SUFFIXES)
    if re.fullmatch(r"\w[\w.-]*/[\w.-]+", weights) and not has_file_suffix and not path.exists():
        return None
    file = path / _FILE_NAME if path.is_dir() else path
    if not file.is_file():
        raise UserError(
            f"There are no weights at {file}. Give a .safetensors or .pth file, a hub name such "
            "as timm/resnet50.tv_in1k, or 'random'."
        )
    return file


def _read(file: Path) -> Tensors:
    try:
        if file.suffix in _TORCH_SUFFIXES:
            return torch_file.read_state_dict(file)
        return safetensors.numpy.load_file(file)
    except (safetensors.SafetensorError, OSError, *torch_file.READ_ERRORS) as error:
        raise UserError(
            f"Cannot read weights from {file}: {error}. Download it again, or save the model's "
            "state dict as .safetensors."
        ) from error


def load(
    weights: str, convert: Callable[[Tensors], Tensors], shapes: Shapes, revision: str
) -> dict[str, np.ndarray]:
    """Float32 arrays with exactly the names and shapes in `shapes`."""
    arrays = convert(_read(local_file(weights) or hub_file(weights, _FILE_NAME, revision)))
    for name in (*shapes, *arrays):
        found = arrays[name].shape if name in arrays else "absent"
        if found != shapes.get(name):
            raise UserError(
                f"The weights {weights} do not fit this backbone: {name} is {found} in them and "
                f"{shapes.get(name, 'absent')} in it. Choose the backbone that they were made for."
            )
    return {name: np.ascontiguousarray(arrays[name], np.float32) for name in shapes}
