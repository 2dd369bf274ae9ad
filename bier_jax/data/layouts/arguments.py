"""Files, folders and manifests named together, by hand or by a shell's glob."""

import collections
import dataclasses
import logging
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from bier_jax.data.layouts.columns import read_table
from bier_jax.data.layouts.folder import log_unlabelled, read_folder
from bier_jax.data.layouts.manifest import MANIFEST_SUFFIXES, read_manifest
from bier_jax.data.layouts.parts import AmbiguousTree
from bier_jax.data.layouts.walk import IMAGE_SUFFIXES, Folders, Listing, composed
from bier_jax.data.locate import is_litter
from bier_jax.data.records import Records, concatenate, make_records
from bier_jax.data.tables import refuse_other_table
from bier_jax.errors import UserError

log = logging.getLogger(__name__)


def read_arguments(paths: Sequence[str]) -> Records:
    """The images in these paths, in their order, each once.

    What a glob gives is read as the folder that it came from, so the labels are the same.
    """
    if len(paths) == 1 and os.path.isfile(paths[0]):
        if _is_table(paths[0]):
            return read_manifest(Path(paths[0]), need_labels=False)[0]
        refuse_other_table(Path(paths[0]))
        return make_records(paths)
    places = {path: Path(os.path.abspath(path)) for path in paths}
    folders = {place for place in places.values() if place.is_dir()}
    tables = [path for path in places if _is_table(path)]
    # `photos/**` names each folder, and then all that is in it.
    pictures = {
        path: place
        for path, place in places.items()
        if not _is_table(path) and folders.isdisjoint(place.parents)
    }
    found: list[Records] = []
    origins: list[str] = []  # for each image, the path that led to it
    other_files: list[str] = []
    for root, members in _trees(pictures, folders):
        listing = Listing(other_files=other_files)
        for path in members:
            origins += [path] * _add(listing, path, places[path].parts[len(root.parts) :])
        lone_file = len(members) == 1 and root not in folders
        found.append(make_records(listing.paths) if lone_file else _labelled(listing, root))
    has_pictures, named = bool(origins), set(places.values())
    for path in tables:
        if has_pictures and _came_along(places[path], named):
            other_files.append(path)
        else:
            found.append(read_manifest(Path(path), need_labels=False)[0])
            origins += [path] * len(found[-1])
    Listing(other_files=other_files).report()
    if not origins:
        for path in filter(os.path.isfile, paths):
            refuse_other_table(Path(path))
        raise UserError(f"There are no images in or below {', '.join(paths[:3])}. Check the path.")
    if len(paths) == 1:
        return found[0]
    records, ranks = concatenate(found), {path: rank for rank, path in enumerate(places)}
    first: dict[object, int] = {}
    for index in sorted(range(len(records)), key=lambda index: ranks[origins[index]]):
        first.setdefault((os.path.abspath(records.paths[index]), records.box(index)), index)
    return records.take(list(first.values()))


def _is_table(path: str) -> bool:
    return path.lower().endswith(MANIFEST_SUFFIXES) and os.path.isfile(path)


def _came_along(table: Path, named: set[Path]) -> bool:
    """Whether a file beside images was swept up by a glob, and not named as a manifest."""
    if table.suffix.lower() == ".txt" and not _lists_images(table):
        return True
    return all(at in named or is_litter(at.name) for at in table.parent.iterdir())


def _lists_images(text_file: Path) -> bool:
    try:
        _, rows = read_table(text_file)
    except UserError:
        return False
    return any(cell.lower().endswith(IMAGE_SUFFIXES) for _, cells in rows[:1] for cell in cells)


def _trees(places: dict[str, Path], folders: set[Path]) -> list[tuple[Path, list[str]]]:
    """One root for all the paths if a glob may have given them, else one for each."""
    holders = [place if place in folders else place.parent for place in places.values()]
    depths = {len(place.parts) for place in places.values()}
    one_drive = len({place.anchor for place in holders}) == 1
    if one_drive and (len(depths) == 1 or not folders):
        root = Path(os.path.commonpath(set(holders)))
        if root != root.parent:
            return [(root, list(places))]
    return [(root, [path]) for root, path in zip(holders, places, strict=True)]


def _add(listing: Listing, path: str, way: Folders) -> int:
    """Adds the images at `path`, to which `way` leads from the root, and returns how many."""
    names, before = tuple(map(composed, way)), len(listing.paths)
    # A glob leaves out hidden names, so those were typed.
    if any(is_litter(name) and not name.startswith(".") for name in names):
        return 0
    if os.path.isdir(path):
        listing.add_folder(path, names)
    else:
        listing.add_file(path, names[:-1])
    return len(listing.paths) - before


def _labelled(listing: Listing, root: Path) -> Records:
    try:
        records, notes = read_folder(listing)
    except AmbiguousTree as error:
        log.warning("The images get no labels. %s", error)
        return make_records(listing.paths)
    sizes = collections.Counter(records.labels.tolist())
    loose = sizes.pop("", 0)
    if len(sizes) <= 1 and loose >= sizes.total():  # The root is itself one class's folder.
        return dataclasses.replace(records, labels=np.full(len(records), composed(root.name)))
    log_unlabelled(records, notes, fate="given no label")
    return records
