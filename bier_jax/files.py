"""Where caches live, and writes that are whole or absent."""

import contextlib
import json
import os
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import platformdirs
from etils import epath

PathLike = str | os.PathLike[str]


def cache_dir(kind: str = "") -> Path:
    """The folder for one kind of cache, under `$BIER_CACHE` or the user's cache folder."""
    folder = Path(os.environ.get("BIER_CACHE") or platformdirs.user_cache_dir("bier_jax")) / kind
    folder.mkdir(parents=True, exist_ok=True)
    return folder


@contextlib.contextmanager
def atomic(path: PathLike) -> Iterator[epath.Path]:
    """Yields a hidden file name beside `path`, which replaces `path` if the block succeeds."""
    target = epath.Path(path)
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.parent / f".{uuid.uuid4().hex}.partial{target.suffix}"
    try:
        yield partial
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: PathLike, value: Any) -> None:
    with atomic(path) as partial:
        partial.write_text(json.dumps(value, indent=2) + "\n")


def read_json(path: PathLike) -> Any:
    return json.loads(epath.Path(path).read_text())
