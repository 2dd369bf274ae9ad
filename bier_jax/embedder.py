"""A model in use: images to vectors, search and export."""

import collections
import contextlib
import dataclasses
import itertools
import logging
import os
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from bier_jax import files, mesh
from bier_jax.config import reads_vectors
from bier_jax.data.batches import decode_batches, map_ahead
from bier_jax.data.decode import Geometry, decode, is_one_image
from bier_jax.data.duplicates import copies_grouped
from bier_jax.data.records import Records
from bier_jax.data.vectors import Vectors, split_words, vectors_of
from bier_jax.errors import UserError
from bier_jax.gallery.model_choice import ModelChoice
from bier_jax.gallery.snapshot import Gallery
from bier_jax.metrics.embeddings import Embeddings, load_embeddings
from bier_jax.metrics.scoring import keep_learners
from bier_jax.model.extractor import VectorExtractor
from bier_jax.model.file import open_model
from bier_jax.model.model import digest
from bier_jax.model.runner import Runner

logger = logging.getLogger(__name__)


class Embedded(NamedTuple):
    """A batch of records."""

    indices: list[int]
    vectors: np.ndarray
    pixels: list[str]  # A digest of each image as the model saw it.


class Embedder:
    """`bier_jax.load` makes one. It uses every device of this process."""

    def __init__(
        self, source: files.PathLike, *, learners: int | None = None, precision: str = "auto"
    ) -> None:
        source = os.path.expanduser(source)  # A shell leaves the tilde of `--model=~/run`.
        whole, (whole_id, *former_ids) = open_model(source)
        self.group_sizes, self.model_id = keep_learners(whole.group_sizes, whole_id, learners)
        self.model_ids = [self.model_id, *former_ids]  # All that its vectors may be stored under.
        self.source = os.path.abspath(source) if os.path.exists(source) else source
        self.model = model = dataclasses.replace(whole, group_sizes=self.group_sizes)
        devices, dtype = mesh.Devices.local(), mesh.compute_dtype(precision)
        self._runner = Runner(model.extractor, dtype, devices, finish=model.project)
        self._weights = devices.place((model.variables, model.head))

    @property
    def width(self) -> int:
        return sum(self.group_sizes)

    @property
    def batch_size(self) -> int:
        return self._runner.batch_size

    def embed(self, images: Any) -> np.ndarray:
        """(N, width) float32 vectors of paths, files, PIL images or arrays. One gives one row.

        A model that was trained on vectors takes those instead: an array or an `.npz`.
        """
        arrays: Iterable[np.ndarray]
        if not isinstance(extractor := self.model.extractor, VectorExtractor):
            arrays = self._decoded([images] if is_one_image(images) else images, extractor.geometry)
        elif isinstance(images, str | os.PathLike) and reads_vectors(str(images)):
            found = load_embeddings(images)
            arrays = [extractor.checked(found.vectors, found.model_id or "")]
        else:
            arrays = [extractor.checked(images)]
        return np.concatenate([np.empty((0, self.width), np.float32), *self._vectors(arrays)])

    def embed_records(self, records: Records) -> tuple[Embeddings, dict[int, str]]:
        """The vectors of every readable image, and what is wrong with each of the others."""
        vectors = np.empty((len(records), self.width), np.float32)
        broken: dict[int, str] = {}
        pixels: list[str] = []
        for batch in self.batches(records, broken):
            vectors[len(pixels) : len(pixels) + len(batch.vectors)] = batch.vectors
            pixels += batch.pixels
        found = self.described(records, vectors[: len(pixels)], pixels=pixels, broken=broken)
        return found, broken

    def batches(self, records: Records, broken: dict[int, str]) -> Iterator[Embedded]:
        """The readable records' vectors as they come. `broken` gets the faults of the others."""
        read: collections.deque[tuple[int, str]] = collections.deque()
        with tqdm(total=len(records), desc="Embedding", unit="image", disable=None, delay=1) as bar:
            for vectors in self._vectors(self._readable(records, broken, read)):
                indices, pixels = zip(*(read.popleft() for _ in vectors), strict=True)
                yield Embedded(list(indices), vectors, list(pixels))
                bar.update(len(vectors))

    def described(
        self, records: Records, vectors: np.ndarray, *, pixels: list[str], broken: dict[int, str]
    ) -> Embeddings:
        """The vectors of the records that are not `broken`, with all that is known of them."""
        if not len(vectors):
            raise UserError("None of the images can be read.")
        kept = records.take(np.delete(np.arange(len(records)), list(broken)))
        kept = copies_grouped(kept, np.array(pixels)) if pixels[0] else kept
        origin = {"model_id": self.model_id, "group_sizes": self.group_sizes}
        return Embeddings.of(kept, vectors, split=split_words(kept.roles), **origin)

    def search(
        self, images: Any, gallery: Gallery | Embeddings | files.PathLike, k: int = 5
    ) -> list[list[dict[str, Any]]]:
        """For each image, its `k` nearest in the gallery: `{"path": ..., "score": ...}`."""
        return self.open_gallery(gallery).search(images, k)

    def open_gallery(self, gallery: Gallery | Embeddings | files.PathLike) -> Gallery:
        """Reads a gallery once, for many searches. Another model's is refused."""
        if isinstance(gallery, Gallery) and gallery.embedder is self:
            return gallery
        return Gallery(gallery, ModelChoice.of(self))

    def check_takes_images(self) -> None:
        if isinstance(self.model.extractor, VectorExtractor):
            raise UserError(
                "This model was trained on vectors, and `bier index` takes images. "
                "Make its gallery with `bier embed`."
            )

    def export(self, out: files.PathLike, format: str = "onnx") -> None:
        """Writes the model, in float32, as `"onnx"` or `"stablehlo"`, and checks the file."""
        from bier_jax.export.write import export
        from bier_jax.outputs import check_output

        check_output(out, format)
        model, extractor = self.model, self.model.extractor
        notes = {key: str(value) for key, value in extractor.preprocessing.items()}
        if not isinstance(extractor, VectorExtractor):
            notes["resample"] = extractor.backbone.resample
        export(
            lambda inputs: model.project(model.head, extractor.features(model.variables, inputs)),
            extractor.inputs,
            out,
            format=format,
            metadata={"model_id": self.model_id, **notes},
        )

    def _readable(
        self, records: Records, broken: dict[int, str], read: collections.deque[tuple[int, str]]
    ) -> Iterator[np.ndarray]:
        """The model's inputs. `broken` gets what cannot be read, and `read` the others' digests."""
        extractor, archive = self.model.extractor, records.archive
        if isinstance(extractor, VectorExtractor):
            if not isinstance(archive, Vectors):
                raise extractor.refusal
            read.extend((index, "") for index in range(len(records)))
            yield extractor.checked(vectors_of(records), archive.made_by)
            return
        if isinstance(archive, Vectors):
            raise UserError(
                "This model takes images, not vectors. Give images, folders or a CSV file."
            )
        for indices, pixels, faults in decode_batches(
            records, extractor.geometry, self._runner.batch_size
        ):
            for fault in faults.values():
                logger.warning("Skipped: %s", fault)
            broken.update(faults)
            read.extend(zip(indices.tolist(), map(digest, pixels), strict=True))
            yield pixels

    def _decoded(self, images: Iterable[Any], geometry: Geometry) -> Iterator[np.ndarray]:
        size = self._runner.batch_size
        decoded = map_ahead(lambda image: decode(image, geometry), images, ahead=2 * size)
        with contextlib.closing(decoded):
            while batch := list(itertools.islice(decoded, size)):
                yield np.stack(batch)

    def _vectors(self, arrays: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        return self._runner.run(self._weights, self._runner.padded(arrays))
