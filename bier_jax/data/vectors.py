"""Vectors as data: records whose "images" are the rows of a matrix."""

import dataclasses
import functools
import hashlib
import operator
import re

import numpy as np

from bier_jax.data.layouts.parts import ROLE_WORDS, settled
from bier_jax.data.records import Records, Role
from bier_jax.errors import UserError

_WORDS = {str(role.name).lower(): role for role in Role} | ROLE_WORDS


@dataclasses.dataclass(frozen=True, eq=False)
class Vectors:
    """An `Archive` of float32 vectors."""

    matrix: np.ndarray
    made_by: str  # The id of their model, if it is known.
    paths_folder: str | None

    def read(self, row: int) -> bytes:
        return self.matrix[row].tobytes()

    def stamp(self) -> str:
        return hashlib.sha256(self.matrix.data).hexdigest()


def vectors_of(records: Records) -> np.ndarray:
    assert isinstance(records.archive, Vectors)
    matrix = records.archive.matrix
    return matrix if records.rows is None else matrix[records.rows]


def split_words(roles: np.ndarray) -> np.ndarray | None:
    """A `split` array, with entries such as "test query"; None if all have the same role."""
    kinds, inverse = np.unique(roles, return_inverse=True)
    words = [" ".join(str(flag.name).lower() for flag in Role(int(kind))) for kind in kinds]
    return np.array(words)[inverse] if len(kinds) > 1 else None


def split_roles(split: np.ndarray) -> np.ndarray:
    """The roles that a `split` array names. An empty entry is for training."""

    def role(entry: str) -> Role:
        words = re.findall(r"\w+", entry.lower())
        if not _WORDS.keys() >= set(words):
            raise UserError(
                f"The split '{entry}' is not train, validation, test, query or gallery."
            )
        return settled(functools.reduce(operator.or_, map(_WORDS.__getitem__, words), Role.NONE))

    entries, inverse = np.unique(split.astype(str), return_inverse=True)
    return np.array([role(entry) or Role.TRAIN for entry in entries], np.uint8)[inverse]
