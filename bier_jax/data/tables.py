"""Text tables, however an editor or a spreadsheet saved them."""

import csv
import decimal
import io
import itertools
import re
import unicodedata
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

# What spreadsheets, databases, R and pandas write for a missing value, in lower case.
BLANK = frozenset(
    ("", "-", "na", "n/a", "<na>", "nan", "none", "null", "(null)", "\\n", "#n/a", "#na")
) | {"#value!", "#ref!", "#name?", "#div/0!", "#num!", "#null!"}
# Not 1.000, which may be a thousand, nor 007.
_WHOLE_NUMBER = re.compile(r"(-?(?:0|[1-9]\d*))[.,](?:00?|0{4,})")
_SCIENTIFIC = re.compile(r"\d[.,]?(\d*)[eE]\+(\d\d)")
_OTHER_TABLES = {
    "a spreadsheet": (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods", ".numbers"),
    "a file of arrays": (".npy", ".npz", ".mat", ".h5", ".hdf5", ".pt", ".pth", ".pkl"),
    "a table in another format": (".parquet", ".feather", ".arrow", ".json", ".jsonl", ".sqlite"),
    "an archive": (".zip", ".tar", ".gz", ".tgz", ".bz2", ".xz", ".7z", ".rar"),
}
_OTHER_STARTS = {
    "a spreadsheet": (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"),
    "a file of arrays": (b"\x93NUMPY",),
    "a table in another format": (b"PAR1\x15",),
    "an archive": (b"\x1f\x8b",),
}

Row = tuple[int, list[str]]


def refuse_other_table(path: Path, start: bytes = b"") -> None:
    """Says what to do with a file that its suffix, or its first bytes, show not to be text."""
    for kind, suffixes in _OTHER_TABLES.items():
        if path.suffix.lower() in suffixes or start.startswith(_OTHER_STARTS[kind]):
            mend = {
                "an archive": "Unpack it, and give the folder or the CSV file in it",
                "a file of arrays": "Save images as PNG files, and a list of them as CSV",
            }.get(kind, "Save it as CSV, with the columns path and label")
            raise UserError(f"{path} is {kind}, not an image or a CSV file. {mend}.")


def read_text(path: Path) -> str:
    """Decodes by the byte-order mark, else as UTF-8, else as Excel on Windows saves."""
    from bs4 import UnicodeDammit

    try:
        data = path.read_bytes()
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}.") from error
    refuse_other_table(path, data)
    if not data:  # The decoder would log a failure.
        return ""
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


def to_name(cell: str) -> str:
    """A label or another name, without what saving the table may have done to it."""
    name = " ".join(unicodedata.normalize("NFC", cell).split())
    if name.lower() in BLANK:
        return ""
    if (found := _SCIENTIFIC.fullmatch(name)) and len(found[1]) >= int(found[2]):  # No digit lost.
        name = f"{decimal.Decimal(name.replace(',', '.')).normalize():f}"
    return found[1] if (found := _WHOLE_NUMBER.fullmatch(name)) else name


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
