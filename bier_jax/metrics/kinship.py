"""Which rows must not find each other: those of one class that show one image or share a group.

Rows are numbered through the queries and then the gallery, if there is one.
"""

import functools
import os
import re
from collections.abc import Hashable, Iterable, Sequence

import numpy as np

from bier_jax.metrics.embeddings import Embeddings
from bier_jax.metrics.inputs import first_copies, normalised
from bier_jax.metrics.labels import as_names, is_missing, joined
from bier_jax.metrics.neighbours import nearest

_SAMPLE = 64
_SAME_PICTURE_COSINE = 0.999
_UPWARDS = re.compile(r"^(\.\./)+")


def kinship(sides: Sequence[Embeddings], classes: np.ndarray) -> np.ndarray:
    """For each row, the first of its class that it is tied to by images and groups."""
    ties = []
    paths = [_names(side, "paths") for side in sides]
    has_paths = not any(is_missing(names).all() for names in paths)
    if has_paths and (len(sides) == 2 or _may_repeat(paths[0], classes)):
        ties.append(_images_by_path(sides, paths))
    # Vectors that came without paths are named by their rows, which differ from file to file.
    if len(sides) == 2 and (not has_paths or any(map(_are_numbers, paths))):
        ties.append(_images_by_vector(sides, classes))
    if any(side.groups is not None for side in sides):
        groups = joined([_names(side, "groups") for side in sides])
        ties.append(_first_rows(groups.tolist(), known=~is_missing(groups)))
    ties = [_within_class(tie, classes) for tie in ties]

    # An image that has a group on one side alone brings that group to the other.
    kin, before = np.arange(len(classes)), np.empty(0, int)
    while not np.array_equal(kin, before):
        before = kin
        for tie in ties:
            first = np.full_like(kin, len(kin))
            np.minimum.at(first, tie, kin)
            kin = first[tie]
    return kin


def _names(side: Embeddings, field: str) -> np.ndarray:
    values, count = getattr(side, field), len(side.vectors)
    return np.full(count, "") if values is None else as_names(values, count, field)


def _are_numbers(paths: np.ndarray) -> bool:
    return all(str(path).isdecimal() for path in paths)


def _may_repeat(paths: np.ndarray, classes: np.ndarray) -> bool:
    """Whether a class holds a file name twice. Seeing that is far quicker than spelling paths."""
    files = [hash(path.rpartition(os.sep)[2]) for path in paths.astype(str, copy=False).tolist()]
    return not np.diff(np.sort(np.array(files) + classes)).all()


def _first_rows(keys: Iterable[Hashable], known: np.ndarray) -> np.ndarray:
    seen: dict[Hashable, int] = {}
    first = [seen.setdefault(key, row) for row, key in enumerate(keys)]
    return np.where(known, first, np.arange(len(known)))


def _within_class(numbers: np.ndarray, classes: np.ndarray) -> np.ndarray:
    return np.unique(numbers * len(classes) + classes, return_inverse=True)[1]


def _images_by_path(sides: Sequence[Embeddings], paths: Sequence[np.ndarray]) -> np.ndarray:
    """Rows with one path and box show one image. Where a path cannot prove it, vectors decide."""
    places = list(map(_places, sides, paths))
    names = places[0] if len(sides) == 1 else _spelt_alike(*places)
    boxes = [
        np.full((len(side.vectors), 4), np.nan) if side.boxes is None else side.boxes
        for side in sides
    ]
    box_bytes = np.nan_to_num(np.concatenate(boxes, dtype=np.float32), nan=-1).view("V16")
    known = np.concatenate([~is_missing(part) for part in paths])
    images = _first_rows(zip(names, box_bytes.ravel().tolist(), strict=True), known)
    repeats = np.flatnonzero(images != np.arange(len(images)))
    if len(sides) == 1:
        # A file that records no boxes may still hold several crops of one photo.
        proven = sides[0].boxes is not None or sides[0].paths_folder is not None
    else:
        # Two data sets may share relative names.
        proven = all(os.path.isabs(names[row]) for row in repeats) or _find_namesakes(sides, images)
    if len(repeats) and not proven:
        vectors = np.concatenate([side.vectors for side in sides])
        later, first = (normalised(vectors, "vectors", rows=r) for r in (repeats, images[repeats]))
        others = repeats[np.vecdot(later, first) < _SAME_PICTURE_COSINE]
        images[others] = others
    return images


def _places(side: Embeddings, paths: np.ndarray) -> list[str]:
    """The paths in their plainest spelling: absolute if the files are still where they were."""
    names, folder = list(map(str, paths.tolist())), side.paths_folder
    relative = next((name for name in names if not os.path.isabs(name)), None)
    if folder and relative and os.path.exists(os.path.join(folder, relative)):
        names = [os.path.join(folder, name) for name in names]
    return list(map(os.path.normpath, names))


def _spelt_alike(queries: list[str], gallery: list[str]) -> list[str]:
    """Follows links, and cuts a path that ends in a relative path of the other side to that."""
    real_folder = functools.cache(os.path.realpath)

    def spelt(name: str, tails: set[str]) -> str:
        tail = name
        while tails and (tail := tail.partition("/")[2]):
            if tail in tails:
                return tail
        if not os.path.isabs(name):
            return name
        folder, _, file = name.rpartition("/")
        return os.path.realpath(name) if os.path.islink(name) else f"{real_folder(folder)}/{file}"

    # Where "../" leads from an unknown folder is unknown too.
    queries, gallery = ([_UPWARDS.sub("", name) for name in side] for side in (queries, gallery))
    names = []
    for own, other in ((queries, gallery), (gallery, queries)):
        tails = {name for name in set(other) - set(own) if not os.path.isabs(name)}
        names += [spelt(name, tails) for name in own]
    return names


def _find_namesakes(sides: Sequence[Embeddings], images: np.ndarray) -> bool:
    """Whether three in four queries with a namesake in the gallery are nearest to it."""
    queries, gallery = sides
    of_queries, of_gallery = np.split(images, [len(queries.vectors)])
    named = np.flatnonzero(np.isin(of_queries, of_gallery))
    if not len(named):
        return False
    sample = named[:: max(1, len(named) // _SAMPLE)]
    _, found = nearest(normalised(queries.vectors, "embeddings", rows=sample), gallery.vectors, 1)
    return bool(np.mean(of_gallery[found[:, 0]] == of_queries[sample]) > 0.75)


def _images_by_vector(sides: Sequence[Embeddings], classes: np.ndarray) -> np.ndarray:
    """A query is one gallery row of its class with the same vector, unless that may be chance."""
    count = len(sides[0].vectors)
    with np.errstate(over="ignore"):
        vectors = np.concatenate([side.vectors for side in sides], dtype=np.float32)
    vectors = np.ascontiguousarray(vectors)
    of_queries, of_gallery = np.split(_within_class(first_copies(vectors), classes), [count])
    copies = np.bincount(of_gallery, minlength=len(classes))
    has_twin, images = copies[of_queries] > 0, np.arange(len(classes))

    values = vectors[count :: max(1, len(of_gallery) // _SAMPLE), :4]
    values = values[values != 0]
    if 2 * len(np.unique(values)) <= len(values) or not len(values):
        # Codes and collapsed vectors coincide by chance, as often as the gallery's own rows do.
        has_company = np.bincount(classes[count:], minlength=len(classes))[classes] > 1
        twins, repeats = has_twin[has_company[:count]], copies[of_gallery][has_company[count:]] > 1
        by_chance = len(twins) * repeats.sum() / max(len(repeats), 1)
        none_is_new = has_twin.all() and len(twins) - by_chance >= 4
        if not (none_is_new or twins.sum() > 2 * by_chance + max(4, len(twins) / 10)):
            return images
    twin = np.empty_like(images)
    twin[of_gallery] = images[count:]
    images[:count][has_twin] = twin[of_queries[has_twin]]
    return images
