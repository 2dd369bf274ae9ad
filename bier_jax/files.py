"""Where caches live, and writes that are whole or absent."""

import contextlib
import json
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import platformdirs
from etils import epath

from bier_jax.errors import UserError

PathLike = str | os.PathLike[str]
_REBUILT_CACHES = ("compiled", "features", "pixels", "surveys")


def cache_dir(kind: str = "") -> Path:
    """One kind of cache, in `bier_jax` under `$BIER_CACHE` or the user's cache folder."""
    # A folder of our own even there, since clearing it must not touch a user's files.
    folder = Path(os.environ.get("BIER_CACHE") or platformdirs.user_cache_dir()) / "bier_jax" / kind
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def cache_sizes() -> dict[Path, int]:
    """The bytes in each kind of cache."""
    folders = map(cache_dir, (*_REBUILT_CACHES, "datasets"))
    return {at: sum(f.stat().st_size for f in at.rglob("*") if f.is_file()) for at in folders}


def clear_caches() -> None:
    """Deletes what a run can rebuild without the network."""
    for kind in _REBUILT_CACHES:
        shutil.rmtree(cache_dir(kind))


@contextlib.contextmanager
def atomic(path: PathLike) -> Iterator[epath.Path]:
    """Yields a hidden file name beside `path`, which replaces `path` if the block succeeds."""
    target = epath.Path(path)
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.parent / f".{uuid.uuid4().hex}.partial{target.suffix}"
    try:
        yield partial
        partial.replace(target)
    except OSError as error:
        if error.filename is None:  # A write that is cut short names no file, and NumPy's no cause.
            error.add_note(f"Could not write {target}. Check that its disk is not full.")
        raise
    finally:
        partial.unlink(missing_ok=True)


def check_output(path: PathLike, suffix: str = "") -> None:
    """Refuses, before any slow work, a place where the result could not or should not go."""
    target = epath.Path(path)
    if target.is_dir() or not target.name.lower().endswith(suffix):
        raise UserError(f"Cannot write to {path}. Give the name of a {suffix or 'new'} file.")
    target.parent.mkdir(parents=True, exist_ok=True)


def write_json(path: PathLike, value: Any) -> None:
    with atomic(path) as partial:
        partial.write_text(json.dumps(value, indent=2) + "\n")


def read_json(path: PathLike) -> Any:
    return json.loads(epath.Path(path).read_text())
