"""No command replaces a file of another kind, or one that a run needs."""

import contextlib
import json
import os
import re
import zipfile
from collections.abc import Callable
from typing import IO, NamedTuple

from etils import epath

from bier_jax import files
from bier_jax.errors import UserError, look_up
from bier_jax.runs.folder import RunFolder

_HEAD_BYTES = 2**16
_FOREIGN = (ValueError, LookupError, TypeError, AttributeError, zipfile.BadZipFile)


def _is_embeddings(file: IO[bytes]) -> bool:
    with zipfile.ZipFile(file) as archive:
        return {"embeddings.npy", "model_id.npy", "format_version.npy"} <= set(archive.namelist())


def _is_onnx(file: IO[bytes]) -> bool:
    """The first two fields are the format's version and the name of the producer."""
    return re.match(rb"\x08.\x12\x08bier_jax", file.read(16), re.DOTALL) is not None


def _is_stablehlo(file: IO[bytes]) -> bool:
    """A flatbuffer that holds MLIR. Only the notes beside it say who wrote it."""
    pattern = rb"[\x04-\xff]\0\0\0.*?ML\xefR.{1,2}StableHLO"
    return re.match(pattern, file.read(_HEAD_BYTES), re.DOTALL) is not None


def _is_export_notes(file: IO[bytes]) -> bool:
    notes = json.loads(file.read(_HEAD_BYTES))
    return "model_id" in notes and all(isinstance(v, str) for v in notes.values())


def _is_search_page(file: IO[bytes]) -> bool:
    head = file.read(_HEAD_BYTES)
    return b"<title>Search results</title>" in head and b'<p class="eyebrow">BIER</p>' in head


class _Kind(NamedTuple):
    name: str
    suffix: str
    recognises: Callable[[IO[bytes]], bool]


_KINDS = {
    "embeddings": _Kind("an embeddings file", ".npz", _is_embeddings),
    "onnx": _Kind("an ONNX model", "", _is_onnx),
    "stablehlo": _Kind("a StableHLO model", "", _is_stablehlo),
    "search page": _Kind("a search page", ".html", _is_search_page),
}
_EXPORT_NOTES = _Kind("an export's notes", ".json", _is_export_notes)


def check_output(path: files.PathLike, kind: str) -> None:
    """Refuses a `path` that is not new, empty, or a file of this `kind` that this program wrote.

    Call it before any slow work. It makes the folder that `path` lies in.

    Args:
      path: where the result will go.
      kind: "embeddings", "onnx", "stablehlo" or "search page".
    """
    target = epath.Path(path)
    replaces = _replaces(target, look_up("format", kind, _KINDS))
    if kind == "stablehlo":
        has_notes = _replaces(epath.Path(f"{target}.json"), _EXPORT_NOTES)
        if replaces and not has_notes:
            raise _another_kind(target, _KINDS[kind])
    if RunFolder(target.parent).owns(target.name):
        raise UserError(f"{path} belongs to the run in that folder. Give another name.")
    target.parent.mkdir(parents=True, exist_ok=True)


def _replaces(target: epath.Path, kind: _Kind) -> bool:
    """Whether there is a file of this kind to replace. Anything else there is an error."""
    exists = target.exists()
    is_special = exists and not files.is_remote(target) and not os.path.isfile(target)
    if is_special or target.is_dir() or not target.name.lower().endswith(kind.suffix):
        raise UserError(
            f"Cannot write to {target}. Give the name of a {kind.suffix or 'new'} file."
        )
    if not exists or not files.status(target).size:
        return False
    with target.open("rb") as file, contextlib.suppress(*_FOREIGN):
        if kind.recognises(file):
            return True
    raise _another_kind(target, kind)


def _another_kind(target: epath.Path, kind: _Kind) -> UserError:
    return UserError(
        f"{target} exists and is not {kind.name} from bier, so it was left as it is. "
        "Give another name, or delete it first."
    )
