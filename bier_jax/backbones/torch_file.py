"""Reads the state dict in a `torch.save` file without PyTorch and without running its code."""

import collections
import dataclasses
import functools
import os
import pickle
import tarfile
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

import jax.numpy as jnp
import numpy as np

from bier_jax.errors import UserError

_STORAGE_TYPES = {
    "FloatStorage": np.float32,
    "DoubleStorage": np.float64,
    "HalfStorage": np.float16,
    "BFloat16Storage": jnp.bfloat16,
    "LongStorage": np.int64,
}
# What a damaged or foreign file can make the functions here raise.
READ_ERRORS = (
    pickle.UnpicklingError,
    zipfile.BadZipFile,
    EOFError,
    LookupError,
    TypeError,
    ValueError,
    AttributeError,
)


@dataclasses.dataclass
class _Tensor:
    """Where a tensor lies in a storage, in elements."""

    storage: str
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def take(self, storage: np.ndarray) -> np.ndarray:
        # The constructor checks the bounds, which `as_strided` would not.
        strides = [stride * storage.itemsize for stride in self.strides]
        offset = self.offset * storage.itemsize
        return np.ndarray(self.shape, storage.dtype, storage.view(np.uint8).data, offset, strides)


# A file's tensors by name, and a function that reads a storage.
_Contents = tuple[dict[str, _Tensor], Callable[[str], np.ndarray]]


class _TensorUnpickler(pickle.Unpickler):
    """Builds dicts of `_Tensor`, and refuses every other class and function."""

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file)
        self.storage_types: dict[str, np.dtype] = {}

    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and name in _STORAGE_TYPES:
            return name
        if (module, name) == ("collections", "OrderedDict"):
            return collections.OrderedDict
        if module == "torch._utils" and name in ("_rebuild_tensor", "_rebuild_tensor_v2"):
            return lambda *arguments: _Tensor(*arguments[:4])
        if (module, name) == ("torch._utils", "_rebuild_parameter"):
            return lambda tensor, *_: tensor
        raise pickle.UnpicklingError(f"it holds {module}.{name}, and only tensors are read")

    def persistent_load(self, identity: Any) -> str:
        _, storage_type, key = identity[:3]
        self.storage_types[key] = np.dtype(_STORAGE_TYPES[storage_type])
        return key


def read_state_dict(
    path: Path, wanted: Callable[[str], bool] = lambda name: True
) -> dict[str, np.ndarray]:
    """The `wanted` tensors in a file of either container: a zip archive, or the stream before."""
    if tarfile.is_tarfile(path):
        raise UserError(
            f"{path} is in the tar format of early PyTorch, which is not read here. Open it with "
            "torch.load and save it again with torch.save, or give a hub name as the weights."
        )
    with path.open("rb") as file:
        tensors, read = _open_archive(file) if zipfile.is_zipfile(path) else _open_stream(file)
        if not all(isinstance(tensor, _Tensor) for tensor in tensors.values()):
            raise ValueError("it is not a plain state dict")
        storage = functools.cache(read)
        return {name: at.take(storage(at.storage)) for name, at in tensors.items() if wanted(name)}


def _open_archive(file: IO[bytes]) -> _Contents:
    archive = zipfile.ZipFile(file)
    root = archive.namelist()[0].partition("/")[0]
    unpickler = _TensorUnpickler(archive.open(f"{root}/data.pkl"))

    def read(key: str) -> np.ndarray:
        return np.frombuffer(archive.read(f"{root}/data/{key}"), unpickler.storage_types[key])

    return unpickler.load(), read


def _open_stream(file: IO[bytes]) -> _Contents:
    for _ in ("magic number", "protocol version", "system description"):
        _TensorUnpickler(file).load()
    unpickler = _TensorUnpickler(file)
    tensors, storages = unpickler.load(), {}
    data = np.memmap(file.name, mode="r")
    for key in _TensorUnpickler(file).load():
        dtype, count = unpickler.storage_types[key], int.from_bytes(file.read(8), "little")
        storages[key] = np.frombuffer(data, dtype, count, offset=file.tell())
        file.seek(count * dtype.itemsize, os.SEEK_CUR)
    return tensors, storages.__getitem__
