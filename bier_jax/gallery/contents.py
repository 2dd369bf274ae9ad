"""What a gallery's file holds at one moment, from a `.db` or an `.npz`."""

import dataclasses
import functools
import json
import os
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from bier_jax.errors import look_up
from bier_jax.gallery.store import Store
from bier_jax.metrics.embeddings import Embeddings
from bier_jax.metrics.labels import as_names, as_texts

Match = dict[str, Any]
OWN_KEYS = ("path", "score", "label", "id", "box")


class Column(NamedTuple):
    """Texts, as numbers. The empty text is always number 0."""

    values: list[str]
    codes: np.ndarray

    @classmethod
    def of(cls, texts: Sequence[str]) -> "Column":
        numbers = {"": 0}
        codes = [numbers.setdefault(text, len(numbers)) for text in texts]
        return cls(list(numbers), np.array(codes, np.int32))

    def at(self, row: int) -> str:
        return self.values[self.codes[row]]


@dataclasses.dataclass(frozen=True, eq=False)
class Contents:
    embeddings: Embeddings
    ids: np.ndarray  # Ascending.
    labels: Column
    others: Column  # Each row's other columns, as JSON.
    # A `.db`'s name and a number for each vector, under which to keep what is derived from them.
    name: str = ""
    keys: np.ndarray | None = None

    @classmethod
    def of_store(cls, store: Store) -> "Contents":
        images, settings = store.images(), store.settings
        boxes = None
        if any(image.box for image in images):
            boxes = np.array([json.loads(at.box or "[NaN,NaN,NaN,NaN]") for at in images], "f4")
        labels = Column.of([image.label for image in images])
        embeddings = Embeddings(
            store.vectors(),
            labels=np.array(labels.values, object)[labels.codes] if labels.codes.any() else None,
            paths=np.array([image.path for image in images], object),
            model_id=settings["model_id"],
            group_sizes=settings["group_sizes"],
            boxes=boxes,
        )
        return cls(
            embeddings,
            np.array([image.id for image in images], np.int64),
            labels,
            others=Column.of([image.columns for image in images]),
            name=settings["name"],
            keys=np.frombuffer(b"".join([image.content[:8] for image in images]), "<u8"),
        )

    @classmethod
    def of_embeddings(cls, found: Embeddings) -> "Contents":
        count = len(found.vectors)
        labels = [""] * count
        if found.labels is not None:
            labels = as_texts(as_names(found.labels, count, "labels")).tolist()
        return cls(found, np.arange(count), Column.of(labels), Column([""], np.zeros(count, int)))

    @functools.cached_property
    def columns(self) -> dict[str, Column]:
        cells = list(map(_cells, self.others.values))
        columns = {"label": self.labels} if self.labels.codes.any() else {}
        for name in dict.fromkeys(name for row in cells for name in row):
            values, codes = Column.of([row.get(name, "") for row in cells])
            columns[name] = Column(values, codes[self.others.codes])
        return columns

    def rows_where(self, where: Mapping[str, object]) -> np.ndarray:
        """The rows that have all these values."""
        chosen = np.ones(len(self.ids), bool)
        for name, value in where.items():
            columns = {"label": self.labels} | self.columns
            values, codes = look_up("column", _composed(name), columns)
            text = _composed(value)
            chosen &= codes == (values.index(text) if text in values else -1)
        return np.flatnonzero(chosen)

    def match(self, row: int, score: float | None = None) -> Match:
        found: Match = {"path": self._path(row)} | ({} if score is None else {"score": score})
        found |= {"label": self.labels.at(row) or None, "id": int(self.ids[row])}
        if box := self.embeddings.box(row):
            found["box"] = box
        return found | _cells(self.others.at(row))

    def _path(self, row: int) -> str:
        """It opens from the working folder. Vectors without paths are named by their rows."""
        paths, folder = self.embeddings.paths, self.embeddings.paths_folder
        path, here = str(row if paths is None else paths[row]), os.getcwd()
        if self.name:
            return path.removeprefix(os.path.join(here, ""))
        if folder and folder != here and os.path.exists(there := os.path.join(folder, path)):
            return there
        return path


def _cells(text: str) -> dict[str, str]:
    """A column with the name of one of a match's own keys gets an underscore."""
    cells = json.loads(text) if text else {}
    for name in OWN_KEYS:
        if name in cells:
            free = f"{name}_"
            while free in cells:
                free += "_"
            cells[free] = cells.pop(name)
    return cells


def _composed(value: object) -> str:
    return "" if value is None else unicodedata.normalize("NFC", str(value))
