"""Five real data sets, each cut down to a folder that a user might have, and photos to test."""

import collections
import shutil
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bier_jax.data.sources import read_dataset

MOST_CLASSES = 63  # On each side. At 16 photos a class, a folder then holds about 1,000.
MOST_PHOTOS = 16
KNOWN_QUERIES = 4


class Folders(NamedTuple):
    """Folders of class folders."""

    given: Path  # All that a method may see.
    known: Path  # Further photos of the same classes.
    unknown: Path  # Photos of other classes.


def _by_class(labels, paths):
    classes = collections.defaultdict(list)
    for label, path in zip(labels, paths, strict=True):
        classes[str(label)].append(Path(path))
    return classes


def _published(layout):
    """A benchmark's classes, those of its training part first."""

    def read(root):
        records = read_dataset(layout, str(root)).records
        order = np.argsort(records.roles, kind="stable")
        return _by_class(records.labels[order], records.paths[order])

    return read


def _by_parent(root, pattern):
    paths = sorted(Path(root).glob(pattern))
    return _by_class([path.parent.name for path in paths], paths)


def _groceries(root):
    """In a random order, since by name the fruit would all be on one side."""
    classes = _by_parent(root, "[tv]*/**/*.jpg")
    return {name: classes[name] for name in np.random.default_rng(0).permutation(sorted(classes))}


SETS = {
    "cars": _published("cars"),
    "groceries": _groceries,
    "cows": lambda root: _by_parent(root, "*/*.jpg"),
    "omniglot": _published("omniglot"),
    "birds": lambda root: _by_parent(root, "images/*/*.jpg"),
}


def write_folders(name, root, out, photos):
    """The first half of the classes are given, with `photos` each. The tests are of one size."""
    folders = Folders(Path(out, f"given-{photos}"), Path(out, "known"), Path(out, "unknown"))
    classes, random = list(SETS[name](root).values()), np.random.default_rng(0)
    if len(classes) < 4:
        raise SystemExit(f"{root} does not hold the {name}.")
    first, second = np.array_split(np.arange(len(classes)), 2)
    for half in (first, second):
        for number in random.permutation(half)[:MOST_CLASSES]:
            paths = random.permutation(sorted(classes[number]))
            shares = {folders.unknown: paths[:MOST_PHOTOS]}
            if half is first:
                known, given = np.split(paths, [KNOWN_QUERIES])
                shares = {folders.known: known, folders.given: given[:photos]}
            for folder, chosen in shares.items():
                (folder / f"{number:04}").mkdir(parents=True, exist_ok=True)
                for place, path in enumerate(chosen):
                    shutil.copyfile(path, folder / f"{number:04}" / f"{place:02}{path.suffix}")
    return folders
