"""Text tables, however an editor or a spreadsheet saved them."""

import csv
import io
import itertools
import re
from collections.abc import Iterator
from pathlib import Path

from bier_jax.errors import UserError

SEPARATORS = ("\t", ";", ",", "|", " ")
# Titles and headers are looked for in this much of a file.
_HEAD_ROWS = 30
_HEAD_CHARACTERS = 50_000

# Patterns for the columns of an annotation file.
INTEGER = r"\d+(?:[.,]00?)?"
# Not 1,200 or 1.200: no benchmark has three decimals, so a spreadsheet wrote those for 1200.
NUMBER = r"[-+]?\d+(?:[.,]\d{0,2}|(?:[.,]\d+)?e[-+]?\d\d?)?"
IMAGE_NAME = r".+\.(?:jpe?g|png)"
WORD = r"\S+"

Row = tuple[int, list[str]]


def read_text(path: Path) -> str:
    """Decodes by the byte-order mark, else as UTF-8, else as Excel on Windows saves."""
    from bs4 import UnicodeDammit

    try:
        data = path.read_bytes()
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}.") from error
    return UnicodeDammit(data, user_encodings=["utf-8", "cp1252"]).unicode_markup or ""


def split_rows(text: str, separator: str, path: Path) -> Iterator[Row]:
    """The line number and trimmed cells of each row that is not empty."""
    if separator == " ":
        text = text.replace("\t", " ").replace("\xa0", " ")
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=separator, skipinitialspace=True)
    try:
        for raw in reader:
            cells = [cell.strip() for cell in raw]
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                yield reader.line_num, cells
    except csv.Error as error:
        raise UserError(f"{path}, line {reader.line_num}: {error}. Check its quotes.") from error


def head_rows(text: str, separator: str, path: Path) -> list[list[str]]:
    """The first rows' cells, to try a separator on."""
    rows = split_rows(text[:_HEAD_CHARACTERS], separator, path)
    return [cells for _, cells in itertools.islice(rows, _HEAD_ROWS)]


def to_number(cell: str) -> float:
    """A number written with a decimal point or a decimal comma."""
    return float(cell.replace(",", "."))


def to_integer(cell: str) -> int:
    return int(to_number(cell))


def read_columns(path: Path, *patterns: str, example: str) -> list[list[str]]:
    """The columns of a benchmark's annotation file, whose cells match `patterns`.

    Titles and headers above the first row of data are skipped; no row below it is.
    """
    matchers = [re.compile(pattern, re.IGNORECASE).fullmatch for pattern in patterns]

    def fits(cells: list[str]) -> bool:
        pairs = zip(matchers, cells, strict=False)
        return len(cells) == len(matchers) and all(match(cell) for match, cell in pairs)

    text = read_text(path)
    for separator in SEPARATORS:
        if any(map(fits, head_rows(text, separator, path))):
            break
    else:
        raise UserError(f"{path} has no rows like '{example}'. Restore it from the original.")
    table: list[list[str]] = []
    for line, cells in split_rows(text, separator, path):
        if fits(cells):
            table.append(cells)
        elif table or (len(cells) > 1 and matchers[0](cells[0])):
            raise UserError(
                f"{path}, line {line}: expected a row like '{example}', "
                f"not '{' '.join(cells)[:80]}'. Mend it, or restore the file from the original."
            )
    return [list(column) for column in zip(*table, strict=True)]
