"""Files, folders and manifests named together, by hand or by a shell's glob."""

import collections
import dataclasses
import glob
import logging
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from bier_jax.data.layouts.columns import read_table
from bier_jax.data.layouts.folder import log_unlabelled, read_folder
from bier_jax.data.layouts.manifest import MANIFEST_SUFFIXES, read_manifest
from bier_jax.data.layouts.parts import AmbiguousTree, is_filler, part_named
from bier_jax.data.layouts.walk import IMAGE_SUFFIXES, Folders, Listing, common_start, composed
from bier_jax.data.locate import is_litter
from bier_jax.data.records import Records, concatenate, make_records
from bier_jax.data.tables import refuse_other_table
from bier_jax.errors import UserError

log = logging.getLogger(__name__)


def read_arguments(paths: Sequence[str]) -> Records:
    """The images in these paths, in their order, each once.

    What a glob gives is read as the folder that it came from, so the labels are the same.
    """
    return read_with_origins(paths)[0]


def read_with_origins(paths: Sequence[str]) -> tuple[Records, list[str]]:
    """`read_arguments`, and for each image the path that led to it."""
    if len(paths) == 1 and os.path.isfile(paths[0]):
        if is_table(paths[0]):
            records = read_manifest(Path(paths[0]), need_labels=False)[0]
            return records, [paths[0]] * len(records)
        refuse_other_table(Path(paths[0]))
        return make_records(paths), [paths[0]]
    places = {path: tuple(os.path.abspath(path).split(os.sep)) for path in paths}
    folders = {place for path, place in places.items() if os.path.isdir(path)}
    tables = [path for path in places if is_table(path)]
    # `photos/**` names each folder, and then all that is in it.
    pictures = {
        path: place
        for path, place in places.items()
        if not is_table(path) and folders.isdisjoint(place[:depth] for depth in range(len(place)))
    }
    found: list[Records] = []
    origins: list[str] = []
    other_files: list[str] = []
    for root, members in _trees(pictures, folders.intersection(pictures.values())):
        listing = Listing(other_files=other_files)
        for path in members:
            place = places[path]
            origins += [path] * _add(listing, path, place[len(root) :], place in folders)
        lone_file = len(members) == 1 and root not in folders
        found.append(make_records(listing.paths) if lone_file else _labelled(listing, root[-1]))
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
        return found[0], origins
    spread = collections.Counter(label for part in found for label in set(part.labels.tolist()))
    if joined := [label for label, count in spread.items() if label and count > 1]:
        log.warning("Classes of one name in different paths are joined, such as '%s'.", min(joined))
    records, ranks = concatenate(found), {path: rank for rank, path in enumerate(places)}
    first: dict[object, int] = {}
    for index in sorted(range(len(records)), key=lambda index: ranks[origins[index]]):
        first.setdefault((os.path.abspath(records.paths[index]), records.box(index)), index)
    return records.take(list(first.values())), [origins[index] for index in first.values()]


def is_table(path: str) -> bool:
    return path.lower().endswith(MANIFEST_SUFFIXES) and os.path.isfile(path)


def _came_along(place: Folders, named: set[Folders]) -> bool:
    """Whether a file beside images was swept up by a glob, and not named as a manifest."""
    table = Path(os.sep.join(place))
    if table.suffix.lower() == ".txt" and not _lists_images(table):
        return True
    return all((*place[:-1], name) in named or is_litter(name) for name in os.listdir(table.parent))


def _lists_images(text_file: Path) -> bool:
    try:
        _, rows = read_table(text_file)
    except UserError:
        return False
    return any(cell.lower().endswith(IMAGE_SUFFIXES) for _, cells in rows[:1] for cell in cells)


def _trees(places: dict[str, Folders], folders: set[Folders]) -> list[tuple[Folders, list[str]]]:
    """One root for all the paths if a glob may have given them, else one for each."""
    holders = {path: place if place in folders else place[:-1] for path, place in places.items()}
    root = common_start(set(holders.values()))
    one_depth = len(set(map(len, places.values()))) == 1
    if len(root) > 1 and (not folders or (one_depth and not _are_picked_trees(root, folders))):
        return [(root, list(places))]
    return [(holder, [path]) for path, holder in holders.items()]


def _are_picked_trees(root: Folders, folders: set[Folders]) -> bool:
    """Whether these are folders of class folders, as `shop street` are, picked from among others.

    A glob names all the folders at its depth, and parts belong together however they are named.
    """

    def subfolders(folder: Folders, depth: int) -> list[Folders]:
        found = glob.glob("*/" * depth, root_dir=os.sep.join(folder))
        return [way for at in found if not any(map(is_litter, way := Path(at).parts))]

    ways = {folder[len(root) :] for folder in folders}
    return (
        len({role for way in ways for name in way if (role := part_named(name))}) < 2
        and not ways.issuperset(subfolders(root, min(map(len, ways))))
        and any(len(subfolders(folder, 1)) > 1 for folder in folders)
    )


def _add(listing: Listing, path: str, way: Folders, is_folder: bool) -> int:
    """Adds the images at `path`, to which `way` leads from the root, and returns how many."""
    names, before = tuple(map(composed, way)), len(listing.paths)
    # A glob leaves out hidden names, so those were typed.
    if any(is_litter(name) and not name.startswith(".") for name in names):
        return 0
    if is_folder:
        listing.add_folder(path, names)
    else:
        listing.add_file(path, names[:-1])
    return len(listing.paths) - before


def _labelled(listing: Listing, root_name: str) -> Records:
    try:
        records, notes = read_folder(listing)
    except AmbiguousTree as error:
        log.warning("The images get no labels. %s", error)
        return make_records(listing.paths)
    sizes = collections.Counter(records.labels.tolist())
    loose = sizes.pop("", 0)
    if len(sizes) <= 1 and loose >= sizes.total() and not records.roles.any():
        # The root is itself one class's folder, unless it is only called `photos` or the like.
        label = "" if is_filler(root_name) else composed(root_name)
        return dataclasses.replace(records, labels=np.full(len(records), label))
    log_unlabelled(records, notes, fate="given no label")
    return records
