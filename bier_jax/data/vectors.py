"""Vectors as data: records whose "images" are the rows of a matrix."""

import hashlib

import numpy as np

from bier_jax.data.records import Records


class Vectors:
    """An `Archive` of vectors. `made_by` is the id of their model, if it is known."""

    def __init__(self, matrix: np.ndarray, made_by: str) -> None:
        self.matrix, self.made_by = np.ascontiguousarray(matrix, np.float32), made_by

    def read(self, row: int) -> bytes:
        return self.matrix[row].tobytes()

    def stamp(self) -> str:
        return hashlib.sha256(self.matrix.data).hexdigest()


def vectors_of(records: Records) -> np.ndarray:
    assert isinstance(records.archive, Vectors)
    matrix = records.archive.matrix
    return matrix if records.rows is None else matrix[records.rows]
