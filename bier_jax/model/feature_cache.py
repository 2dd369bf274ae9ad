"""A backbone's features on disk, by each image's content. No image is computed twice."""

import itertools
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path

import numpy as np
from tqdm import tqdm

from bier_jax import files, mesh
from bier_jax.model.model import digest

logger = logging.getLogger(__name__)

_IMAGES_PER_FILE = 2048  # A killed run loses at most this many images' work.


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
        compute: yields the features of some rows, a batch at a time.
    """
    folder = files.cache_dir("features") / identity
    distinct, first, inverse = np.unique(keys, return_index=True, return_inverse=True)
    edges = itertools.pairwise(itertools.accumulate(widths.values(), initial=0))
    columns = {name: slice(*edge) for name, edge in zip(widths, edges, strict=True)}
    features = np.zeros((len(keys), sum(widths.values())), np.float32)
    found = np.zeros(len(distinct), bool)
    for path in sorted(folder.glob("[!.]*.npz")):
        # The images of a file that is damaged, or lacks a pooling, are computed again.
        if held := files.read_cached(path, lambda path: _read(path, distinct, columns)):
            at, stored = held
            features[first[at]], found[at] = stored, True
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
            features[first[at]] = computed = np.concatenate(batches)
            parts = {name: computed[:, own] for name, own in columns.items()}
            with files.atomic(folder / f"{digest(distinct[at], str(columns))}.npz") as partial:
                np.savez(partial, allow_pickle=False, keys=distinct[at], **parts)
    is_copy = np.arange(len(keys)) != first[inverse]
    features[is_copy] = features[first[inverse[is_copy]]]
    return features


def _read(path: Path, keys: np.ndarray, poolings: Iterable[str]) -> tuple[np.ndarray, ...]:
    """The places in the sorted `keys` that a file holds and their features, if it holds any."""
    with path.open("rb") as file, np.load(file) as stored:
        at = np.searchsorted(keys, stored["keys"]).clip(max=len(keys) - 1)
        if not (wanted := keys[at] == stored["keys"]).any():
            return ()
        return at[wanted], np.hstack([stored[name][wanted] for name in poolings])
