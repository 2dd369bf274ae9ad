"""A user's CSV manifest, in our columns or those of open-metric-learning."""

import json
import logging
import math
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from bier_jax.data.layouts.columns import BOX_FORMS, choose_columns, read_table
from bier_jax.data.layouts.parts import ROLE_WORDS, settled
from bier_jax.data.layouts.walk import IMAGE_SUFFIXES
from bier_jax.data.locate import locate_images
from bier_jax.data.records import Box, Records, Role, make_records
from bier_jax.data.tables import BLANK, to_name, to_number
from bier_jax.errors import UserError

log = logging.getLogger(__name__)

MANIFEST_SUFFIXES = (".csv", ".tsv", ".txt")
_COORDINATE = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d\d?)?")
_THOUSANDS_OR_DECIMALS = re.compile(r"[1-9]\d?,\d{3}")
_THOUSANDS = re.compile(r"[1-9]\d{0,2}([,. ]\d{3})+")
_ROUNDED = re.compile(r"\d([.,]\d+)?[eE]\+\d+")
# An image's name beside a separator, in a cell of several lines.
_IMAGE = f"(?:{'|'.join(map(re.escape, IMAGE_SUFFIXES))})"
_SWALLOWED_ROW = re.compile(rf"\n.*{_IMAGE}[,;\t]|[,;\t][^\n,;\t]*{_IMAGE}\r?\n", re.IGNORECASE)
_TRUE = ("true", "t", "yes", "y", "1", "1.0", "1,0", "x")
_FALSE = ("false", "f", "no", "n", "0", "0.0", "0,0", *BLANK)


class _Entry(NamedTuple):
    name: str
    box: Box | None
    label: str
    group: str
    role: Role


def read_manifest(path: Path, *, need_labels: bool) -> tuple[Records, dict[str, Any]]:
    """The images that `path` lists, and notes. Relative paths start from the manifest's folder."""
    header, rows = read_table(path)
    columns = choose_columns(path, header, rows)
    if need_labels and "label" not in columns:
        raise UserError(
            f"{path} has no 'label' column, only {', '.join(header)}. "
            "Add one that names each image's class."
        )
    box_columns = next((form for form in BOX_FORMS if columns.keys() >= set(form)), ())
    seen: dict[tuple[str, Box | None], tuple[int, _Entry]] = {}
    for line, cells in rows:
        try:
            if any(map(_SWALLOWED_ROW.search, cells)):
                raise ValueError(
                    "a cell that ends here holds other rows; look for an unclosed quote"
                )
            row = {name: cells[at] for name, at in columns.items()}
            entry = _entry(row, box_columns, need_labels)
            first_line, first = seen.setdefault((entry.name, entry.box), (line, entry))
            if first != entry:
                raise ValueError(
                    f"line {first_line} gives {entry.name} another label, group or role; "
                    "keep one of them"
                )
        except ValueError as error:
            raise UserError(f"{path}, line {line}: {error}.") from error
    if not seen:
        raise UserError(f"{path} has a header but no rows. Add one row for each image.")
    if len(rows) > len(seen):
        log.warning("%s repeats %d rows; each counts once.", path, len(rows) - len(seen))
    lines, entries = zip(*seen.values(), strict=True)
    roles = [entry.role for entry in entries]
    # An empty split is plain beside `test` rows alone, but unclear beside `train` rows too.
    if need_labels and "split" in columns and Role.TRAIN in roles and Role.NONE in roles:
        line = lines[roles.index(Role.NONE)]
        raise UserError(f"{path}, line {line}: the split is empty. Use train, validation or test.")
    _check_spelling(path, "label", lines, names=[entry.label for entry in entries])
    _check_spelling(path, "group", lines, names=[entry.group for entry in entries])
    cells_of = dict(rows)
    others = _other_columns(header, {columns.get(name) for name in ("path", "label", *box_columns)})
    mend = "Paths are absolute, or start from the manifest's folder."
    has_boxes = any(entry.box for entry in entries)
    has_scored = any(role & ~Role.TRAIN for role in set(roles))
    records = make_records(
        locate_images(path.parent, [entry.name for entry in entries], listed_in=path, mend=mend),
        [entry.label for entry in entries],
        boxes=[entry.box or (math.nan,) * 4 for entry in entries] if has_boxes else None,
        roles=[role or Role.TRAIN for role in roles] if has_scored else None,
        groups=[entry.group for entry in entries],
        columns=[_as_json(cells_of[line], others) for line in lines],
    )
    unused = [name for at, name in enumerate(header) if name and at not in columns.values()]
    if unused and need_labels:
        log.warning("These columns of %s are not used: %s.", path, ", ".join(unused))
    return records, {"unused_columns": unused} if unused else {}


def _other_columns(header: list[str], taken: set[int | None]) -> dict[str, int]:
    """The place of each other column by its heading. One that repeats gets an underscore."""
    places: dict[str, int] = {}
    for at, heading in enumerate(header):
        if heading and at not in taken:
            name = unicodedata.normalize("NFC", heading)
            while name in places:
                name += "_"
            places[name] = at
    return places


def _as_json(cells: list[str], places: dict[str, int]) -> str:
    return json.dumps(
        {name: unicodedata.normalize("NFC", cells[at]) for name, at in places.items()}
    )


def _entry(row: dict[str, str], box_columns: tuple[str, ...], need_labels: bool) -> _Entry:
    if any("\n" in cell for cell in row.values()):
        raise ValueError("a cell that ends here spans several lines; look for an unclosed quote")
    if not row["path"]:
        raise ValueError("the path is empty; fill it in or remove the row")
    label, group = _name(row, "label"), _name(row, "group")
    if need_labels and not label:
        cause = f" ('{row['label']}' stands for a missing value)" if row["label"] else ""
        raise ValueError(f"{row['path']} has no label{cause}; fill it in or remove the row")
    return _Entry(row["path"], _box(row, box_columns), label, group=group, role=_role(row))


def _name(row: dict[str, str], column: str) -> str:
    name = to_name(row.get(column, ""))
    if _ROUNDED.fullmatch(name):
        raise ValueError(
            f"the {column} {name} is a number that may have lost digits when it was saved; "
            "format the column as text, and fill it in again"
        )
    return name


def _box(row: dict[str, str], names: tuple[str, ...]) -> Box | None:
    cells = [row[name] for name in names]
    if names == ("bbox",):
        listed = cells[0].strip("[]() ")
        cells = re.split(r"\s*;\s*" if ";" in listed else r"\s*,\s*|\s+", listed)
    if all(cell.lower() in BLANK for cell in cells):
        return None
    described = "the box " + ", ".join(f"{name}='{row[name]}'" for name in names)
    if len(cells) != 4 or not all(map(_COORDINATE.fullmatch, cells)):
        raise ValueError(f"{described} needs four numbers, or none")
    if any(map(_THOUSANDS_OR_DECIMALS.fullmatch, cells)):
        raise ValueError(f"{described} has a comma that may mark thousands; write 1200 or 1.2")
    left, top, right, bottom = map(to_number, cells)
    if "x2" not in names:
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
        if (word := row.get(column, "").lower()) not in BLANK:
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
    return settled(role)


def _check_spelling(path: Path, column: str, lines: Sequence[int], *, names: list[str]) -> None:
    """`Mug` and `mug` may be a slip, or two classes as the letters `A` and `a` are."""
    line_of = dict(zip(names, lines, strict=True))
    spellings: dict[str, str] = {}
    for name, line in line_of.items():
        readings = [unicodedata.normalize("NFKC", name).casefold()]
        if _THOUSANDS.fullmatch(name):  # 1.000 is a thousand, or one.
            readings = [re.sub(r"\D", "", name), re.sub(r"^(\d+)[,.]000$", r"\1", name)]
        for reading in readings:
            if (other := spellings.setdefault(reading, name)) != name:
                raise UserError(
                    f"{path}, line {line}: the {column} '{name}' differs only in letter case or "
                    f"format from '{other}' on line {line_of[other]}. Write them alike, or if "
                    "they are meant to differ, give one another name."
                )
