"""The `.npz` file of embeddings, which other libraries can read and write too."""

import dataclasses
import zipfile
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np
from etils import epath

from bier_jax.errors import UserError, check_format_version
from bier_jax.files import PathLike, atomic
from bier_jax.metrics.inputs import as_vectors

FORMAT_VERSION = 1
_KEYS = ("embeddings", "labels", "paths", "model_id", "group_sizes", "format_version")


@dataclasses.dataclass
class Embeddings:
    """(N, D) vectors and, where known, what they show and which model made them."""

    vectors: np.ndarray
    labels: np.ndarray | None = None
    paths: np.ndarray | None = None
    model_id: str | None = None
    group_sizes: Sequence[int] | None = None


def save_embeddings(path: PathLike, embeddings: Embeddings) -> None:
    """Writes the file whole or not at all."""
    arrays: dict[str, Any] = {
        "embeddings": np.asarray(embeddings.vectors, np.float32),
        "format_version": FORMAT_VERSION,
    }
    for key in ("labels", "paths", "model_id", "group_sizes"):
        if (value := getattr(embeddings, key)) is not None:
            # By way of a list, an array of string objects becomes one that needs no pickle.
            arrays[key] = np.array(np.asarray(value).tolist())
    with atomic(path) as partial, partial.open("wb") as file:
        np.savez(file, **arrays)


def load_embeddings(path: PathLike) -> Embeddings:
    """Reads our file or another library's. The vectors keep the type that they were stored in."""
    arrays = _read_arrays(epath.Path(path))
    vectors = as_vectors(arrays["embeddings"], f"embeddings in {path}")
    for key in ("labels", "paths"):
        if key not in arrays:
            continue
        if arrays[key].shape != (len(vectors),):
            raise UserError(
                f"{path} has {len(vectors)} embeddings, but its {key} have shape "
                f"{arrays[key].shape}. Store one for each vector."
            )
        if arrays[key].dtype.kind == "S":
            arrays[key] = np.strings.decode(arrays[key], "utf-8", "surrogateescape")
    return Embeddings(
        vectors=vectors,
        labels=arrays.get("labels"),
        paths=arrays.get("paths"),
        model_id=str(arrays["model_id"]) if "model_id" in arrays else None,
        group_sizes=tuple(arrays["group_sizes"].tolist()) if "group_sizes" in arrays else None,
    )


def _read_arrays(path: epath.Path) -> dict[str, np.ndarray]:
    if not path.exists() or path.is_dir():
        raise UserError(f"There is no file {path}. `bier embed` writes embeddings files.")
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            check_format_version(int(archive.get("format_version", 1)), FORMAT_VERSION, path)
            if "embeddings" not in archive:
                raise UserError(
                    f"{path} has no array named 'embeddings', only {archive.files}. "
                    "Write it with np.savez(file, embeddings=..., labels=...)."
                )
            return {key: archive[key] for key in _KEYS if key in archive}
    except (zipfile.BadZipFile, zlib.error, EOFError, OSError, TypeError, ValueError) as error:
        if "allow_pickle" in str(error):
            raise UserError(
                f"{path} holds an array of Python objects, which only pickle can read. "
                "Store labels and paths as np.array(values, dtype=str)."
            ) from error
        raise UserError(
            f"{path} is damaged or is not an .npz file ({error}). Copy or write it again."
        ) from error
