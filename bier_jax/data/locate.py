"""Finding a data set's folder, and the files that its annotations name."""

import functools
import itertools
import os
import unicodedata
from collections.abc import Iterable
from pathlib import Path

from bier_jax.errors import UserError

_SEARCH_DEPTH = 3
# A folder with more entries than this holds images or classes, not unpacked archives.
_ENTRIES_SEARCHED = 100


def find_file(root: Path, *names: str) -> Path | None:
    """The shallowest of `names` in or a little below `root`, as archives add a folder or two."""
    folders = [root]
    for _ in range(_SEARCH_DEPTH + 1):
        for folder, name in itertools.product(folders, names):
            if os.path.exists(folder / name):
                return folder / name
        folders = [child for folder in folders for child in _subfolders(folder)]
    return None


def require_file(root: Path, *names: str, mend: str) -> Path:
    found = find_file(root, *names)
    if found is None:
        raise UserError(f"There is no {names[0]} in or below {root}. {mend}")
    return found


def is_litter(name: str) -> bool:
    """Whether a file or folder is hidden, or left by an archiver, a NAS or Windows."""
    return name.startswith(".") or name in ("__MACOSX", "@eaDir", "$RECYCLE.BIN", "#recycle")


def locate_images(folder: Path, names: Iterable[str], *, listed_in: object, mend: str) -> list[str]:
    """The paths of `names` under `folder`; an error if any is not there.

    Names written on Windows or macOS may differ from the disk's in slashes, in letter case and in
    how accents are composed.
    """
    listing = functools.cache(_listing)

    def on_disk(path: str) -> str | None:
        if not path or os.path.lexists(path):
            return path
        parent, name = os.path.split(path)
        real_parent = on_disk(parent) if parent != path else None
        real_name = None if real_parent is None else listing(real_parent).get(_folded(name))
        return None if real_name is None else os.path.join(real_parent or "", real_name)

    paths, missing = [], []
    for name in names:
        path = os.path.normpath(os.path.join(folder, name.replace("\\", "/")))
        if found := on_disk(path):
            paths.append(found)
        else:
            missing.append(path)
    if missing:
        raise UserError(
            f"{len(missing):,} of the {len(paths) + len(missing):,} images that {listed_in} names "
            f"are not there, such as {missing[0]}. {mend}"
        )
    return paths


def _subfolders(folder: Path) -> list[Path]:
    try:
        with os.scandir(folder) as scan:
            entries = list(itertools.islice(scan, _ENTRIES_SEARCHED + 1))
    except OSError:
        return []
    if len(entries) > _ENTRIES_SEARCHED:
        return []
    return sorted(Path(entry) for entry in entries if entry.is_dir() and not is_litter(entry.name))


def _listing(folder: str) -> dict[str, str | None]:
    """Real names by folded name; None where two files fold alike."""
    listing: dict[str, str | None] = {}
    for name in os.listdir(folder or ".") if os.path.isdir(folder or ".") else ():
        listing[_folded(name)] = None if _folded(name) in listing else name
    return listing


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()
