"""The table of images that every layout is read into."""

import dataclasses
import enum
import hashlib
import os
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import ArrayLike

Box = tuple[float, float, float, float]
"""Left, top, right and bottom, in pixels of the upright image."""

DEFAULT_KS = (1, 2, 4, 8)


class Role(enum.IntFlag):
    """What the data itself says that an image is for. Prepared data stores these values."""

    NONE = 0
    TRAIN = 1
    VALIDATION = 2
    TEST = 4
    # A scored image with neither of these is ranked against all the others.
    QUERY = 8
    GALLERY = 16
    # VehicleID's three test lists, which may overlap.
    SMALL = 32
    MEDIUM = 64
    LARGE = 128


class Archive(Protocol):
    """Encoded images that are not files of their own."""

    def read(self, row: int) -> bytes: ...

    def stamp(self) -> str:
        """Text that changes when the images do."""


@dataclasses.dataclass(frozen=True, eq=False)
class Records:
    """One row for each image. `make_records` builds one from lists."""

    paths: np.ndarray
    labels: np.ndarray
    boxes: np.ndarray | None  # (n, 4) float32, NaN for a whole image; None if all are whole
    roles: np.ndarray  # uint8 `Role` flags
    archive: Archive | None = None  # None if `paths` are files
    rows: np.ndarray | None = None  # positions in `archive`; None if they are 0, 1, 2...
    # Near copies, such as one clip's frames, share a name; "" for none. None if no image has one.
    groups: np.ndarray | None = None
    # A manifest's other cells as JSON; "" where none lists the image. None if none lists any.
    columns: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.paths)

    def take(self, indices: ArrayLike) -> "Records":
        """The records at these positions, or where this mask is true."""
        chosen = np.asarray(indices)
        if not chosen.size:
            chosen = chosen.astype(int)
        rows = np.arange(len(self)) if self.rows is None else self.rows
        return Records(
            paths=self.paths[chosen],
            labels=self.labels[chosen],
            boxes=None if self.boxes is None else self.boxes[chosen],
            roles=self.roles[chosen],
            archive=self.archive,
            rows=rows[chosen],
            groups=None if self.groups is None else _named_groups(self.groups[chosen]),
            columns=None if self.columns is None else self.columns[chosen],
        )

    def read(self, index: int) -> bytes:
        """The encoded image."""
        if self.archive is not None:
            return self.archive.read(int(index if self.rows is None else self.rows[index]))
        with open(self.paths[index], "rb", buffering=0) as file:
            return file.read()

    def box(self, index: int) -> Box | None:
        """The part of the image to use; None for all of it."""
        if self.boxes is None or np.isnan(self.boxes[index, 0]):
            return None
        left, top, right, bottom = self.boxes[index].tolist()
        return left, top, right, bottom

    def has(self, role: Role) -> np.ndarray:
        """A mask of the images that have any of these roles."""
        return (self.roles & int(role)) != 0

    def annotation_digest(self) -> bytes:
        """A digest of the labels, boxes, roles and groups."""
        digest = hashlib.sha256(_joined(self.labels))
        digest.update(self.roles.tobytes())
        digest.update(b"" if self.boxes is None else self.boxes.tobytes())
        digest.update(b"" if self.groups is None else _joined(self.groups))
        return digest.digest()

    def fingerprint(self) -> str:
        """A cache key that changes when an image is added or changed. It reads no image."""
        digest = hashlib.sha256(self.annotation_digest() + _joined(self.paths))
        if self.archive is None:
            digest.update(" ".join(map(file_stamp, self.paths.tolist())).encode())
        else:
            digest.update(self.archive.stamp().encode())
            digest.update(b"" if self.rows is None else self.rows.tobytes())
        return digest.hexdigest()[:32]


@dataclasses.dataclass(frozen=True, eq=False)
class Dataset:
    """Records, the K of Recall@K, and what a reader of the results should know about the data.

    `notes` always holds `dataset` (the layout), `benchmark` and `protocol`.
    """

    records: Records
    ks: tuple[int, ...]
    notes: dict[str, Any]


def make_records(
    paths: Sequence[str] | np.ndarray,
    labels: ArrayLike | None = None,
    *,
    boxes: ArrayLike | None = None,
    roles: ArrayLike | None = None,
    groups: ArrayLike | None = None,
    archive: Archive | None = None,
    columns: ArrayLike | None = None,
) -> Records:
    count = len(paths)
    return Records(
        paths=np.asarray(paths, dtype=str),
        labels=np.full(count, "") if labels is None else np.asarray(labels, dtype=str),
        boxes=None if boxes is None else np.asarray(boxes, np.float32).reshape(count, 4),
        roles=np.zeros(count, np.uint8) if roles is None else np.asarray(roles, np.uint8),
        archive=archive,
        groups=None if groups is None else _named_groups(np.asarray(groups, dtype=str)),
        columns=None if columns is None else np.asarray(columns, dtype=object),
    )


def concatenate(parts: Sequence[Records]) -> Records:
    """The records of image files, end to end."""
    boxes = np.concatenate(
        [np.full((len(part), 4), np.nan) if part.boxes is None else part.boxes for part in parts]
    )
    return make_records(
        np.concatenate([part.paths for part in parts]),
        np.concatenate([part.labels for part in parts]),
        boxes=None if np.isnan(boxes).all() else boxes,
        roles=np.concatenate([part.roles for part in parts]),
        groups=np.concatenate([_or_blank(part.groups, len(part)) for part in parts]),
        columns=np.concatenate([_or_blank(part.columns, len(part)) for part in parts]),
    )


def file_stamp(path: str | os.PathLike[str]) -> str:
    """Text that changes when the file does, even if a copying tool keeps its size and date."""
    try:
        status = os.stat(path)
    except OSError:
        return "absent"
    return f"{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}"


def _or_blank(texts: np.ndarray | None, count: int) -> np.ndarray:
    return np.full(count, "") if texts is None else texts


def _named_groups(groups: np.ndarray) -> np.ndarray | None:
    return groups if (groups != "").any() else None


def _joined(texts: np.ndarray) -> bytes:
    return os.fsencode("\0".join(texts.tolist()))
