"""Turns images into vectors with a stored model."""

import collections
import concurrent.futures
import itertools
import logging
import os
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np
from PIL import Image
from tqdm import tqdm

from bier_jax import files, mesh
from bier_jax.data.batches import decode_batches
from bier_jax.data.decode import decode
from bier_jax.data.records import Records
from bier_jax.errors import UserError
from bier_jax.metrics.embeddings import Embeddings, load_embeddings
from bier_jax.metrics.neighbours import nearest
from bier_jax.metrics.scoring import check_same_model, first_learners, keep_learners
from bier_jax.model.file import open_model
from bier_jax.model.model import project

logger = logging.getLogger(__name__)


class Embedder:
    """A model in use. `bier_jax.load` makes one."""

    def __init__(
        self, source: files.PathLike, *, learners: int | None = None, precision: str = "auto"
    ) -> None:
        mesh.prepare_process()
        self.model, whole_id = open_model(source)
        self.group_sizes, self.model_id = keep_learners(self.model.group_sizes, whole_id, learners)
        self._dtype = mesh.compute_dtype(precision)
        self._weights = jax.device_put((self.model.variables, self.model.head))
        self._compiled = jax.jit(
            self._forward, static_argnums=2, compiler_options=mesh.compiler_options()
        )
        # Two batch shapes serve every input, so no new size compiles again.
        self._large = self.model.extractor.images_per_pass()
        self._small = max(1, self._large // 32)

    @property
    def width(self) -> int:
        return sum(self.group_sizes)

    def embed(self, images: Any) -> np.ndarray:
        """(N, width) float32 vectors of paths, PIL images or arrays. One image gives one row."""
        is_one_array = hasattr(images, "ndim") and images.ndim in (2, 3)
        if is_one_array or isinstance(images, str | bytes | os.PathLike | Image.Image):
            images = [images]
        found = [np.empty((0, self.width), np.float32)]
        return np.concatenate(found + list(self._vectors(self._decoded(images))))

    def embed_records(self, records: Records) -> tuple[Embeddings, dict[int, str]]:
        """The vectors of every readable image, and what is wrong with each of the others."""
        vectors = np.empty((len(records), self.width), np.float32)
        broken: dict[int, str] = {}

        def readable() -> Iterator[np.ndarray]:
            geometry = self.model.extractor.geometry
            for _, pixels, faults in decode_batches(records, geometry, self._large):
                for fault in faults.values():
                    logger.warning("Skipped: %s", fault)
                broken.update(faults)
                if len(pixels):
                    yield pixels

        done = 0
        with tqdm(total=len(records), desc="Embedding", unit="image", disable=None, delay=1) as bar:
            for batch in self._vectors(readable()):
                vectors[done : done + len(batch)] = batch
                done += len(batch)
                bar.update(len(batch))
        if not done:
            raise UserError("None of the images can be read.")
        kept = records.take(np.delete(np.arange(len(records)), list(broken)))
        labels = kept.labels if (kept.labels != "").any() else None
        found = Embeddings(vectors[:done], labels, kept.paths, self.model_id, self.group_sizes)
        return found, broken

    def search(
        self, images: Any, gallery: Embeddings | files.PathLike, k: int = 5
    ) -> list[list[dict[str, Any]]]:
        """For each image, its `k` nearest in the gallery: `{"path": ..., "score": ...}`."""
        gallery = self.open_gallery(gallery)
        return matches(self.embed(images), gallery, k)

    def open_gallery(self, gallery: Embeddings | files.PathLike) -> Embeddings:
        """Reads an embeddings file once, for many searches. Another model's is refused."""
        found = gallery if isinstance(gallery, Embeddings) else load_embeddings(gallery)
        if found.model_id and self.model_id.startswith(f"{found.model_id}+"):
            found = first_learners(found, len(self.group_sizes))
        check_same_model(self.model_id, found.model_id)
        return found

    def export(self, out: files.PathLike, format: str = "onnx") -> None:
        """Writes the model, in float32, as `"onnx"` or `"stablehlo"`, and checks the file."""
        from bier_jax.export.write import export

        files.check_output(out)
        extractor, weights = self.model.extractor, (self.model.variables, self.model.head)
        notes = {"model_id": self.model_id, "resize": str(extractor.resize), "fit": extractor.fit}
        export(
            lambda pixels: self._forward(weights, pixels, np.dtype(np.float32)),
            *(extractor.resize, format, out, notes),
        )

    def _forward(self, weights: Any, pixels: jax.Array, dtype: Any) -> jax.Array:
        variables, head = weights
        features = self.model.extractor.features(variables, pixels, dtype)
        return project(head, features, self.group_sizes, self.model.weighting)

    def _decoded(self, images: Iterable[Any]) -> Iterator[np.ndarray]:
        geometry, remaining = self.model.extractor.geometry, iter(images)
        with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool:
            while batch := list(itertools.islice(remaining, self._large)):
                yield np.stack(list(pool.map(lambda image: decode(image, geometry), batch)))

    def _vectors(self, batches: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        """Keeps a batch running on the device while the next is decoded."""
        running: collections.deque[tuple[jax.Array, int]] = collections.deque()

        def oldest() -> np.ndarray:
            vectors, rows = running.popleft()
            return np.asarray(vectors)[:rows]

        for pixels in batches:
            shape = self._large if 2 * len(pixels) > self._large else self._small
            for start in range(0, len(pixels), shape):
                part = pixels[start : start + shape]
                padded = part.take(np.arange(shape), axis=0, mode="clip")
                running.append((self._compiled(self._weights, padded, self._dtype), len(part)))
            while len(running) > 2:
                yield oldest()
        while running:
            yield oldest()


def matches(queries: np.ndarray, gallery: Embeddings, k: int) -> list[list[dict[str, Any]]]:
    """Each query's neighbours. A gallery without paths is named by row number."""

    def match(row: int, score: float) -> dict[str, Any]:
        return {"path": str(row if gallery.paths is None else gallery.paths[row]), "score": score}

    scores, rows = nearest(queries, gallery.vectors, k)
    return [list(map(match, *found)) for found in zip(rows.tolist(), scores.tolist(), strict=True)]
