"""Decoding many images on threads, in order."""

import collections
import contextlib
import hashlib
import itertools
import os
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple, TypeVar

import numpy as np

from bier_jax.data.decode import BrokenImage, Geometry, broken_image, decode
from bier_jax.data.records import Records

T = TypeVar("T")
R = TypeVar("R")

DIGEST_BYTES = 16
# Images for each task: enough that handing tasks to threads costs little beside decoding.
CHUNK = 16
_MAX_THREADS = 32


class Decoded(NamedTuple):
    """Some records' pixels and file digests. Both are zero for a broken image."""

    indices: np.ndarray
    pixels: np.ndarray
    digests: np.ndarray
    broken: dict[int, str]


def thread_count() -> int:
    """The cores that this process may use, which under Slurm is fewer than the machine has."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, _MAX_THREADS)


def map_ahead(
    function: Callable[[T], R], items: Iterable[T], *, ahead: int
) -> Generator[R, None, None]:
    """`map` on threads, in order, with at most `ahead` results in hand or under way."""
    pool = ThreadPoolExecutor(thread_count(), thread_name_prefix="bier-data")
    pending: collections.deque[Future[R]] = collections.deque()
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > ahead:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def chunks(indices: np.ndarray, size: int = CHUNK) -> list[np.ndarray]:
    return [indices[start : start + size] for start in range(0, len(indices), size)]


def decode_rows(
    records: Records, geometry: Geometry, indices: np.ndarray, *, digest: bool = False
) -> Decoded:
    """Decodes these records on the calling thread. Digests are left zero unless asked for."""
    pixels = np.zeros((len(indices), *geometry.shape), np.uint8)
    digests = np.zeros((len(indices), DIGEST_BYTES), np.uint8)
    broken = {}
    for row, index in enumerate(indices.tolist()):
        name = str(records.paths[index])
        try:
            encoded = records.read(index)
            pixels[row] = decode(encoded, geometry, records.box(index), name=name)
        except BrokenImage as error:
            broken[index] = str(error)
        except OSError as error:
            if records.archive is not None:
                raise  # A bucket that fails is no fault of one image.
            broken[index] = str(broken_image(name, error))
        else:
            if digest:
                digests[row] = list(hashlib.sha256(encoded).digest()[:DIGEST_BYTES])
    return Decoded(indices, pixels, digests, broken)


def decode_batches(
    records: Records, geometry: Geometry, batch_size: int
) -> Generator[tuple[np.ndarray, np.ndarray, dict[int, str]], None, None]:
    """Yields `(indices, pixels, broken)` for each `batch_size` records, decoding ahead.

    Broken images are left out of `indices` and `pixels`, which may leave those empty; `broken`
    maps their indices to messages that name them.
    """
    batches = [chunks(batch) for batch in chunks(np.arange(len(records)), batch_size)]
    if not batches:
        return
    decoded = map_ahead(
        lambda indices: decode_rows(records, geometry, indices),
        itertools.chain.from_iterable(batches),
        ahead=2 * max(thread_count(), len(batches[0])),
    )
    with contextlib.closing(decoded):
        for batch in batches:
            parts = list(itertools.islice(decoded, len(batch)))
            indices = np.concatenate(batch)
            pixels = np.concatenate([part.pixels for part in parts])
            broken = {index: why for part in parts for index, why in part.broken.items()}
            if broken:
                whole = ~np.isin(indices, list(broken))
                indices, pixels = indices[whole], pixels[whole]
            yield indices, pixels, broken
