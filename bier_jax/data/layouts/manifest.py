"""A user's CSV manifest, in our columns or those of open-metric-learning."""

import itertools
import logging
import math
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from bier_jax.data.locate import locate_images
from bier_jax.data.records import Box, Records, Role, make_records
from bier_jax.data.tables import SEPARATORS, Row, head_rows, read_text, split_rows, to_number
from bier_jax.errors import UserError

log = logging.getLogger(__name__)

MANIFEST_SUFFIXES = (".csv", ".tsv", ".txt")
ROLE_WORDS = {
    **dict.fromkeys(("train", "training"), Role.TRAIN),
    **dict.fromkeys(("validation", "valid", "val"), Role.VALIDATION),
    **dict.fromkeys(("test", "testing"), Role.TEST),
    "query": Role.QUERY,
    "gallery": Role.GALLERY,
}
# Headings in order of preference, in lower case and without punctuation.
_HEADINGS = {
    "path": ("path", "imagepath", "filepath", "filename", "file", "imagename", "image"),
    "label": ("label", "labels", "class", "classid", "classname", "itemid"),
    "split": ("split",),
    "role": ("role",),
    "is_query": ("isquery",),
    "is_gallery": ("isgallery",),
    "x1": ("x1", "xmin", "left"),
    "y1": ("y1", "ymin", "top"),
    "x2": ("x2", "xmax", "right"),
    "y2": ("y2", "ymax", "bottom"),
    "x": ("x",),
    "y": ("y",),
    "width": ("width", "w"),
    "height": ("height", "h"),
}
_CORNERS = ("x1", "y1", "x2", "y2")
_CORNER_AND_SIZE = ("x", "y", "width", "height")
_COORDINATE = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d\d?)?")
_THOUSANDS_OR_DECIMALS = re.compile(r"[1-9]\d?,\d{3}")
_BLANK = ("", "nan", "na", "n/a", "#n/a", "none", "null", "-")
_TRUE = ("true", "t", "yes", "y", "1", "1.0", "1,0", "x")
_FALSE = ("false", "f", "no", "n", "0", "0.0", "0,0", *_BLANK)


class _Entry(NamedTuple):
    name: str
    box: Box | None
    label: str
    role: Role


def read_manifest(path: Path, *, need_labels: bool) -> Records:
    """The images that `path` lists. Relative paths start from the manifest's folder."""
    header, rows = _find_header(path)
    columns = _columns(header)
    if need_labels and "label" not in columns:
        raise UserError(
            f"{path} has no 'label' column, only {', '.join(header)}. "
            "Add one that names each image's class."
        )
    box_columns = _box_columns(columns, path)
    seen: dict[tuple[str, Box | None], tuple[int, _Entry]] = {}
    repeats = 0
    for line, cells in rows:
        if cells == header:  # Two manifests, joined end to end.
            continue
        try:
            if len(cells) > len(header):
                raise ValueError("it has more cells than the header; put quotes around names")
            row = {name: cells[at] if at < len(cells) else "" for name, at in columns.items()}
            entry = _entry(row, box_columns, need_labels)
            first_line, first = seen.setdefault((entry.name, entry.box), (line, entry))
            if first != entry:
                raise ValueError(
                    f"line {first_line} gives {entry.name} another label or role; keep one of them"
                )
        except ValueError as error:
            raise UserError(f"{path}, line {line}: {error}.") from error
        repeats += first_line != line
    if not seen:
        raise UserError(f"{path} has a header but no rows. Add one row for each image.")
    if repeats:
        log.warning("%s repeats %d rows; each counts once.", path, repeats)
    lines, entries = zip(*seen.values(), strict=True)
    if need_labels:
        _check_roles(path, lines, entries, has_split="split" in columns)
    _warn_of_similar_labels(path, entries)
    mend = "Paths are absolute, or start from the manifest's folder."
    has_boxes = any(entry.box for entry in entries)
    has_scored = any(entry.role & ~Role.TRAIN for entry in entries)
    return make_records(
        locate_images(path.parent, [entry.name for entry in entries], listed_in=path, mend=mend),
        [entry.label for entry in entries],
        boxes=[entry.box or (math.nan,) * 4 for entry in entries] if has_boxes else None,
        roles=[entry.role or Role.TRAIN for entry in entries] if has_scored else None,
    )


def _columns(header: list[str]) -> dict[str, int]:
    plain = [re.sub(r"[\W_]", "", cell).lower() for cell in header]
    columns: dict[str, int] = {}
    for column, headings in _HEADINGS.items():
        if heading := next((heading for heading in headings if heading in plain), None):
            columns[column] = plain.index(heading)
    return columns


def _find_header(path: Path) -> tuple[list[str], Iterator[Row]]:
    """The row that names the most columns under any separator, and the rows below it."""
    text = read_text(path)
    candidates = []
    for separator in SEPARATORS:
        for position, cells in enumerate(head_rows(text, separator, path)):
            if "path" in (columns := _columns(cells)):
                # A title in words may look like a header with spaces between its cells.
                rank = (len(columns), separator != " ", len(cells))
                candidates.append((rank, separator, position))
    if not candidates:
        raise UserError(f"{path} has no 'path' column. Start it with the header 'path,label'.")
    _, separator, position = max(candidates, key=lambda candidate: candidate[0])
    rows = itertools.islice(split_rows(text, separator, path), position, None)
    return next(rows)[1], rows


def _box_columns(columns: dict[str, int], path: Path) -> tuple[str, ...]:
    for names in (_CORNERS, _CORNER_AND_SIZE):
        if all(name in columns for name in names):
            return names
    if any(name in columns for name in _CORNERS):
        raise UserError(f"{path} has part of a box. Give x1, y1, x2, y2, or x, y, width, height.")
    return ()


def _entry(row: dict[str, str], box_columns: tuple[str, ...], need_labels: bool) -> _Entry:
    if any("\n" in cell for cell in row.values()):
        raise ValueError("a cell that ends here spans several lines; look for an unclosed quote")
    if not row["path"]:
        raise ValueError("the path is empty; fill it in or remove the row")
    label = " ".join(unicodedata.normalize("NFC", row.get("label", "")).split())
    if need_labels and not label:
        raise ValueError(f"{row['path']} has no label; fill it in or remove the row")
    return _Entry(row["path"], _box(row, box_columns), label, _role(row))


def _box(row: dict[str, str], names: tuple[str, ...]) -> Box | None:
    cells = [row[name] for name in names]
    if all(cell.lower() in _BLANK for cell in cells):
        return None
    described = "the box " + ", ".join(f"{name}='{row[name]}'" for name in names)
    if not all(map(_COORDINATE.fullmatch, cells)):
        raise ValueError(f"{described} needs four numbers, or four empty cells")
    if any(map(_THOUSANDS_OR_DECIMALS.fullmatch, cells)):
        raise ValueError(f"{described} has a comma that may mark thousands; write 1200 or 1.2")
    left, top, right, bottom = map(to_number, cells)
    if names == _CORNER_AND_SIZE:
        right, bottom = left + right, top + bottom
    if not (right - left > 1 and bottom - top > 1):
        raise ValueError(
            f"{described} is at most a pixel across; give pixels, not fractions, "
            "with no thousands separator"
        )
    return left, top, right, bottom


def _role(row: dict[str, str]) -> Role:
    role = Role.NONE
    for column in ("split", "role"):
        if (word := row.get(column, "").lower()) not in _BLANK:
            if word not in ROLE_WORDS:
                raise ValueError(
                    f"the {column} is '{row[column]}'; "
                    "use train, validation, test, query or gallery"
                )
            role |= ROLE_WORDS[word]
    for column, side in (("is_query", Role.QUERY), ("is_gallery", Role.GALLERY)):
        if (word := row.get(column, "").lower()) in _TRUE:
            role |= side
        elif word not in _FALSE:
            raise ValueError(f"{column} is '{row[column]}'; use True or False")
    if role & Role.TRAIN:
        return Role.TRAIN
    return role | Role.TEST if role and not role & Role.VALIDATION else role


def _check_roles(
    path: Path, lines: tuple[int, ...], entries: tuple[_Entry, ...], has_split: bool
) -> None:
    """An empty split is plain beside `test` rows alone, but unclear beside `train` rows too."""
    if has_split and any(entry.role == Role.TRAIN for entry in entries):
        for line, entry in zip(lines, entries, strict=True):
            if not entry.role:
                raise UserError(
                    f"{path}, line {line}: the split is empty. Use train, validation or test."
                )


def _warn_of_similar_labels(path: Path, entries: tuple[_Entry, ...]) -> None:
    spellings: dict[str, str] = {}
    for label in dict.fromkeys(entry.label for entry in entries):
        if (other := spellings.setdefault(label.casefold(), label)) != label:
            log.warning(
                "%s has the labels '%s' and '%s', which are two classes.", path, other, label
            )
            return
