"""Which folders of a tree name parts, such as `train` and `test`, and not classes."""

import collections
import re
import unicodedata
from collections.abc import Collection
from typing import NamedTuple

from bier_jax.data.layouts.walk import Folders
from bier_jax.data.records import Role
from bier_jax.errors import UserError

ROLE_WORDS = {
    **dict.fromkeys(("train", "training"), Role.TRAIN),
    **dict.fromkeys(("validation", "valid", "val", "eval", "evaluation"), Role.VALIDATION),
    **dict.fromkeys(("test", "testing", "holdout"), Role.TEST),
    **dict.fromkeys(("query", "queries", "probe"), Role.QUERY),
    "gallery": Role.GALLERY,
}
_FILLER = "(?:data)?sets?|data|images?|imgs?|photos?|pictures?|files|split"
_ROLE_WORD = re.compile(f"({'|'.join(ROLE_WORDS)})(?:{_FILLER})?")
_SIDES = {Role.QUERY, Role.GALLERY}
# Parts that hold less of a tree's folders than this are one class's own affair.
_LEAST_SHARE_IN_PARTS = 0.25


class AmbiguousTree(UserError):
    """Folders that can be read in two ways, which give different labels."""


class Place(NamedTuple):
    """Where a folder of images lies."""

    part: Folders  # the way to its part's folder; empty if it is in none
    role: Role
    names: Folders  # the folders on the way to it that may name a class


def place_folders(holders: Collection[Folders]) -> dict[Folders, Place]:
    """The place of each folder of images. Where there are parts, those outside them have none."""
    levels = _part_levels(holders)
    places = {holder: place for holder in holders if (place := _place(holder, levels))}
    in_parts = {holder: place for holder, place in places.items() if place.role}
    if len(in_parts) < _LEAST_SHARE_IN_PARTS * len(places) or not in_parts:
        return {holder: Place((), Role.NONE, place.names) for holder, place in places.items()}

    # Parts may lie above the classes, or inside each, as in `chair/train`.
    splits: dict[Folders, dict[Folders, list[Folders]]] = collections.defaultdict(dict)
    for holder, place in in_parts.items():
        inner = holder[len(place.part) :]
        outer = place.names[: len(place.names) - len(inner)]
        splits[outer].setdefault(place.part, []).append(inner)
    for outer, parts in splits.items():
        for part, wrappers in _wrapper_depths(parts).items():
            for inner in parts[part]:
                names = (outer if len(splits) > 1 else ()) + inner[wrappers:]
                in_parts[part + inner] = in_parts[part + inner]._replace(names=names)
    return in_parts


def settled(role: Role) -> Role:
    """Training images have no side, and a side with no part is of the test part."""
    if role & Role.TRAIN:
        return Role.TRAIN
    return role | Role.TEST if role and not role & Role.VALIDATION else role


def folded(name: str) -> str:
    """The name without what people vary as they type it again: case, accents and spacing."""
    plain = re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFKD", name.strip().casefold()))
    spaced = re.sub(r"(?<=.)[\s_-]+(?=.)", " ", plain)
    return re.sub(r"(?<!\d) | (?!\d)", "", spaced)  # 1_23 is not 12_3.


def is_filler(name: str) -> bool:
    """Whether a folder's name, such as `images`, says nothing of a class."""
    return bool(re.fullmatch(f"(?:{_FILLER})+", folded(name)))


def part_named(name: str) -> Role:
    """The one part that a folder's name mentions, if any."""
    return _parse(name)[0]


def _parse(name: str) -> tuple[Role, str]:
    """The one part that a name mentions, if any, and its other words that mean something."""
    if not _ROLE_WORD.search(name.lower()):  # The usual case, kept quick.
        return Role.NONE, ""
    words = re.findall(r"[^\W\d_]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower())
    roles = {ROLE_WORDS[found[1]] for word in words if (found := _ROLE_WORD.fullmatch(word))}
    if len(roles) != 1:
        return Role.NONE, ""
    rest = (word for word in words if not (_ROLE_WORD.fullmatch(word) or is_filler(word)))
    return roles.pop(), " ".join(rest)


def _part_levels(holders: Collection[Folders]) -> dict[Folders, dict[str, Role]]:
    """The folders that hold parts, each with its parts' roles by name."""
    subfolders: dict[Folders, set[str]] = {}
    for holder in holders:
        for depth, name in enumerate(holder):
            subfolders.setdefault(holder[:depth], set()).add(name)
    levels: dict[Folders, dict[str, Role]] = {}
    outermost = []
    for parent in sorted(subfolders, key=len):
        contents = {name: subfolders.get((*parent, name), set()) for name in subfolders[parent]}
        if not any(parent[:depth] in levels for depth in range(len(parent))):
            outermost.append(parent)
        elif not all(part_named(name) in _SIDES for name in contents):  # Only sides divide a part.
            continue
        if roles := _name_parts(contents):
            levels[parent] = roles
    # Beside `chair/train` and `chair/test`, a lone `sofa/train` is a part too.
    known = {(len(at), name): role for at, roles in levels.items() for name, role in roles.items()}
    for parent in outermost:
        if all((len(parent), name) in known for name in subfolders[parent]):
            levels.setdefault(parent, {at: known[len(parent), at] for at in subfolders[parent]})
    return levels


def _name_parts(contents: dict[str, set[str]]) -> dict[str, Role]:
    """The roles of those folders, given with their subfolders' names, that are parts.

    One word proves nothing, as `train` beside `car` shows. Parts come in pairs.
    """
    families: dict[str, dict[str, Role]] = collections.defaultdict(dict)
    for name in sorted(contents):
        role, rest = _parse(name)
        if role:
            families[rest][name] = role
    if not families:
        return {}
    plain = families.pop("", {})
    # Parts are named alike, as `seg_train` and `seg_test` are, or by the bare word.
    choices = [plain]
    for family in families.values():
        choices.append({at: role for at, role in plain.items() if role not in family.values()})
        choices[-1].update(family)
    most = max(len(set(choice.values())) for choice in choices)
    parts, *rivals = (choice for choice in choices if len(set(choice.values())) == most)
    roles, nested = set(parts.values()), {name for name in contents if contents[name]}
    alike = any(len(set(family.values())) > 1 for family in (plain, *families.values()))
    if not (alike or (most > 1 and nested == set(parts))):
        return _parts_by_classes(choices, contents)
    if nested.intersection(parts):
        paired = _is_pair(roles) or len(plain) == len(contents)
    else:
        paired = _is_pair(roles) and len(contents) < 2 * sum(map(len, [parts, *rivals]))
    if paired and rivals and parts is not plain:
        raise AmbiguousTree(
            f"The parts may be {', '.join(parts)}, or else {', '.join(rivals[0])}. "
            "Keep one set in the folder, or list the images in a CSV manifest."
        )
    return parts if paired else {}


def _is_pair(roles: set[Role]) -> bool:
    return roles >= _SIDES or len(roles - _SIDES) > 1 or roles == {Role.TEST, Role.QUERY}


def _parts_by_classes(
    choices: list[dict[str, Role]], contents: dict[str, set[str]]
) -> dict[str, Role]:
    """Folders that are not named alike are parts if they alone hold the same classes."""
    named = {name: role for choice in choices for name, role in choice.items()}
    first = max(named, key=lambda name: len(contents[name]))
    classes = set(map(folded, contents[first]))
    shared = {name: len(classes & set(map(folded, contents[name]))) for name in sorted(contents)}
    alike = [name for name, count in shared.items() if count > 1]
    if set(alike) <= set(named) and _is_pair({named[name] for name in alike}):
        return {name: named[name] for name in alike}
    # Kinds such as `train` and `car` may share a few subfolders, but hardly this many.
    if twins := [name for name in alike if name != first and shared[name] > 2 * len(contents)]:
        raise AmbiguousTree(
            f"The folders {first} and {twins[0]} hold the same classes, but only one is named as "
            "a part. Name them train and test, or list the images in a CSV manifest."
        )
    return {}


def _place(holder: Folders, levels: dict[Folders, dict[str, Role]]) -> Place | None:
    part: Folders = ()
    role, names = Role.NONE, []
    for depth, name in enumerate(holder):
        if (roles := levels.get(holder[:depth])) is None:
            names.append(name)
            continue
        if name not in roles:
            return None
        part, role = holder[: depth + 1], role | roles[name]
        if role == Role.TEST and _SIDES.intersection(roles.values()) == {Role.QUERY}:
            role |= Role.GALLERY  # As re-identification data sets name their gallery.
    return Place(part, settled(role), tuple(names))


def _wrapper_depths(parts: dict[Folders, list[Folders]]) -> dict[Folders, int]:
    """How many folders in each part only wrap its classes, as unpacking an archive leaves them."""
    depths = dict.fromkeys(parts, 0)

    def names(part: Folders, further: int = 0) -> set[str]:
        depth = depths[part] + further
        return {inner[depth] for inner in parts[part] if len(inner) > depth}

    def is_wrapper(part: Folders, name: str, classes: set[str]) -> bool:
        inside = set(map(folded, names(part, 1)))
        empty_name = is_filler(name) or part_named(name) == part_named(part[-1])
        if folded(name) in classes:
            return empty_name and bool(inside & classes)
        return empty_name or bool(inside & classes)

    while True:
        tops = {part: names(part) for part in parts}
        lone = {part: min(found) for part, found in tops.items() if len(found) == 1}
        classes = {folded(name) for part in parts if part not in lone for name in tops[part]}
        if not (wrapped := [at for at, name in lone.items() if is_wrapper(at, name, classes)]):
            break
        for part in wrapped:
            depths[part] += 1
    unlike = not classes and len(set(map(folded, lone.values()))) > 1
    if unlike and len(set.intersection(*(names(part, 1) for part in lone))) > 1:
        raise AmbiguousTree(
            f"The subfolders of {' and '.join(f'{at[-1]}/{name}' for at, name in lone.items())} "
            "have the same names, and may or may not be the same classes. If they are, move them "
            "up into their parts. If not, list the images in a CSV manifest."
        )
    return depths
