"""Backbone features of stored images, on every device at once, and their cache on disk."""

import contextlib
import dataclasses
import hashlib
import logging
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from tqdm import tqdm

from bier_jax import files, mesh
from bier_jax.model.model import Extractor
from bier_jax.training.images import Images

logger = logging.getLogger(__name__)

_CACHE_VERSION = 1  # Raise it when decoding or a backbone changes what it computes.
_IMAGES_PER_FILE = 2048  # A killed run loses at most this many images' work.


class FeatureReader:
    """Runs a backbone over rows of the images. Each host reads only its share of each batch."""

    def __init__(self, extractor: Extractor, dtype: Any, devices: mesh.Devices) -> None:
        self.extractor, self.dtype, self.devices = extractor, dtype, devices
        per_device = extractor.images_per_pass()
        self.batch_size = devices.count * min(per_device, -(-_IMAGES_PER_FILE // devices.count))
        self.forward = jax.jit(
            lambda variables, pixels: extractor.features(variables, pixels, dtype),
            in_shardings=(devices.replicated, devices.by_row),
            out_shardings=devices.replicated,
            compiler_options=mesh.compiler_options(),
        )

    def lower(self, variables: Any) -> Any:
        """The program that `read` will need, for compiling ahead."""
        shape = (self.batch_size, *self.extractor.geometry.shape)
        pixels = jax.ShapeDtypeStruct(shape, np.uint8, sharding=self.devices.by_row)
        return self.forward.lower(self.devices.shapes(variables), pixels)

    def read(
        self,
        variables: Any,
        images: Images,
        indices: np.ndarray,
        advance: Callable[[int], object] = lambda images: None,
    ) -> np.ndarray:
        """The (len(indices), D) features under `variables`, which are replicated on the devices."""

        def own_rows(batch: int) -> np.ndarray:
            # The last batch repeats an image to keep its shape; the repeats are cut off below.
            rows = batch * self.batch_size + np.arange(self.batch_size)
            return self.devices.own_rows(indices.take(rows, mode="clip"))

        found: list[Any] = []
        batches = -(-len(indices) // self.batch_size)
        with contextlib.closing(images.batches(own_rows, 0, batches)) as stream:
            for pixels in stream:
                found.append(self.forward(variables, pixels))
                if len(found) > 2:
                    found[-3] = np.asarray(found[-3])
                advance(min(self.batch_size, len(indices) - (len(found) - 1) * self.batch_size))
        return np.concatenate(found)[: len(indices)]

    def read_all(
        self, variables: Any, weights_id: str, images: Images, widths: Sequence[int]
    ) -> np.ndarray:
        """Every image's features, from the cache where it has them. Broken images get zeros."""
        store = images.store
        # Each pooling has its own files, so that any choice among those computed is cached.
        shared = dataclasses.replace(self.extractor, pooling=())
        identity = (_CACHE_VERSION, store.survey.content_id, shared, weights_id, self.dtype.name)
        folder = files.cache_dir("features") / hashlib.sha256(repr(identity).encode()).hexdigest()
        readable = np.delete(np.arange(len(store.records)), list(store.survey.broken))
        features = np.zeros((len(store.records), sum(widths)), np.float32)
        placed = None
        with tqdm(total=len(readable), desc="Features", unit="image", disable=None, delay=1) as bar:
            for start in range(0, len(readable), _IMAGES_PER_FILE):
                rows = readable[start : start + _IMAGES_PER_FILE]
                paths = [folder / f"{entry}-{start}.npy" for entry in self.extractor.pooling]
                found = _cached(paths)
                if not mesh.on_any_host(found is None):
                    features[rows] = found
                    bar.update(len(rows))
                    continue
                if placed is None:
                    logger.info("Computing features once; they are kept in %s.", folder)
                    placed = self.devices.place(variables)
                features[rows] = found = self.read(placed, images, rows, bar.update)
                for path, part in zip(
                    paths, np.split(found, np.cumsum(widths)[:-1], 1), strict=True
                ):
                    with files.atomic(path) as partial:
                        np.save(partial, part)
        return features


def _cached(paths: Sequence[files.PathLike]) -> np.ndarray | None:
    try:
        return np.concatenate([np.load(path) for path in paths], axis=1)
    except (OSError, ValueError, EOFError):
        return None
