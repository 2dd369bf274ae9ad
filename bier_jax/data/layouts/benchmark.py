"""What the readers of public benchmarks share."""

import dataclasses
import logging
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image

from bier_jax.data.records import Dataset, Records, Role

log = logging.getLogger(__name__)

_BOXES_CHECKED = 64
# Some boxes of the original data sets pass the edge by a few pixels.
_BOX_TOLERANCE = 1.05


def split_by_class_id(class_ids: ArrayLike, last_training_id: int) -> np.ndarray:
    """The zero-shot roles. A sample with classes on one side only is cut in its own middle."""
    ids = np.asarray(class_ids)
    if not ids.min() <= last_training_id < ids.max():
        present = np.unique(ids)
        last_training_id = present[(len(present) - 1) // 2]
    return np.where(ids <= last_training_id, Role.TRAIN, Role.TEST)


@dataclasses.dataclass(frozen=True)
class Benchmark:
    name: str
    ks: tuple[int, ...]
    official: Mapping[str, tuple[int, int]]  # images and classes, by role in lower case

    def describe(self, records: Records) -> Dataset:
        """A data set whose notes say how this copy differs from the original."""
        notes: dict[str, Any] = {"dataset": self.name, "benchmark": True, "protocol": "whole"}
        differences = {}
        for part, (images, classes) in self.official.items():
            labels = records.labels[records.has(Role[part.upper()])]
            found = {"images": len(labels), "classes": len(np.unique(labels))}
            if found != (expected := {"images": images, "classes": classes}):
                differences[part] = {"found": found, "official": expected}
        notes["official_counts"] = not differences
        if differences:
            notes["count_differences"] = differences
        if _most_boxes_overflow(records):
            records = dataclasses.replace(records, boxes=None)
            notes["protocol"] = "cropped"
            notes["not_original"] = (
                "This copy is not the original: most annotated boxes do not fit its images, so "
                "they were cropped or resized before. Its figures count as cropped, the easier "
                "protocol."
            )
        return Dataset(records, self.ks, notes)


def log_differences(notes: Mapping[str, Any]) -> None:
    for part, counts in notes.get("count_differences", {}).items():
        found, official = (
            "{images:,} images of {classes:,} classes".format(**counts[kind])
            for kind in ("found", "official")
        )
        log.warning("This copy's %s part has %s; the official one has %s.", part, found, official)
    if "not_original" in notes:
        log.warning(notes["not_original"])


def _most_boxes_overflow(records: Records) -> bool:
    if records.boxes is None:
        return False
    overflows = []
    for index in range(0, len(records), max(len(records) // _BOXES_CHECKED, 1)):
        try:
            with Image.open(records.paths[index]) as image:
                limit = np.multiply(image.size, _BOX_TOLERANCE)
        except (OSError, Image.DecompressionBombError):
            continue  # The survey names broken images.
        overflows.append(bool((records.boxes[index, 2:] > limit).any()))
    return 2 * sum(overflows) > len(overflows)
