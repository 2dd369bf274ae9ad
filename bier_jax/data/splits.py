"""Which images are trained on, which choose the model, and which give the final score."""

import dataclasses
import hashlib
import logging
import re
from typing import Any

import numpy as np

from bier_jax.data.duplicates import content_groups, report_identical, scored_records, units_of
from bier_jax.data.records import Dataset, Records, Role
from bier_jax.data.survey import Survey
from bier_jax.data.tasks import Task, final_tasks, first_in_group, task_for
from bier_jax.errors import TooLittleData, UserError

log = logging.getLogger(__name__)

# With fewer classes, too few are left on either side for a score on unseen ones to mean much.
MIN_CLASSES_TO_SPLIT_BY_CLASS = 20
TEST_SHARE = 0.25
_BROKEN_IN_LOG = 20


@dataclasses.dataclass(frozen=True, eq=False)
class Splits:
    """Indices into a data set's records. None is of a broken image."""

    train: np.ndarray
    validation: Task | None
    tests: dict[str, tuple[Task, ...]]
    notes: dict[str, Any]
    everything: np.ndarray  # all three parts, for fitting a final model after measuring
    records: Records  # with the groups that scoring leaves out

    @property
    def test_rows(self) -> np.ndarray:
        rows = [draws[0].rows for draws in self.tests.values()]
        return np.unique(np.concatenate([self.train[:0], *rows]))

    @property
    def before_test(self) -> np.ndarray:
        """The training and validation parts, on which all choices are made."""
        return np.union1d(self.train, self.validation.rows) if self.validation else self.train


def make_splits(
    dataset: Dataset, survey: Survey, *, validation_share: float, seed: int, adjacent: bool = False
) -> Splits:
    """Follows the data's own split where it has one, and makes the parts that it lacks.

    `seed` picks the validation part only, so that runs with different seeds share a test set.
    With `adjacent`, the validation classes are neighbours in the order of their names.
    """
    records = dataset.records
    notes: dict[str, Any] = {}
    labels, copies = records.labels, content_groups(records, survey)
    roles, by_class = _assign_roles(
        records, _skip_broken(dataset, survey), copies, notes, validation_share, seed, adjacent
    )
    notes |= _groups_across_parts(records, roles)
    for key, note in notes.items():
        log.log(logging.INFO if key == "test_source" else logging.WARNING, note)
    train = _having(roles, Role.TRAIN)
    classes = len(np.unique(labels[train]))
    if not 2 <= classes < len(train):
        raise TooLittleData(
            f"The training part has {len(train)} images in {classes} classes. "
            "Training needs at least 2 classes, and a class with 2 images."
        )
    validation, scored = None, scored_records(dataset, survey)
    if _having(roles, Role.VALIDATION).size:
        validation = task_for(Role.VALIDATION, labels, roles, groups=scored.groups)
    tests = final_tasks(labels, roles, groups=scored.groups)
    notes = {
        "split": "by class" if by_class else "by image",
        **notes,
        **_counts(labels, roles, by_class),
        "broken_images": [str(records.paths[index]) for index in sorted(survey.broken)],
        "identical_files": report_identical(records, copies, roles),
    }
    return Splits(train, validation, tests, notes, everything=np.flatnonzero(roles), records=scored)


def unsplit(dataset: Dataset, survey: Survey) -> Splits:
    """For data that is too small to split: nothing to validate or test on."""
    records, rows = scored_records(dataset, survey), survey.readable
    notes = {
        "split": "none",
        "train_images": len(rows),
        "train_classes": len(np.unique(records.labels[rows])),
        "broken_images": records.paths[sorted(survey.broken)].tolist(),
    }
    return Splits(rows, None, {}, notes, everything=rows, records=records)


def likely_training_rows(
    records: Records, *, validation_share: float, seed: int, adjacent: bool = False
) -> np.ndarray:
    """The training part if no image proves broken or a copy, known before any is read."""
    usable, copies = np.ones(len(records), bool), np.arange(len(records))
    roles, _ = _assign_roles(records, usable, copies, {}, validation_share, seed, adjacent)
    return _having(roles, Role.TRAIN)


def _assign_roles(
    records: Records,
    usable: np.ndarray,
    copies: np.ndarray,
    notes: dict[str, Any],
    validation_share: float,
    seed: int,
    adjacent: bool,
) -> tuple[np.ndarray, bool]:
    """Each image's role, and whether the split is by class. Adds its reasons to `notes`."""
    if not 0 <= validation_share < 1:
        raise UserError(f"The validation share is {validation_share}. Use 0 up to below 1.")
    labels = records.labels
    roles = np.where(usable, records.roles, 0).astype(np.uint8)
    if not records.has(Role.TEST | Role.VALIDATION).any():
        roles[usable] = Role.TRAIN
        roles[_choose_test(np.flatnonzero(usable), records, copies, notes=notes)] = Role.TEST
    elif not records.has(Role.TEST).any():
        notes["test_source"] = "The data names no test part, so its validation part is the test."
        roles[_having(roles, Role.VALIDATION)] ^= int(Role.VALIDATION | Role.TEST)
    train, test = _having(roles, Role.TRAIN), _having(roles, Role.TEST)
    by_class = not set(labels[train].tolist()) & set(labels[test].tolist())

    if validation_share == 0:
        roles[_having(roles, Role.VALIDATION)] = Role.TRAIN
    elif not _having(roles, Role.VALIDATION).size:
        if by_class:
            held = _hold_out_classes(train, records, validation_share, seed=seed, adjacent=adjacent)
        else:
            held = _hold_out_images(train, records, copies, validation_share, seed)
        roles[held] = Role.VALIDATION
        if not held.size:
            notes["no_validation"] = "There is too little training data to hold any out."
    return roles, by_class


def _having(roles: np.ndarray, role: Role) -> np.ndarray:
    return np.flatnonzero(roles & int(role))


def _skip_broken(dataset: Dataset, survey: Survey) -> np.ndarray:
    """A mask of the images that can be used."""
    broken = sorted(survey.broken)
    is_test = dataset.records.has(Role.TEST)
    in_test = [index for index in broken if is_test[index]]
    if in_test and dataset.notes.get("benchmark"):
        raise UserError(
            f"{survey.broken[in_test[0]]} A benchmark's test set must be whole, and this one has "
            f"{len(in_test)} broken. Restore them from the original."
        )
    if broken and len(broken) == len(is_test):
        raise UserError(f"None of the {len(broken)} images can be used. {survey.broken[0]}")
    for index in broken[:_BROKEN_IN_LOG]:
        log.warning("Skipping an image. %s", survey.broken[index])
    if len(broken) > _BROKEN_IN_LOG:
        log.warning("Skipping %d broken images in all; the results name them.", len(broken))
    usable = np.ones(len(is_test), bool)
    usable[broken] = False
    return usable


def _choose_test(
    pool: np.ndarray, records: Records, copies: np.ndarray, *, notes: dict[str, Any]
) -> np.ndarray:
    classes = len(_scorable_classes(records.take(pool)))
    grouped = "" if records.groups is None else " The images of one group count as one."
    if classes >= MIN_CLASSES_TO_SPLIT_BY_CLASS:
        return _hold_out_classes(pool, records, TEST_SHARE, seed=None)
    test = _hold_out_images(pool, records, copies, TEST_SHARE, seed=None)
    if not test.size:
        raise TooLittleData(
            f"{len(pool)} images in {len(np.unique(records.labels[pool]))} classes are too few to "
            "train on and score. Give at least 2 classes of 4 different images each, or "
            f"{MIN_CLASSES_TO_SPLIT_BY_CLASS} classes of 2.{grouped}"
        )
    notes["split_reason"] = (
        f"Only {classes} classes have two images or more, and a split by class needs "
        f"{MIN_CLASSES_TO_SPLIT_BY_CLASS}. The split is by image, so the score is for new images "
        f"of known classes.{grouped}"
    )
    return test


def _scorable_classes(records: Records) -> list[str]:
    """The classes in which an image has another to find, outside its own group."""
    distinct = np.unique(first_in_group(records.labels, records.groups))
    names, sizes = np.unique(records.labels[distinct], return_counts=True)
    return names[sizes > 1].tolist()


def _held_out_count(total: int, share: float) -> int:
    """About `share` of `total`, but at least 2 on each side; 0 if that cannot be."""
    return min(max(round(share * total), 2), total - 2) if total >= 4 else 0


def _hold_out_classes(
    pool: np.ndarray, records: Records, share: float, *, seed: int | None, adjacent: bool = False
) -> np.ndarray:
    """The images of a share of the classes. Classes of one image cannot be scored, and stay.

    With `adjacent`, it is the last share by name, or the share `seed` places before it. Related
    classes, such as one make's cars, tend to be neighbours. Holding them out together shows
    overfitting that validating on a training class's close relatives would hide.
    """
    names = _scorable_classes(records.take(pool))
    count, start = _held_out_count(len(names), share), 0
    if adjacent:
        names.sort(key=_numbers_by_value, reverse=True)
        start = (seed or 0) * count
    else:  # Ordering by a hash keeps most classes on their side when others are added.
        names.sort(key=lambda name: hashlib.sha256(ascii((seed, name)).encode()).digest())
    held = {names[place % len(names)] for place in range(start, start + count)}
    return pool[[label in held for label in records.labels[pool].tolist()]]


def _numbers_by_value(name: str) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), name)


def _hold_out_images(
    pool: np.ndarray, records: Records, copies: np.ndarray, share: float, seed: int | None
) -> np.ndarray:
    """A share of each class's images, in whole units; none unless 2 classes give some."""
    labels, units = records.labels, units_of(records, copies)
    distinct = pool[np.unique(units[pool], return_index=True)[1]]
    shuffled = np.random.default_rng([0] if seed is None else [1, seed]).permutation(distinct)
    by_label = shuffled[np.argsort(labels[shuffled], kind="stable")]
    classes = np.split(by_label, np.unique(labels[by_label], return_index=True)[1][1:])
    held = [members[: _held_out_count(len(members), share)] for members in classes]
    if sum(len(members) > 0 for members in held) < 2:
        return pool[:0]
    return pool[np.isin(units[pool], units[np.concatenate(held)])]


def _groups_across_parts(records: Records, roles: np.ndarray) -> dict[str, str]:
    """A note if the data's own split divides a group, which none of ours does."""
    firsts = first_in_group(records.labels, records.groups)
    trained, scored = (_having(roles, role) for role in (Role.TRAIN, Role.VALIDATION | Role.TEST))
    count = np.isin(firsts[scored], firsts[trained]).sum()
    note = (
        f"The data's own split puts {count} scored images in the same class and group as a "
        "training image, which inflates the score."
    )
    return {"groups_across_parts": note} if count else {}


def _counts(labels: np.ndarray, roles: np.ndarray, by_class: bool) -> dict[str, int]:
    counts: dict[str, int] = {}
    summary = []
    for name in ("train", "validation", "test"):
        members = labels[_having(roles, Role[name.upper()])]
        images, classes = len(members), len(np.unique(members))
        counts |= {f"{name}_images": images, f"{name}_classes": classes}
        summary.append(f"{name} {images:,} images of {classes:,} classes")
    log.info("Split by %s: %s.", "class" if by_class else "image", ", ".join(summary))
    return counts
