"""Folds that ask of a model what its users will: find known classes, rank and reject new ones."""

import dataclasses

import numpy as np

from bier_jax.data.records import Records
from bier_jax.data.splits import Splits
from bier_jax.data.tasks import first_in_group, repeats

_FOLDS = 5
_ONE_KNOWN_QUERY_IN = 6
_SAMPLED_PER_CLASS = 4


@dataclasses.dataclass(frozen=True, eq=False)
class Fold:
    """Sorted indices into the records."""

    fitted: np.ndarray  # What a model may learn from.
    gallery: np.ndarray  # Some of those.
    queries: np.ndarray  # Other images of the gallery's classes, and images of new classes.

    @property
    def rows(self) -> np.ndarray:
        return np.union1d(self.gallery, self.queries)


def make_folds(splits: Splits, *, most: int, seed: int) -> list[Fold]:
    """Folds of the images before the test, or none if they are too few.

    The first holds the validation part out. `most` bounds the gallery and the new classes' images.
    """
    if splits.validation is None:
        return []
    records, pool, validation = splits.records, splits.before_test, splits.validation.rows
    labels, random = records.labels, np.random.default_rng(seed)
    trained = random.permutation(np.unique(labels[splits.train]))
    validated = np.setdiff1d(labels[validation], trained)
    held_classes = [validated] if len(validated) else []
    held_classes += np.array_split(trained, _FOLDS - len(held_classes))
    turn = _turns(records, pool, random)
    folds = []
    for number, classes in enumerate(held_classes):
        can_spare = len(np.setdiff1d(trained, classes)) >= 2
        is_new = np.isin(labels[pool], classes) & can_spare
        is_held = turn == number
        if number == 0 and (by_image := np.isin(pool, validation) & ~is_new).any():
            is_held = by_image
        fitted = pool[~is_new & ~is_held]
        if not 2 <= len(np.unique(labels[fitted])) < len(fitted):
            return []
        gallery = sample(records, fitted, most)
        known = pool[is_held & np.isin(labels[pool], labels[gallery])]
        queries = np.union1d(sample(records, known, most // 2), sample(records, pool[is_new], most))
        folds.append(Fold(fitted, gallery, queries))
    return [fold for fold in folds if len(fold.queries)]


def sample(records: Records, rows: np.ndarray, count: int) -> np.ndarray:
    """Up to `count` of `rows`, several to a class. Samples of one data set overlap all they can."""
    if len(rows) <= count:
        return rows
    random = np.random.default_rng(0)
    names, classes = np.unique(records.labels, return_inverse=True)
    classes, order = random.permutation(len(names))[classes], random.permutation(len(records))
    # A class's groups take turns, since images of one group cannot find each other.
    rows = rows[np.argsort(order[rows])]
    rows = rows[
        np.argsort(repeats(first_in_group(records.labels, records.groups)[rows]), kind="stable")
    ]
    place, is_alone = repeats(classes[rows]), np.bincount(classes[rows])[classes[rows]] == 1
    turn = np.maximum(place, _SAMPLED_PER_CLASS - 1)
    return np.sort(rows[np.lexsort((place, classes[rows], turn, is_alone))[:count]])


def _turns(records: Records, pool: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """The fold in which each image is a known query. A group stays whole, and a class keeps one."""
    firsts, unit = np.unique(
        first_in_group(records.labels, records.groups)[pool], return_inverse=True
    )
    classes = np.unique(records.labels[firsts], return_inverse=True)[1]
    places = np.argsort(np.lexsort((random.permutation(len(firsts)), classes)))
    return np.where(np.bincount(classes)[classes] > 1, places % _ONE_KNOWN_QUERY_IN, -1)[unit]
