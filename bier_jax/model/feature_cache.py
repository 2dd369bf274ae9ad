"""A backbone's features on disk, by each image's content. No image is computed twice."""

import itertools
import logging
import zipfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import numpy as np
from tqdm import tqdm

from bier_jax import files, mesh
from bier_jax.model.model import digest

logger = logging.getLogger(__name__)

_IMAGES_PER_FILE = 1024  # A killed run loses at most this many images' work.


def cached_features(
    identity: str,
    keys: np.ndarray,
    *,
    widths: Mapping[str, int],
    compute: Callable[[np.ndarray], Iterator[np.ndarray]],
) -> np.ndarray:
    """The features of the images with these content keys. All hosts must call it.

    Args:
        identity: changes with everything but the image and the pooling that decides them.
        keys: one for each row of the result.
        widths: each pooling's. They are stored apart, so any choice among them is cached.
        compute: yields the features of some positions in `keys`, a batch at a time.
    """
    folder = files.cache_dir("features") / identity
    distinct, first, inverse = np.unique(keys, return_index=True, return_inverse=True)
    edges = itertools.pairwise(itertools.accumulate(widths.values(), initial=0))
    columns = {name: slice(*edge) for name, edge in zip(widths, edges, strict=True)}
    features = np.zeros((len(distinct), sum(widths.values())), np.float32)
    found = np.zeros(len(distinct), bool)
    for path in sorted(folder.glob("[!.]*.npz")):
        at, stored = _read(path, distinct, columns)
        features[at], found[at] = stored, True
    missing = np.flatnonzero(~mesh.gather(found.astype(np.int32)).all(axis=0))
    missing = missing[np.argsort(first[missing])]  # Files are read fastest in their own order.
    if len(missing):
        logger.info("Computing features of %d images; they are kept in %s.", len(missing), folder)
    with tqdm(total=len(missing), desc="Features", unit="image", disable=None, delay=1) as bar:
        for start in range(0, len(missing), _IMAGES_PER_FILE):
            at, batches = missing[start : start + _IMAGES_PER_FILE], []
            for batch in compute(first[at]):
                batches.append(batch)
                bar.update(len(batch))
            features[at] = np.concatenate(batches)
            parts = {name: features[at, own] for name, own in columns.items()}
            with files.atomic(folder / f"{digest(distinct[at], str(columns))}.npz") as partial:
                np.savez(partial, allow_pickle=False, keys=distinct[at], **parts)
    return features[inverse]


def _read(path: Path, keys: np.ndarray, columns: Mapping[str, slice]) -> tuple[np.ndarray, ...]:
    """The places in the sorted `keys` that a file holds, and their features."""
    try:
        with np.load(path) as stored:
            at = np.searchsorted(keys, stored["keys"]).clip(max=len(keys) - 1)
            if (wanted := keys[at] == stored["keys"]).any():
                return at[wanted], np.hstack([stored[name][wanted] for name in columns])
    except (OSError, ValueError, EOFError, KeyError, zipfile.BadZipFile):
        pass  # It is damaged or lacks a pooling, so its images are computed again.
    return np.zeros(0, int), np.zeros((0, 1), np.float32)
