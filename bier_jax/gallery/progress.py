"""Embedding that commits as it goes, so that a killed command continues."""

import hashlib
import logging
import math
import os
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from bier_jax import files
from bier_jax.data.records import Records, file_stamp
from bier_jax.gallery.store import Store, opened
from bier_jax.metrics.embeddings import Embeddings

if TYPE_CHECKING:
    from bier_jax.embedder import Embedded, Embedder

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_COMMITS = 1.0


def embed_into(
    store: Store,
    embedder: "Embedder",
    records: Records,
    *,
    contents: Sequence[bytes],
    also: Callable[[list[int]], None] = lambda indices: None,
) -> dict[int, str]:
    """Stores each record's vector under its content, and returns what is wrong with the rest.

    `also` is called in each transaction, with the records that it holds.
    """
    broken: dict[int, str] = {}
    waiting: list[Embedded] = []

    def commit() -> None:
        with store.transaction():
            for indices, vectors, pixels in waiting:
                store.put_vectors([contents[at] for at in indices], vectors, pixels)
                also(indices)
        waiting.clear()

    last = -math.inf
    for batch in embedder.batches(records, broken):
        waiting.append(batch)
        if time.monotonic() - last >= _SECONDS_BETWEEN_COMMITS:
            commit()
            last = time.monotonic()
    commit()
    return broken


def progress_file(embedder: "Embedder", out: files.PathLike) -> Path:
    """Where the vectors wait that are bound for `out`."""
    place = os.fspath(out) if files.is_remote(out) else os.path.abspath(out)
    return files.cache_dir("galleries") / f"{_digest(embedder.model_id, place).hex()}.db"


def embed_resumably(
    embedder: "Embedder", records: Records, progress: Path
) -> tuple[Embeddings, dict[int, str]]:
    """`embedder.embed_records`, but for the images that `progress` holds from a stopped run."""
    keys = _keys(records)
    if not files.read_cached(progress, _settings):
        progress.unlink(missing_ok=True)
    with opened(progress, writes=True) as store:
        with store.transaction():
            store.configure({"model_id": embedder.model_id})
        missing = [at for at, key in enumerate(keys) if not store.has_vector(key)]
        if done := len(keys) - len(missing):
            log.info("Going on after the %d images that a stopped run embedded.", done)
        contents = [keys[at] for at in missing]
        faults = embed_into(store, embedder, records.take(missing), contents=contents)
        broken = {missing[at]: fault for at, fault in faults.items()}
        kept = [key for at, key in enumerate(keys) if at not in broken]
        vectors, pixels = np.empty((len(kept), embedder.width), np.float32), [""] * len(kept)
        with store.transaction():
            for row, key in enumerate(kept):
                vectors[row], pixels[row] = store.vector(key)
    return embedder.described(records, vectors, pixels=pixels, broken=broken), broken


def _settings(progress: Path) -> dict[str, object]:
    with opened(progress) as store:
        return store.settings


def _keys(records: Records) -> list[bytes]:
    """They change when an image does, and need no image to be read."""
    if records.archive is None:
        names = [(os.path.abspath(path), file_stamp(path)) for path in records.paths.tolist()]
        return [_digest(name, records.box(at)) for at, name in enumerate(names)]
    whole = records.fingerprint()
    return [_digest(whole, at) for at in range(len(records))]


def _digest(*parts: object) -> bytes:
    return hashlib.sha256(ascii(parts).encode()).digest()[:16]
