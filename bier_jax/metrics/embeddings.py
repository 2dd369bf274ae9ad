"""The `.npz` file of embeddings, which other libraries can read and write too."""

import dataclasses
import os
import zipfile
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np
from etils import epath
from numpy.typing import ArrayLike

from bier_jax.errors import UserError, check_format_version
from bier_jax.files import PathLike, atomic
from bier_jax.metrics.inputs import as_vectors
from bier_jax.metrics.labels import as_names

FORMAT_VERSION = 2
_NAMES = ("labels", "paths", "groups", "split")
_TEXTS = ("model_id", "paths_folder")
_OPTIONAL = (*_NAMES, *_TEXTS, "boxes", "group_sizes")
_HOW_TO_SAVE = "Save the vectors as an .npz: np.savez('FILE.npz', embeddings=..., labels=...)."


@dataclasses.dataclass
class Embeddings:
    """(N, D) vectors and, where known, what they show and which model made them."""

    vectors: np.ndarray
    labels: np.ndarray | None = None
    paths: np.ndarray | None = None
    model_id: str | None = None
    group_sizes: Sequence[int] | None = None  # The learners' widths.
    boxes: np.ndarray | None = None  # (N, 4) float32, NaN for a whole image.
    groups: np.ndarray | None = None  # A clip or a camera, say; "", NaN or None for no group.
    paths_folder: str | None = None  # The absolute folder that relative paths start from.
    split: np.ndarray | None = None  # "train", "test", "test query" and so on.

    @classmethod
    def of(cls, records: Any, vectors: np.ndarray, **origin: Any) -> "Embeddings":
        """The vectors of a table of records. `origin` is their model's id and group sizes."""
        return cls(
            vectors,
            labels=records.labels if (records.labels != "").any() else None,
            paths=records.paths,
            boxes=records.boxes,
            groups=records.groups,
            paths_folder=getattr(records.archive, "paths_folder", None)
            if records.archive
            else os.getcwd(),
            **origin,
        )

    def box(self, row: int) -> list[float] | None:
        """A row's box, in the fewest digits that its float32 needs; None for a whole image."""
        if self.boxes is None or np.isnan(self.boxes[row, 0]):
            return None
        return [float(str(side)) for side in self.boxes[row]]

    def take(self, rows: ArrayLike | slice) -> "Embeddings":
        """The embeddings at these positions, or where this mask is true."""
        at: Any = rows
        columns = {key: getattr(self, key) for key in ("vectors", "boxes", *_NAMES)}
        taken = {
            key: np.asarray(values, None if hasattr(values, "dtype") else object)[at]
            for key, values in columns.items()
            if values is not None
        }
        return dataclasses.replace(self, **taken)  # type: ignore[arg-type]


def save_embeddings(path: PathLike, embeddings: Embeddings) -> None:
    """Writes the file whole or not at all."""
    vectors = np.asarray(embeddings.vectors, np.float32)
    arrays = _checked({key: getattr(embeddings, key) for key in _OPTIONAL}, vectors, path)
    with atomic(path) as partial, partial.open("wb") as file:
        np.savez(file, embeddings=vectors, format_version=FORMAT_VERSION, **arrays)


def load_embeddings(path: PathLike) -> Embeddings:
    """Reads our file or another library's. The vectors keep the type that they were stored in."""
    arrays = _read_arrays(epath.Path(path))
    vectors = as_vectors(arrays.pop("embeddings"), f"embeddings in {path}")
    if not np.ndim(
        arrays.get("split", "")
    ):  # Other programs note there what the whole file is for.
        arrays.pop("split", None)
    return Embeddings(vectors, **_checked(arrays, vectors, path))


def _checked(fields: dict[str, Any], vectors: np.ndarray, path: PathLike) -> dict[str, Any]:
    """The optional fields that are known, each in the form that `Embeddings` describes."""
    count, width = vectors.shape

    def checked(key: str, value: Any) -> Any:
        def require(holds: Any, wanted: str) -> None:
            if not holds:
                raise UserError(
                    f"{path} has {count} embeddings, but its {key} array ({array.dtype}, shape "
                    f"{array.shape}) does not fit them. Store {wanted}, or leave it out."
                )

        array = np.asarray(value)
        if key in _NAMES:
            require(array.shape == (count,), "one for each vector")
            return as_names(value, count, key)
        if key in _TEXTS:
            require(array.size == 1, "one string")
            return str(as_names(array.ravel(), 1, key)[0])
        if key == "boxes":
            require(array.shape == (count, 4) and array.dtype.kind in "iuf", "4 numbers a vector")
            return array.astype(np.float32)
        is_whole = array.dtype.kind in "iuf" and ((array >= 1) & (array == array.round())).all()
        require(is_whole and array.sum() == width, f"the learners' widths, which sum to {width}")
        return tuple(map(int, array.flat))

    return {key: checked(key, value) for key, value in fields.items() if value is not None}


def _read_arrays(path: epath.Path) -> dict[str, np.ndarray]:
    if not path.exists() or path.is_dir():
        raise UserError(f"There is no file {path}. `bier embed` writes embeddings files.")
    other_kind = UserError(f"{path} is not an .npz file. {_HOW_TO_SAVE}")
    try:
        with path.open("rb") as file:
            if not b"PK".startswith(file.read(2)):  # type: ignore[arg-type]
                raise other_kind
            archive = np.lib.npyio.NpzFile(file, allow_pickle=False)
            # Spreadsheets and PyTorch's files are zip archives too.
            if not all(name.endswith(".npy") for name in zipfile.ZipFile(file).namelist()):
                raise other_kind
            check_format_version(int(archive.get("format_version", 1)), FORMAT_VERSION, path)
            if "embeddings" not in archive:
                raise UserError(
                    f"{path} has no array named 'embeddings', only {archive.files}. {_HOW_TO_SAVE}"
                )
            return {key: archive[key] for key in ("embeddings", *_OPTIONAL) if key in archive}
    except (ConnectionError, PermissionError, TimeoutError):
        raise  # These say nothing about the file's contents.
    except (zipfile.BadZipFile, zlib.error, EOFError, OSError, TypeError, ValueError) as error:
        if "allow_pickle" in str(error):
            raise UserError(
                f"{path} holds an array of Python objects, which only pickle can read. "
                "Store labels, groups and paths as np.array(values, dtype=str)."
            ) from error
        raise UserError(f"{path} is damaged ({error}). Copy or write it again.") from error
