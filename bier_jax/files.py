"""Where caches live, and writes that are whole or absent."""

import contextlib
import functools
import json
import logging
import os
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import platformdirs
from etils import epath

log = logging.getLogger(__name__)

T = TypeVar("T")
PathLike = str | os.PathLike[str]
_REBUILT_CACHES = ("compiled", "features", "galleries", "pixels", "surveys")


class Status(NamedTuple):
    size: int
    modified: int  # in whole seconds


def cache_home() -> Path:
    """`bier_jax` under `$BIER_CACHE` or the user's cache folder. It may not be writable."""
    # A folder of our own even there, since clearing it must not touch a user's files.
    parent = os.environ.get("BIER_CACHE") or platformdirs.user_cache_dir()
    return Path(parent).expanduser() / "bier_jax"


def cache_dir(kind: str = "") -> Path:
    """One kind of cache: in `cache_home`, or if that is not writable, until the process ends."""
    for home in (cache_home, lambda: Path(_passing_cache().name)):
        with contextlib.suppress(OSError, RuntimeError):  # The second is for a user with no home.
            folder = home() / kind
            folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
            return folder
    # Nothing can be written anywhere. Only what cannot do without a cache fails, as it writes.
    return Path(os.devnull, "set BIER_CACHE to a writable folder", kind)


@functools.cache
def _passing_cache() -> tempfile.TemporaryDirectory[str]:
    log.warning(
        "The cache folder cannot be written. To keep caches, set BIER_CACHE to one that can."
    )
    return tempfile.TemporaryDirectory(prefix="bier_jax-", ignore_cleanup_errors=True)


def drop_passing_cache() -> None:
    """For a process that ends without Python's own clean-up."""
    if _passing_cache.cache_info().currsize:
        _passing_cache().cleanup()


def read_cached(path: Path, read: Callable[[Path], T]) -> T | None:
    """`read(path)`, or None if the file is absent or damaged and so has to be made again."""
    try:
        return read(path)
    except Exception:  # NumPy alone raises half a dozen kinds.
        return None


def cache_sizes() -> dict[Path, int]:
    """The bytes in each kind of cache."""
    folders = [cache_home() / kind for kind in (*_REBUILT_CACHES, "datasets", "weights")]
    return {at: sum(f.stat().st_size for f in at.rglob("*") if f.is_file()) for at in folders}


def clear_caches() -> None:
    """Deletes what a run can rebuild without the network."""
    for kind in _REBUILT_CACHES:
        if (folder := cache_home() / kind).is_dir():
            shutil.rmtree(folder)


def is_remote(path: PathLike) -> bool:
    return "://" in str(path)


def status(path: PathLike) -> Status:
    """Use this for `epath.Path.stat`, which fails on a local file whose owner has no name."""
    if is_remote(path):
        remote = epath.Path(path).stat()
        return Status(remote.length, remote.mtime)
    local = os.stat(path)
    return Status(local.st_size, int(local.st_mtime))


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


def write_json(path: PathLike, value: Any) -> None:
    with atomic(path) as partial:
        partial.write_text(json.dumps(value, indent=2) + "\n")


def read_json(path: PathLike) -> Any:
    return json.loads(epath.Path(path).read_text())
