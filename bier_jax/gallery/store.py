"""A gallery's SQLite file. `docs/formats.md` describes its tables."""

import collections
import contextlib
import functools
import json
import os
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from bier_jax.errors import UserError, check_format_version
from bier_jax.files import PathLike

FORMAT_VERSION = 1
SUFFIXES = (".db", ".sqlite", ".sqlite3")
_APPLICATION_ID = int.from_bytes(b"BIER")
_WAIT_SECONDS = 120
_ROWS_AT_ONCE = 4096
_WITNESSES = 8
_MENDS = {
    "SQLITE_CORRUPT": "Copy it again, or index into a new file",
    "SQLITE_BUSY": "Close the program that holds it, and try again",
}
# Vectors belong to contents and not to paths, so a rename or a copy needs no new one.
_SCHEMA = (
    "CREATE TABLE settings (key TEXT PRIMARY KEY, value TEXT NOT NULL)",
    "CREATE TABLE vectors (content BLOB NOT NULL UNIQUE, pixels TEXT, vector BLOB NOT NULL)",
    """CREATE TABLE images (
        id INTEGER PRIMARY KEY AUTOINCREMENT, path TEXT NOT NULL, box TEXT NOT NULL,
        label TEXT NOT NULL, columns TEXT NOT NULL, source TEXT NOT NULL, stamp TEXT NOT NULL,
        content BLOB NOT NULL, UNIQUE (path, box))""",
    f"PRAGMA application_id = {_APPLICATION_ID}",
    f"PRAGMA user_version = {FORMAT_VERSION}",
)


class Image(NamedTuple):
    """A row of `images`. Its paths are absolute here, and relative in the file."""

    id: int | None  # None until it is stored.
    path: str
    box: str  # JSON, or "" for the whole image.
    label: str
    columns: str  # JSON, or "" if no manifest lists it.
    source: str  # The folder or manifest that gave it, or "" if it was named itself.
    stamp: str
    content: bytes


def is_store(path: PathLike) -> bool:
    return os.fspath(path).lower().endswith(SUFFIXES)


@contextlib.contextmanager
def opened(path: PathLike, *, writes: bool = False) -> Iterator["Store"]:
    """A reader sees one state throughout. A writer changes the file only in `transaction`s."""
    file = Path(os.path.abspath(os.path.expanduser(path)))
    if writes:
        file.parent.mkdir(parents=True, exist_ok=True)
    elif not file.is_file():
        raise UserError(f"There is no file {path}. `bier index` makes a gallery.")
    is_new = not file.exists()
    # Even a reader asks for leave to write, to roll back what a killed writer left half done.
    address = f"{file.as_uri()}?mode={'rwc' if writes else 'rw'}"
    try:
        connection = sqlite3.connect(address, _WAIT_SECONDS, isolation_level=None, uri=True)
        with contextlib.closing(connection):
            connection.execute("PRAGMA page_size = 16384" if writes else "BEGIN")
            connection.execute("PRAGMA cache_size = -65536")  # KiB: a million contents' index.
            store = Store(connection, file)
            if not (writes or store.settings):
                raise UserError(f"{path} holds no gallery yet. `bier index` makes one.")
            yield store
    except sqlite3.DatabaseError as error:
        if error.sqlite_errorname == "SQLITE_NOTADB":
            raise _another_kind(file) from error
        mend = _MENDS.get(error.sqlite_errorname, "Check that its disk is writable, and not full")
        raise UserError(f"Cannot use the gallery {path}: {error}. {mend}.") from error
    finally:
        if is_new and file.exists() and not file.stat().st_size:
            file.unlink()


class Store:
    def __init__(self, connection: sqlite3.Connection, file: Path) -> None:
        self._sql, self.file, self.folder = connection, file, str(file.parent)
        self.settings = self._read_settings()
        self._ways = {os.path.realpath(at): at for at in reversed(list(upwards(self.folder)))}
        self._spelt_folder = functools.cache(self.spelt)

    @contextlib.contextmanager
    def transaction(self) -> Iterator[None]:
        with self._sql:
            self._sql.execute("BEGIN IMMEDIATE")
            yield

    def configure(self, settings: dict[str, Any]) -> None:
        """Stores these settings, in a file that is given its tables if it has none."""
        if not (stored := self._read_settings()):
            for statement in _SCHEMA:
                self._sql.execute(statement)
        elif stored["model_id"] != settings.get("model_id", stored["model_id"]):
            raise UserError(f"Another run has just made {self.file} with another model.")
        changed = [(k, json.dumps(v)) for k, v in settings.items() if stored.get(k) != v]
        self._sql.executemany("REPLACE INTO settings VALUES (?, ?)", changed)
        self.settings = stored | settings

    @property
    def homes(self) -> list[str]:
        """Where stored paths may start: the file's folder, and where it last was if elsewhere."""
        return list(dict.fromkeys([self.folder, self.settings.get("folder", self.folder)]))

    def spelt(self, path: str) -> str:
        """An absolute path that starts as the file's own does, where links give a choice.

        Otherwise a neighbour of the file would be stored as far away, and not move with it.
        """
        path = os.path.abspath(os.path.expanduser(path))
        if os.path.isdir(path) and (way := self._ways.get(os.path.realpath(path))):
            return way
        folder, name = os.path.split(path)
        return os.path.join(self._spelt_folder(folder), name) if name else path

    def relative(self, path: str) -> str:
        inside = os.path.join(self.folder, "")
        if not path or path.startswith(inside):
            return path.removeprefix(inside)
        with contextlib.suppress(ValueError):  # Windows has no way from one drive to another.
            return os.path.relpath(path, self.folder)
        return path

    def images(self) -> list[Image]:
        """All the images, oldest first, each where it is now."""
        if not self.settings:
            return []
        rows = self._sql.execute("SELECT * FROM images ORDER BY id").fetchall()
        homes = self._homes_by_source(rows)
        sources = {name: name and _absolute(home, name) for name, home in homes.items()}
        for at, (id, path, box, label, columns, source, *rest) in enumerate(rows):
            path, label = _absolute(homes[source], path), os.fsdecode(label)
            rows[at] = Image._make((id, path, box, label, columns, sources[source], *rest))
        return rows

    def put(self, images: Iterable[Image]) -> None:
        """Stores images, in place of any with the same id, or the same path and box."""
        stored = (
            image._replace(
                path=_storable(self.relative(image.path)),
                label=_storable(image.label),
                source=_storable(self.relative(image.source)),
            )
            for image in images
        )
        # Another update, running at the same time, may just have dropped a vector.
        has_vector = "EXISTS (SELECT 1 FROM vectors WHERE content = ?8)"
        values = "?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8"
        self._sql.executemany(f"REPLACE INTO images SELECT {values} WHERE {has_vector}", stored)

    def drop(self, images: Iterable[Image]) -> None:
        self._sql.executemany("DELETE FROM images WHERE id = ?", ([at.id] for at in images))

    def has_vector(self, content: bytes) -> bool:
        query = "SELECT 1 FROM vectors WHERE content = ?"
        return bool(self.settings and self._sql.execute(query, [content]).fetchone())

    def put_vectors(
        self, contents: Sequence[bytes], vectors: np.ndarray, pixels: Sequence[str]
    ) -> None:
        rows = zip(contents, pixels, map(bytes, np.asarray(vectors, "<f4")), strict=True)
        self._sql.executemany("INSERT OR IGNORE INTO vectors VALUES (?, ?, ?)", rows)

    def vector(self, content: bytes) -> tuple[np.ndarray, str]:
        """The vector, and a digest of the pixels that gave it."""
        query = "SELECT vector, pixels FROM vectors WHERE content = ?"
        vector, pixels = self._sql.execute(query, [content]).fetchone()
        return np.frombuffer(vector, "<f4"), pixels

    def vectors(self) -> np.ndarray:
        """The vector of each of `images()`."""
        (count,) = self._sql.execute("SELECT count(*) FROM images").fetchone()
        matrix = np.empty((count, sum(self.settings["group_sizes"])), np.float32)
        query = "SELECT vector FROM images LEFT JOIN vectors USING (content) ORDER BY id"
        found = self._sql.execute(query)
        for start in range(0, count, _ROWS_AT_ONCE):
            block = matrix[start : start + _ROWS_AT_ONCE]
            joined = b"".join([vector or b"" for (vector,) in found.fetchmany(len(block))])
            if len(joined) != block.nbytes:
                raise UserError(f"{self.file} lacks some vectors. Index into a new file.")
            block[:] = np.frombuffer(joined, "<f4").reshape(block.shape)
        return matrix

    def drop_unused_vectors(self) -> None:
        self._sql.execute("DELETE FROM vectors WHERE content NOT IN (SELECT content FROM images)")

    def _read_settings(self) -> dict[str, Any]:
        application, version, tables = self._sql.execute(
            "SELECT application_id, user_version, (SELECT count(*) FROM sqlite_master) "
            "FROM pragma_application_id, pragma_user_version"
        ).fetchone()
        if not tables:
            return {}
        if application != _APPLICATION_ID:
            raise _another_kind(self.file)
        check_format_version(version, FORMAT_VERSION, self.file)
        return {key: json.loads(text) for key, text in self._sql.execute("SELECT * FROM settings")}

    def _homes_by_source(self, rows: list[Any]) -> dict[str, str]:
        """Whether each folder's images moved with the file or stayed, judged by their sizes."""
        if len(self.homes) == 1:
            return dict.fromkeys({source for *_, source, _, _ in rows}, self.folder)
        members = collections.defaultdict(list)
        for image in map(Image._make, rows):
            members[image.source].append(image)

        def home_of(images: list[Image]) -> str:
            witnesses = images[:: -(-len(images) // _WITNESSES)]
            found = {home: sum(_is_there(home, at) for at in witnesses) for home in self.homes}
            # What is nowhere may be on a disk that is not mounted, which did not move.
            is_far = os.fsdecode(images[0].path).startswith(os.pardir)
            if is_far and not any(found.values()):
                return self.homes[-1]
            return max(found, key=found.__getitem__)

        return {source: home_of(images) for source, images in members.items()}


def upwards(path: str) -> Iterator[str]:
    yield path
    while (parent := os.path.dirname(path)) != path:
        yield (path := parent)


def _is_there(home: str, stored: Image) -> bool:
    try:
        return stored.stamp.startswith(f"{os.path.getsize(_absolute(home, stored.path))}:")
    except OSError:
        return False


def _absolute(home: str, stored: str | bytes) -> str:
    if isinstance(stored, str) and stored[:1].isalnum() and os.sep == "/" and home != "/":
        return f"{home}/{stored}"  # The usual case, which a large gallery has a million times.
    return os.path.normpath(os.path.join(home, os.fsdecode(stored)))


def _storable(name: str) -> Any:
    """A file's name need not be valid UTF-8, as SQLite's text must."""
    try:
        name.encode()
    except UnicodeEncodeError:
        return os.fsencode(name)
    return name


def _another_kind(file: Path) -> UserError:
    return UserError(f"{file} is not a gallery from `bier index`. Give another name.")
