"""A manifest's header, and which of its columns hold what."""

import itertools
import re
from pathlib import Path

from bier_jax.data.layouts.parts import ROLE_WORDS
from bier_jax.data.tables import SEPARATORS, Row, head_rows, read_text, split_rows, to_name
from bier_jax.errors import UserError

# Headings in order of preference, in lower case and without punctuation.
_HEADINGS = {
    "path": "path imagepath filepath filename file imagename image",
    "label": "label labels class classid classname itemid identity individual individualid "
    "productid personid vehicleid",
    "group": "group groupid sequence sequenceid seqid clip clipid video videoid track trackid "
    "tracklet trackletid burst burstid encounter encounterid",
    "split": "split partition subset set",
    "role": "role",
    "is_query": "isquery",
    "is_gallery": "isgallery",
    "bbox": "bbox boundingbox",
    "x1": "x1 xmin left",
    "y1": "y1 ymin top",
    "x2": "x2 xmax right",
    "y2": "y2 ymax bottom",
    "x": "x",
    "y": "y",
    "width": "width w",
    "height": "height h",
}
_MEANINGS = {
    heading: (column, rank)
    for column, headings in _HEADINGS.items()
    for rank, heading in enumerate(headings.split())
}
_BOX_PREFIX = re.compile(r"^b?box(?=([xy](\d|min|max)?|w|h|width|height|left|top|right|bottom)$)")
_CORNERS = ("x1", "y1", "x2", "y2")
# In order of preference. All but the first give a corner and a size.
BOX_FORMS = (_CORNERS, ("x", "y", "width", "height"), ("x1", "y1", "width", "height"), ("bbox",))


def read_table(path: Path) -> tuple[list[str], list[Row]]:
    """The row that names the most columns under any separator, and the rows below it."""
    text = read_text(path)
    candidates = []
    for separator in SEPARATORS:
        for position, cells in enumerate(head_rows(text, separator, path)):
            if "path" in (columns := _candidates(cells)):
                # A title in words may look like a header with spaces between its cells.
                rank = (len(columns), separator != " ", len(cells))
                candidates.append((rank, separator, position))
    if not candidates:
        raise UserError(f"{path} has no 'path' column. Start it with the header 'path,label'.")
    _, separator, position = max(candidates, key=lambda candidate: candidate[0])
    (_, header), *rows = itertools.islice(split_rows(text, separator, path), position, None)
    # The header comes again where two manifests were joined end to end.
    rows = [(line, cells) for line, cells in rows if cells != header]
    for line, cells in rows:
        if len(cells) > len(header):
            raise UserError(
                f"{path}, line {line}: it has more cells than the header; put quotes around names."
            )
        cells += [""] * (len(header) - len(cells))
    return header, rows


def choose_columns(path: Path, header: list[str], rows: list[Row]) -> dict[str, int]:
    """The position of each column to read. A box's columns are those of one of `BOX_FORMS`."""

    def cells(at: int) -> list[str]:
        return [row[at] for _, row in rows]

    found = _candidates(header)
    # `set` and its kin have other meanings too.
    splits = [
        at
        for at in found.pop("split", [])
        if _plain(header[at]) == "split" or {cell.lower() for cell in cells(at)} <= set(ROLE_WORDS)
    ]
    found |= {"split": splits} if splits else {}
    for column in ("label", "group", "split"):
        # The column's own name settles it; other names must agree.
        named = [at for at in found.get(column, []) if _plain(header[at]) == column]
        for first, other in itertools.pairwise(named or found.get(column, [])):
            if not _divide_alike(cells(first), cells(other)):
                raise UserError(
                    f"{path} is ambiguous: the columns '{header[first]}' and '{header[other]}' "
                    f"could each be the {column}, and they disagree. Call only the one to use "
                    f"'{column}'."
                )
    for column in found.keys() & {"width", "height"}:
        # Of two sizes, the larger is the image's.
        found[column].sort(key=lambda at: sum(map(_whole_part, cells(at))))
    form = next((form for form in BOX_FORMS if found.keys() >= set(form)), ())
    if len(found.keys() & set(_CORNERS) - set(form)) > 1:  # A lone `left` or `top` is no box.
        raise UserError(f"{path} has part of a box. Give x1, y1, x2, y2, or x, y, width, height.")
    spare = set().union(*BOX_FORMS) - set(form)
    return {column: places[0] for column, places in found.items() if column not in spare}


def _plain(heading: str) -> str:
    return _BOX_PREFIX.sub("", re.sub(r"[\W_]", "", heading).lower())


def _candidates(header: list[str]) -> dict[str, list[int]]:
    """The positions of the headings that may mean each column, the preferred first."""
    known = [
        (_MEANINGS[name], at) for at, name in enumerate(map(_plain, header)) if name in _MEANINGS
    ]
    found: dict[str, list[int]] = {}
    for (column, _), at in sorted(known):
        found.setdefault(column, []).append(at)
    return found


def _divide_alike(first: list[str], second: list[str]) -> bool:
    """Whether two columns are two names for the same things, as a number and a title are."""
    pairs = {(to_name(one), to_name(other)) for one, other in zip(first, second, strict=True)}
    return len(pairs) == len({one for one, _ in pairs}) == len({other for _, other in pairs})


def _whole_part(cell: str) -> int:
    return int(found[0]) if (found := re.match(r"\d+", cell)) else 0
