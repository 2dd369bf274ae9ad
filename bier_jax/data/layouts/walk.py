"""Finding the images below a folder, and counting what else is there."""

import collections
import dataclasses
import itertools
import logging
import os
import re
import unicodedata
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from bier_jax.data.locate import is_litter
from bier_jax.errors import UserError

log = logging.getLogger(__name__)

Folders = tuple[str, ...]

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".webp", ".tif", ".tiff", ".bmp", ".gif"),
    *(".pbm", ".pgm", ".ppm", ".pnm", ".jp2", ".avif", ".heic", ".heif", ".hif"),
)
_NEVER_OPENED = (
    # Annotations, of which there may be one for each image.
    *(".txt", ".json", ".xml", ".csv", ".xmp", ".npy", ".mat"),
    # These start as images do, but are raw sensor data or spare copies of the photo beside them.
    *(".dng", ".cr2", ".nef", ".nrw", ".arw", ".pef", ".srw", ".thm"),
    *(".bak", "~", ".orig", "_original", ".tmp", ".part", ".crdownload"),
)
_IMAGE_START = re.compile(
    rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|RIFF....WEBP|II[*+]\0|MM\0[*+]|BM....\0{4}|P[1-6]\s+[\d#]"
    rb"|\0\0\0\x0cjP  |....ftyp(hei[cxms]|hev[cx]|m[is]f1|avi[fs])",
    re.DOTALL,
)


@dataclasses.dataclass
class Listing:
    """Images, each with the names of the folders that lead to it, and what was passed over."""

    paths: list[str] = dataclasses.field(default_factory=list)
    folders: list[Folders] = dataclasses.field(default_factory=list)
    other_files: list[str] = dataclasses.field(default_factory=list)
    unreadable: dict[str, str | None] = dataclasses.field(default_factory=dict)  # with the cause

    def add_file(self, path: str, folders: Folders) -> None:
        if is_image(path):
            self.paths.append(path)
            self.folders.append(folders)
        else:
            self.other_files.append(path)

    def add_folder(self, path: str, folders: Folders, above: frozenset[str] = frozenset()) -> None:
        """Adds everything below `path`, sorted. `above` holds the real paths that led to it."""
        real = os.path.realpath(path)
        if real in above:  # A link back up the tree.
            return
        try:
            with os.scandir(path) as scan:
                entries = sorted((composed(at.name), at.path, _is_folder(at)) for at in scan)
        except OSError as error:
            log.warning("Skipping the folder %s, which cannot be read: %s.", path, error.strerror)
            self.unreadable["/".join(folders)] = error.strerror
            return
        for name, child, is_folder in entries:
            if is_litter(name):
                continue
            if is_folder:
                self.add_folder(child, (*folders, name), above | {real})
            else:
                self.add_file(child, folders)

    def report(self) -> dict[str, Any]:
        """Logs the files that are not images, and returns notes on all that was passed over."""
        suffixes = (os.path.splitext(path)[1].lower() or "no suffix" for path in self.other_files)
        counts = dict(collections.Counter(suffixes).most_common())
        if counts:
            listed = ", ".join(f"{count:,} {suffix}" for suffix, count in list(counts.items())[:10])
            log.warning("Passing over files that are not images: %s.", listed)
        notes = {"other_files": counts, "unreadable_folders": list(self.unreadable)}
        return {key: note for key, note in notes.items() if note}


def walk_images(folder: str | Path) -> Listing:
    listing = Listing()
    listing.add_folder(os.fspath(folder), ())
    if "" in listing.unreadable:
        raise UserError(f"The folder {folder} cannot be read: {listing.unreadable['']}.")
    return listing


def has_images(folder: str) -> bool:
    """Whether there is any image below `folder`. It stops at the first."""
    visited = set()
    for parent, subfolders, names in os.walk(folder, followlinks=True):
        if any(not is_litter(name) and is_image(os.path.join(parent, name)) for name in names):
            return True
        is_new = (real := os.path.realpath(parent)) not in visited
        visited.add(real)
        subfolders[:] = [name for name in subfolders if is_new and not is_litter(name)]
    return False


def is_image(path: str) -> bool:
    """Whether the file is named as an image, be it broken, or else starts as one."""
    name = path.lower()
    if name.endswith(IMAGE_SUFFIXES):
        return True
    if name.endswith(_NEVER_OPENED) or not os.path.isfile(path):  # Opening a pipe would hang.
        return False
    try:
        with open(path, "rb", buffering=0) as file:
            return bool(_IMAGE_START.match(file.read(16)))
    except OSError:
        return False


def common_start(ways: Iterable[Folders]) -> Folders:
    """The folders that all these ways begin with."""
    levels = map(set, zip(*ways, strict=False))
    return tuple(names.pop() for names in itertools.takewhile(lambda at: len(at) == 1, levels))


def composed(name: str) -> str:
    """macOS decomposes accents; order and labels should not depend on that."""
    return unicodedata.normalize("NFC", name)


def _is_folder(entry: os.DirEntry[str]) -> bool:
    # A link that cannot be followed must not cost the folder that holds it.
    return os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()
