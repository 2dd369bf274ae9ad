"""Identical files, and what each kind does to a score."""

import collections
import dataclasses
import hashlib
import logging
from typing import Any

import numpy as np

from bier_jax.data.records import Dataset, Records, Role
from bier_jax.data.survey import Survey
from bier_jax.data.tasks import first_in_group
from bier_jax.data.vectors import Vectors

log = logging.getLogger(__name__)

_EXAMPLES = 10
_MEANINGS = {
    "under_two_labels": "have more than one label, which is label noise",
    "within_a_scored_class": "lie within a scored class",
    "across_query_and_gallery": "are both query and gallery",
    "across_training_and_scored": "are both trained on and scored",
    "within_a_training_class": "repeat within a training class",
}


def content_keys(records: Records, survey: Survey) -> np.ndarray:
    """A uint64 for each record, the same for those with the same bytes and the same box."""
    keys = survey.digests[:, :8].copy().view("<u8").ravel()
    for row in range(0 if records.boxes is None else len(records)):
        if box := records.box(row):
            keys[row] ^= np.frombuffer(hashlib.sha256(repr(box).encode()).digest(), "<u8")[0]
    return keys


def content_groups(records: Records, survey: Survey) -> np.ndarray:
    """For each record, the index of the first one with its content."""
    keys = content_keys(records, survey)
    _, first, inverse = np.unique(keys, return_index=True, return_inverse=True)
    return first[inverse]


def units_of(records: Records, copies: np.ndarray) -> np.ndarray:
    """Numbers the sets of images that stay on one side: identical files, and a class's group."""
    if records.groups is None:
        return copies
    from scipy import sparse  # Slow to import.

    count = len(records)
    linked = np.concatenate([copies, first_in_group(records.labels, records.groups)])
    edges = np.tile(np.arange(count), 2), linked
    graph = sparse.coo_array((np.ones(2 * count), edges), shape=(count, count))
    return sparse.csgraph.connected_components(graph, directed=False)[1]


def copies_grouped(records: Records, keys: np.ndarray) -> Records:
    """The records with a class's images of equal `keys` in one group, so that none finds a copy."""
    contents = keys.astype(str)
    copies = first_in_group(records.labels, contents)
    if (copies == np.arange(len(records)))[records.labels != ""].all():
        return records
    units = units_of(records, copies)
    # A name must hold in other files too: the user's if there is one, and else the content's.
    names = {unit: contents[row] for row, unit in enumerate(units) if copies[row] != row}
    if records.groups is not None:
        names |= {unit: name for unit, name in zip(units, records.groups, strict=True) if name}
    return dataclasses.replace(records, groups=np.array([names.get(unit, "") for unit in units]))


def scored_records(dataset: Dataset, survey: Survey) -> Records:
    """The records as they are scored. A benchmark keeps its protocol, and vectors may tie."""
    records = dataset.records
    if dataset.notes.get("benchmark") or isinstance(records.archive, Vectors):
        return records
    return copies_grouped(records, content_keys(records, survey))


def report_identical(records: Records, groups: np.ndarray, roles: np.ndarray) -> dict[str, Any]:
    """Counts the groups of identical files among those with a role, in all and by kind."""
    used = np.flatnonzero(roles)
    members = collections.defaultdict(list)
    for index in used[np.bincount(groups[used])[groups[used]] > 1].tolist():
        members[groups[index]].append(index)
    by_kind = collections.defaultdict(list)
    for indices in members.values():
        for kind in _kinds(records.labels[indices].tolist(), roles[indices].tolist()):
            by_kind[kind].append(records.paths[indices[:_EXAMPLES]].tolist())
    report: dict[str, Any] = {"groups": len(members)}
    for kind, meaning in _MEANINGS.items():
        if found := by_kind[kind]:
            report[kind] = {"groups": len(found), "examples": found[:_EXAMPLES]}
            example = " = ".join(found[0][:2])
            log.warning("%d groups of identical files %s: %s", len(found), meaning, example)
    return report


def _kinds(labels: list[str], roles: list[int]) -> set[str]:
    kinds = set()
    if len(set(labels)) > 1:
        kinds.add("under_two_labels")
    if len({role & Role.TRAIN for role in roles}) > 1:
        kinds.add("across_training_and_scored")
    sides = collections.defaultdict(list)
    for label, role in zip(labels, roles, strict=True):
        part = role & (Role.TRAIN | Role.VALIDATION | Role.TEST)
        sides[label, part].append(role & (Role.QUERY | Role.GALLERY))
    for (_, part), found in sides.items():
        if len(found) < 2:
            continue
        if part == Role.TRAIN:
            kinds.add("within_a_training_class")
        elif Role.QUERY in found and Role.GALLERY in found:
            kinds.add("across_query_and_gallery")
        else:
            kinds.add("within_a_scored_class")
    return kinds
