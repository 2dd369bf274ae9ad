"""A user's folder of class folders."""

import collections
import logging
import statistics
from typing import Any

from bier_jax.data.layouts.parts import AmbiguousTree, Place, folded, is_filler, place_folders
from bier_jax.data.layouts.walk import Folders, Listing, common_start
from bier_jax.data.records import Records, Role, make_records

log = logging.getLogger(__name__)

_NAMES_IN_LOG = 10


def read_folder(listing: Listing) -> tuple[Records, dict[str, Any]]:
    """All the images with the classes and parts that their folders give, and notes on the rest.

    Images outside any class folder have no label.
    """
    counts = collections.Counter(listing.folders)
    places = place_folders(counts)
    sizes: collections.Counter[Folders] = collections.Counter()
    for holder, place in places.items():
        sizes[place.names] += counts[holder]
    classes = _classes(sizes)
    labels = {at: classes[place.names] for at, place in places.items() if place.names in classes}
    labels = _spelled_alike(labels, places)
    roles = {holder: int(place.role) for holder, place in places.items()}
    records = make_records(
        listing.paths,
        [labels.get(holder, "") for holder in listing.folders],
        roles=[roles.get(holder, 0) for holder in listing.folders],
    )
    notes: dict[str, Any] = {}
    if loose := sum(count for holder, count in counts.items() if holder not in labels):
        notes["images_outside_class_folders"] = loose
    used = {holder[:depth] for holder in labels for depth in range(len(holder) + 1)}
    unused = (
        next(holder[:depth] for depth in range(1, len(holder) + 1) if holder[:depth] not in used)
        for holder in counts
        if holder and holder not in used
    )
    if left_out := ["/".join(folders) for folders in dict.fromkeys(unused)]:
        notes["folders_left_out"] = left_out
    return records, notes


def log_unlabelled(records: Records, notes: dict[str, Any], fate: str) -> None:
    """Names the images and folders that belong to no class, and says what becomes of them."""
    if folders := notes.get("folders_left_out"):
        listed = ", ".join(folders[:_NAMES_IN_LOG]) + (", ..." * (len(folders) > _NAMES_IN_LOG))
        log.warning("Folders that hold no class of any part are %s: %s", fate, listed)
    if count := notes.get("images_outside_class_folders"):
        example = records.paths[records.labels == ""][0]
        log.warning("Images in no class folder are %s: %d, such as %s", fate, count, example)


def _classes(sizes: collections.Counter[Folders]) -> dict[Folders, str]:
    """The class of each folder of images: the first on the way to it that holds more than strays.

    So both `class/details/a.jpg` and `brand/model/a.jpg` work, and `brand/logo.png` has no class.
    """
    classes: dict[Folders, Folders] = {}
    pending, depth = [holder for holder in sizes if holder], 1
    while pending:
        below: dict[Folders, list[Folders]] = {holder[:depth]: [] for holder in pending}
        for holder in pending:
            if len(holder) > depth:
                below[holder[:depth]].append(holder)
        peers = collections.Counter(
            "images" if not inside else "both" if folder in sizes else "folders"
            for folder, inside in below.items()
        )
        pending, depth = [], depth + 1
        for folder, inside in below.items():
            if not inside or (
                folder in sizes and not _holds_strays(folder, inside, sizes, peers=peers)
            ):
                classes |= dict.fromkeys([folder, *inside], folder)
            else:
                pending += inside
    wrappers = len(common_start(folder[:-1] for folder in classes.values()))
    return {holder: "/".join(folder[wrappers:]) for holder, folder in classes.items()}


def _holds_strays(
    folder: Folders,
    inside: list[Folders],
    sizes: collections.Counter[Folders],
    *,
    peers: collections.Counter[str],
) -> bool:
    """Whether a folder's own images are strays among classes, and not a class with subfolders.

    `peers` counts the folders at its depth by what they hold. Where they agree, it is like them.
    """
    if all(is_filler(at[-1]) or at[-1] == folder[-1] for at in inside):
        return False
    own, others = sizes[folder], [sizes[holder] for holder in inside]
    if peers["folders"] > peers["images"] and peers["folders"] >= peers["both"]:
        return own < sum(others)
    if len(others) < 2 or (not peers["folders"] and peers["images"] >= peers["both"]):
        return False
    if peers.total() == 1:  # As a class, it would be the only one.
        return own < sum(others)
    return own * (1 if peers["folders"] else 2) < statistics.median(others)


def _spelled_alike(labels: dict[Folders, str], places: dict[Folders, Place]) -> dict[Folders, str]:
    """Gives a class one name, the training part's, where the parts spell or file it differently."""
    spellings: dict[str, dict[Role, set[str]]] = collections.defaultdict(dict)
    for holder, label in labels.items():
        if role := places[holder].role:
            spellings[folded(label)].setdefault(role, set()).add(label)
    _join_refiled(spellings)
    renamed: dict[str, str] = {}
    for by_role in spellings.values():
        names = set().union(*by_role.values())
        most = max(map(len, by_role.values()))
        if most == len(names):  # Side by side, as the letters `A` and `a` are, they are meant.
            continue
        if most > 1:
            raise AmbiguousTree(
                f"The classes {', '.join(map(repr, sorted(names)))} differ only in case, accents "
                "or spacing. Give each class the same name in every part."
            )
        renamed |= dict.fromkeys(names - by_role[min(by_role)], min(by_role[min(by_role)]))
    if renamed:
        example = "'{}' is read as '{}'".format(*min(renamed.items()))
        log.warning("The parts name %d classes differently: %s.", len(renamed), example)
    return {holder: renamed.get(label, label) for holder, label in labels.items()}


def _join_refiled(spellings: dict[str, dict[Role, set[str]]]) -> None:
    """`fruit/kiwi` in one part is `fruit/green/kiwi` in another, if there is no other kiwi."""
    namesakes = collections.defaultdict(list)
    for key in spellings:
        namesakes[key.rpartition("/")[2]].append(key)
    for keys in namesakes.values():
        if len(keys) == 2:
            short, long = sorted(keys, key=len)
            apart = spellings[short].keys().isdisjoint(spellings[long])
            if apart and set(short.split("/")) < set(long.split("/")):
                spellings[short] |= spellings.pop(long)
