"""Near-duplicates: neighbours by features or by coarse colours, confirmed on their pixels."""

import hashlib
from typing import NamedTuple

import numpy as np
from PIL import Image

from bier_jax.audit.alignment import COLOUR_SIDE, SIDE, Thumbnails, likeness, outlines
from bier_jax.data.batches import map_ahead
from bier_jax.data.decode import Geometry, decode
from bier_jax.data.records import Records
from bier_jax.data.vectors import Vectors
from bier_jax.errors import UserError
from bier_jax.metrics import threads
from bier_jax.metrics.inputs import first_copies, normalised
from bier_jax.metrics.neighbours import nearest

_NEIGHBOURS = 3
_VECTOR_DISTANCE = 0.05  # As a share of the usual cosine distance to the nearest vector.
_PAIRS_AT_ONCE = _IMAGES_AHEAD = 128


class Copies(NamedTuple):
    pairs: np.ndarray  # (P, 2) rows, the lower first.
    likeness: np.ndarray  # (P,), at most 1.
    identical: np.ndarray  # (P,): the same bytes and the same box.


def find_copies(records: Records, features: np.ndarray) -> Copies:
    """Identical images are paired with the first of their kind, which stands for all of them."""
    if isinstance(records.archive, Vectors):
        thumbnails, firsts = None, first_copies(features)
    else:
        thumbnails, firsts = _read(records)
    is_first = firsts == np.arange(len(records))
    distinct, repeats = np.flatnonzero(is_first), np.flatnonzero(~is_first)
    pairs = distinct[_neighbouring(features[distinct])]
    if thumbnails is None:
        scores = _close_cosines(features, pairs)
    else:
        # A backbone can see more of JPEG's blocks in a copy than of the picture.
        alike = distinct[_neighbouring(outlines(thumbnails)[distinct])]
        pairs = np.unique(np.concatenate([pairs, alike]), axis=0)
        scores = _compared(thumbnails, pairs)
    near = scores > 0
    return Copies(
        pairs=np.concatenate([np.stack([firsts[repeats], repeats], axis=1), pairs[near]]),
        likeness=np.concatenate([np.ones(len(repeats)), scores[near]]),
        identical=np.repeat([True, False], [len(repeats), near.sum()]),
    )


def _read(records: Records) -> tuple[Thumbnails, np.ndarray]:
    """The thumbnails, and for each image the first that is identical to it."""
    count = len(records)
    grey = np.zeros((count, SIDE, SIDE), np.uint8)
    colour = np.zeros((count, 3, COLOUR_SIDE, COLOUR_SIDE), np.uint8)

    def read(row: int) -> bytes:
        try:
            content, box = records.read(row), records.box(row)
            image = Image.fromarray(decode(content, Geometry(SIDE, "stretch"), box))
        except (OSError, UserError):  # It has gone since its features were made: it stays blank.
            return str(row).encode()
        grey[row] = np.asarray(image.convert("L"))
        colour[row] = np.moveaxis(np.asarray(image.reduce(SIDE // COLOUR_SIDE)), -1, 0)
        return hashlib.sha256(content).digest() + repr(box).encode()

    seen: dict[bytes, int] = {}
    keys = map_ahead(read, range(count), ahead=_IMAGES_AHEAD)
    firsts = [seen.setdefault(key, row) for row, key in enumerate(keys)]
    return Thumbnails(grey, colour), np.array(firsts)


def _neighbouring(vectors: np.ndarray) -> np.ndarray:
    """The pairs in which one is among the other's nearest."""
    found = nearest(vectors, vectors, 1 + _NEIGHBOURS)[1]
    own = np.broadcast_to(np.arange(len(found))[:, None], found.shape)
    pairs = np.stack([own, found], axis=-1)[found != own]
    return np.unique(np.sort(pairs, axis=1), axis=0)


def _close_cosines(vectors: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    """The cosine of each pair that is far closer than nearest neighbours usually are; else 0."""
    if not len(pairs):
        return np.zeros(0)
    first, second = (normalised(vectors, "vectors", rows=rows) for rows in pairs.T)
    distances, least = 1 - np.vecdot(first, second), np.full(len(vectors), np.nan)
    np.fmin.at(least, pairs, distances[:, None])
    return np.where(distances <= _VECTOR_DISTANCE * np.nanmedian(least), 1 - distances, 0)


def _compared(thumbnails: Thumbnails, pairs: np.ndarray) -> np.ndarray:
    scores = np.zeros(len(pairs))

    def compare(start: int) -> None:
        block = slice(start, start + _PAIRS_AT_ONCE)
        scores[block] = likeness(thumbnails.take(pairs[block, 0]), thumbnails.take(pairs[block, 1]))

    threads.for_each(compare, range(0, len(pairs), _PAIRS_AT_ONCE))
    return scores
