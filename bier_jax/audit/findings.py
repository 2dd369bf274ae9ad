"""What an audit finds in all of a run's data, as JSON values and as a table."""

import csv
import dataclasses
import functools
import io
import os
from collections.abc import Mapping
from typing import Any

import numpy as np
from scipy import sparse

from bier_jax.audit.copies import Copies, find_copies
from bier_jax.audit.labels import Opinions, judge_labels
from bier_jax.data.duplicates import units_of
from bier_jax.data.records import Records
from bier_jax.data.tasks import first_in_group
from bier_jax.metrics.inputs import normalised

Entry = dict[str, Any]

_LEAST_AGREEMENT = 0.5  # On a scale from guessing (0) to always right (1).
_LEAST_DOUBT = 0.25  # Looking at a photo costs less than keeping a wrong label.
_LEAST_MISTAKES = 2
_MOST_CONFUSIONS = 20
_EXAMPLES = 3
# The keys of an entry that hold a place in the findings' "photos", or a list of places.
_PHOTO_KEYS = ("photo", "other", "labelled_like", "looks_like", "mistaken", "taken_for")
_COLUMNS = ("path", "label", "part", "box")


def examine(records: Records, features: np.ndarray, parts: np.ndarray) -> dict[str, Any]:
    """Near-duplicates, labels that are probably wrong and confused classes, each worst first.

    Args:
        records: the readable images, or given vectors.
        features: (N, D), from a model that was not fitted to these labels.
        parts: (N,) "train", "validation" or "test".
    """
    features, parts = np.ascontiguousarray(features, np.float32), np.asarray(parts, str)
    copies = find_copies(records, features)
    classes = np.unique(records.labels, return_inverse=True)[1]
    data = _Data(normalised(features, "features"), classes, _units(records, copies))
    opinions = judge_labels(data.vectors, classes, data.units)
    not_judged = _why_not_judged(opinions, classes.max() + 1)
    lists = {
        "duplicates": _duplicates(records, copies, parts),
        "mislabelled": [] if not_judged else _mislabelled(data, opinions),
        "confusions": _confusions(data, opinions),
    }
    entries = [entry for entries in lists.values() for entry in entries]
    rows = np.unique([row for entry in entries for row in photos_of(entry)])
    for entry in entries:
        for key in entry.keys() & _PHOTO_KEYS:
            entry[key] = np.searchsorted(rows, entry[key]).tolist()
    return {
        "images": len(records),
        "judged": len(opinions.rows),
        "not_judged": not_judged,
        **lists,
        "photos": [_photo(records, row, str(parts[row])) for row in rows],
    }


def photos_of(entry: Mapping[str, Any]) -> list[int]:
    """The places in the findings' "photos" that one finding refers to."""
    return [int(place) for key in _PHOTO_KEYS for place in np.ravel(entry.get(key, []))]


def as_csv(findings: Mapping[str, Any]) -> str:
    """A row for each near-duplicate and each doubted label. Write it as UTF-8."""

    def cells(place: int) -> list[str]:
        photo = findings["photos"][place]
        box = " ".join(f"{edge:g}" for edge in photo["box"] or ())
        return [_as_text((photo | {"box": box})[column]) for column in _COLUMNS]

    text = io.StringIO()
    text.write("\ufeff")  # Without this mark, Excel reads UTF-8 as a local code page.
    table = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    table.writerow(["finding", "score", *_COLUMNS, *(f"other_{name}" for name in _COLUMNS)])
    for entry in findings["duplicates"]:
        kind = "identical" if entry["identical"] else "near-duplicate"
        table.writerow([kind, entry["likeness"], *cells(entry["photo"]), *cells(entry["other"])])
    for entry in findings["mislabelled"]:
        photo, other = cells(entry["photo"]), cells(entry["looks_like"][0])
        table.writerow(["mislabelled", entry["doubt"], *photo, *other])
    # File names need not be valid UTF-8.
    return text.getvalue().encode("utf-8", "backslashreplace").decode()


@dataclasses.dataclass(frozen=True, eq=False)
class _Data:
    vectors: np.ndarray  # Of length 1.
    classes: np.ndarray
    units: np.ndarray  # Near copies share one.

    @functools.cached_property
    def members(self) -> list[np.ndarray]:
        order = np.argsort(self.classes, kind="stable")
        return np.split(order, np.bincount(self.classes).cumsum()[:-1])

    def nearest_in(self, wanted_class: int, row: int) -> list[int]:
        """The images of a class that are most like this one, but for its copies."""
        rows = self.members[wanted_class]
        rows = rows[self.units[rows] != self.units[row]]
        order = np.argsort(-(self.vectors[rows] @ self.vectors[row]), kind="stable")
        return rows[order[:_EXAMPLES]].tolist()


def _graph(pairs: np.ndarray, weights: np.ndarray, size: int) -> sparse.csr_array:
    return sparse.csr_array((weights, tuple(pairs.T.astype(np.int32))), shape=(size, size))


def _units(records: Records, copies: Copies) -> np.ndarray:
    graph = _graph(copies.pairs, np.ones(len(copies.pairs)), len(records))
    sets = sparse.csgraph.connected_components(graph, directed=False)[1]
    return units_of(records, np.unique(sets, return_index=True)[1][sets])


def _duplicates(records: Records, copies: Copies, parts: np.ndarray) -> list[Entry]:
    """As few pairs as link each set of copies. Those across the split come first."""
    first, second = copies.pairs.T
    across, two_labels = (names[first] != names[second] for names in (parts, records.labels))
    order = np.lexsort((-copies.likeness, ~two_labels, ~across))
    groups = first_in_group(records.labels, records.groups)
    order = order[(groups[first] != groups[second])[order]]
    ranks = _graph(copies.pairs[order], np.arange(1.0, len(order) + 1), len(records))
    kept = np.sort(sparse.csgraph.minimum_spanning_tree(ranks).data).astype(int) - 1
    return [
        {
            "photo": int(second[pair]),
            "other": int(first[pair]),
            "likeness": round(float(copies.likeness[pair]), 3),
            "identical": bool(copies.identical[pair]),
            "across_split": bool(across[pair]),
            "two_labels": bool(two_labels[pair]),
        }
        for pair in order[kept]
    ]


def _why_not_judged(opinions: Opinions, classes: int) -> str | None:
    if not len(opinions.rows):
        return "That needs two classes, and three or more different photos in one of them."
    agreement, guessing = opinions.agrees.mean(), 1 / classes
    if agreement < guessing + _LEAST_AGREEMENT * (1 - guessing):
        return (
            f"The backbone's features tell the class of only {agreement:.0%} of the photos, "
            "so a wrong label does not stand out."
        )
    return None


def _mislabelled(data: _Data, opinions: Opinions) -> list[Entry]:
    doubted = np.flatnonzero((opinions.doubts >= _LEAST_DOUBT) & ~opinions.agrees)
    doubted = doubted[np.argsort(-opinions.doubts[doubted], kind="stable")]
    return [
        {
            "photo": int(row),
            "doubt": round(float(opinions.doubts[at]), 3),
            "labelled_like": data.nearest_in(data.classes[row], row),
            "looks_like": data.nearest_in(opinions.rivals[at], row),
        }
        for at, row in zip(doubted, opinions.rows[doubted], strict=True)
    ]


def _confusions(data: _Data, opinions: Opinions) -> list[Entry]:
    """The pairs of classes with the most mistakes, counted in both directions."""
    rows, rivals = opinions.rows[~opinions.agrees], opinions.rivals[~opinions.agrees]
    pairs = np.sort(np.stack([data.classes[rows], rivals], axis=1), axis=1)
    pairs, pair_of, counts = np.unique(pairs, axis=0, return_inverse=True, return_counts=True)
    images = np.bincount(data.classes)[pairs].sum(axis=1)
    worst = np.lexsort((images, -counts))[:_MOST_CONFUSIONS]
    entries = []
    for pair in worst[counts[worst] >= _LEAST_MISTAKES]:
        shown = np.flatnonzero(pair_of == pair)[:_EXAMPLES]
        entries.append(
            {
                "mistakes": int(counts[pair]),
                "images": int(images[pair]),
                "mistaken": rows[shown].tolist(),
                "taken_for": [data.nearest_in(rivals[at], rows[at])[0] for at in shown],
            }
        )
    return entries


def _photo(records: Records, row: int, part: str) -> Entry:
    path, box = str(records.paths[row]), records.box(row)
    if records.archive is None:
        path = os.path.abspath(path)
    elif folder := getattr(records.archive, "paths_folder", None):
        path = os.path.join(folder, path)
    return {"path": path, "label": str(records.labels[row]), "part": part, "box": box and list(box)}


def _as_text(cell: str) -> str:
    """A spreadsheet would run a cell that starts like a formula."""
    return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) else cell
