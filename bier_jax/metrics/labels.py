"""Labels and groups as users hand them in, compared exactly whatever their types."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from bier_jax.errors import UserError


def as_names(values: ArrayLike, count: int, name: str) -> np.ndarray:
    """`count` numbers or strings in a plain array that loses nothing. None becomes ""."""
    # Left to itself, NumPy rounds large integers and turns a NaN among strings into "nan".
    names = np.asarray(values, dtype=None if hasattr(values, "dtype") else object)
    if names.shape != (count,):
        raise UserError(
            f"There are {count} vectors, but the {name} have shape {names.shape}. "
            f"Give one {name.split()[-1].removesuffix('s')} for each vector."
        )
    if names.dtype.kind not in "OST":
        return names
    items = [item.item() if hasattr(item, "item") else item for item in names.tolist()]
    if set(map(type, items)) <= {int, float}:
        numbers = np.array(items)
        if numbers.dtype != object and numbers.tolist() == items:
            return numbers
    return np.array([_text(item) for item in items], str)


def as_labels(values: ArrayLike | None, count: int, name: str) -> np.ndarray:
    """`as_names`, with none of them missing."""
    if values is None:
        raise UserError(
            f"The {name} are missing, and vectors with no labels cannot be scored. Give a "
            "`labels` array, class folders or a manifest."
        )
    labels = as_names(values, count, name)
    if (missing := is_missing(labels)).any():
        raise UserError(
            f"{missing.sum()} of the {count} {name} are missing, the first in row "
            f"{missing.argmax()}. Label those vectors or leave them out."
        )
    return labels


def is_missing(names: np.ndarray) -> np.ndarray:
    return names == "" if names.dtype.kind == "U" else names != names


def joined(parts: Sequence[np.ndarray]) -> np.ndarray:
    """One array in which 7, 7.0 and "7" are equal, and no other values become so."""
    if len({part.dtype.kind for part in parts}) == 1:
        return np.concatenate(parts)
    return np.concatenate([as_texts(part) for part in parts])


def as_texts(names: np.ndarray) -> np.ndarray:
    """Strings that are equal where the names are, and empty where they are missing."""
    return np.array([_text(item) for item in names.tolist()], str)


def _text(item: Any) -> str:
    if isinstance(item, bytes):
        return item.decode("utf-8", "surrogateescape")
    # NaN is unequal to itself, and pandas' NA is neither equal nor unequal.
    if item is None or (item == item) is not True:
        return ""
    is_whole = isinstance(item, int) or (isinstance(item, float) and item.is_integer())
    return str(int(item) if is_whole else item)
