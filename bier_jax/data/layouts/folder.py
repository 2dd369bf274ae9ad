"""A user's folder of class folders."""

import os
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from bier_jax.data.layouts.manifest import ROLE_WORDS
from bier_jax.data.locate import is_litter
from bier_jax.data.records import Records, Role, make_records
from bier_jax.errors import UserError

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".webp", ".tif", ".tiff", ".bmp", ".gif"),
    *(".pbm", ".pgm", ".ppm", ".pnm", ".jp2", ".avif", ".heic", ".heif"),
)

Folders = tuple[str, ...]


def walk_images(
    folder: str | Path, parents: Folders = (), ancestors: frozenset[str] = frozenset()
) -> Iterator[tuple[str, Folders]]:
    """Each image below `folder`, sorted, with the names of the folders that lead to it."""
    real = os.path.realpath(folder)
    if real in ancestors:  # A link back up the tree.
        return
    try:
        with os.scandir(folder) as scan:
            entries = sorted((_composed(entry.name), entry.path, entry.is_dir()) for entry in scan)
    except OSError as error:
        raise UserError(f"The folder {folder} cannot be read: {error.strerror}.") from error
    for name, path, is_folder in entries:
        if is_litter(name):
            continue
        if is_folder:
            yield from walk_images(path, (*parents, name), ancestors | {real})
        elif name.lower().endswith(IMAGE_SUFFIXES):
            yield path, parents


def read_folder(root: Path) -> Records:
    """All images below `root`. Those outside any class folder have no label.

    An image's class is the first folder on the way to it that holds images itself, so both
    `class/extra/a.jpg` and `brand/model/a.jpg` work. Top folders that are all named like `train`
    and `test` give roles.
    """
    images = list(walk_images(root))
    if not images:
        raise UserError(f"There are no images in or below {root}. Check the path.")
    holders = {parents for _, parents in images}
    start, has_roles = _role_level({parents for parents in holders if parents})
    start += has_roles
    classes = {}
    for parents in holders:
        depths = range(start + 1, len(parents) + 1)
        end = next((depth for depth in depths if parents[:depth] in holders), 0)
        role = ROLE_WORDS[parents[start - 1].lower()] if has_roles and parents else Role.NONE
        if role and not role & (Role.TRAIN | Role.VALIDATION):
            role |= Role.TEST
        classes[parents] = ("/".join(parents[start:end]), role)
    return make_records(
        [path for path, _ in images],
        [classes[parents][0] for _, parents in images],
        roles=[classes[parents][1] for _, parents in images],
    )


def _role_level(holders: set[Folders]) -> tuple[int, bool]:
    """How many folders only wrap the rest, and whether those below them name roles."""
    depth = 0
    while holders:
        names = {parents[depth] for parents in holders}
        nested = [len(parents) > depth + 1 for parents in holders]
        if len(names) > 1:
            return depth, any(nested) and all(name.lower() in ROLE_WORDS for name in names)
        if not all(nested):
            break
        depth += 1
    return depth, False


def _composed(name: str) -> str:
    """macOS decomposes accents; order and labels should not depend on that."""
    return unicodedata.normalize("NFC", name)
