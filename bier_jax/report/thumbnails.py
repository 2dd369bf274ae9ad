"""Small pictures that a page carries inside itself."""

import io
import os
from collections.abc import Collection, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from PIL import Image

from bier_jax.config import reads_vectors
from bier_jax.data.decode import Geometry, decode
from bier_jax.data.layouts.manifest import MANIFEST_SUFFIXES
from bier_jax.data.records import Records, make_records
from bier_jax.data.sources import FILE_LAYOUTS
from bier_jax.errors import UserError
from bier_jax.files import cache_dir
from bier_jax.metrics.embeddings import Embeddings
from bier_jax.report.templates import data_uri
from bier_jax.runs.inputs import DataSource

_GEOMETRY = Geometry(176, "pad")
_DECODERS = 8


def thumbnails(records: Records, indices: Iterable[int]) -> dict[int, str]:
    """A data URI for each of these records that can be read."""

    def thumbnail(index: int) -> str | None:
        try:
            pixels = decode(records.read(index), _GEOMETRY, records.box(index))
        except (OSError, UserError):
            return None
        encoded = io.BytesIO()
        Image.fromarray(pixels).save(encoded, "JPEG", quality=80)
        return data_uri("image/jpeg", encoded.getvalue())

    distinct = list(set(indices))
    with ThreadPoolExecutor(_DECODERS) as pool:
        pictures = zip(distinct, pool.map(thumbnail, distinct), strict=True)
        return {index: picture for index, picture in pictures if picture}


def run_thumbnails(
    data: Mapping[str, Any], found: Embeddings, rows: Collection[int]
) -> dict[int, str]:
    """A data URI for each of these rows of a run's embeddings whose image can still be read."""
    if found.paths is None:
        return {}
    paths, root = np.asarray(found.paths, str), data["root"]
    if reads_vectors(root):
        paths = np.array([os.path.join(found.paths_folder or data_folder(data), p) for p in paths])
    elif not _files_suffice(data, found):
        layout = data["layout"]
        # A report never starts a download.
        if layout in FILE_LAYOUTS and not root and not (cache_dir("datasets") / layout).exists():
            raise UserError(f"The '{layout}' data has not been downloaded on this machine.")
        dataset = DataSource.of(data).read()
        return _look_up(dataset.records, found, rows)
    return thumbnails(make_records(paths, boxes=found.boxes), rows)


def data_folder(data: Mapping[str, Any]) -> str:
    root = data["root"]
    is_file = reads_vectors(root) or root.lower().endswith(MANIFEST_SUFFIXES)
    return os.path.dirname(root) if is_file else root.rstrip("/")


def _files_suffice(data: Mapping[str, Any], found: Embeddings) -> bool:
    """Whether the images are files with known boxes, which spares listing the whole data set."""
    may_be_cut = data["crop_to_box"] or data["root"].lower().endswith(MANIFEST_SUFFIXES)
    knows_boxes = found.boxes is not None or not may_be_cut
    first = str(np.asarray(found.paths)[0])
    return data["layout"] in FILE_LAYOUTS and knows_boxes and os.path.isfile(first)


def _look_up(records: Records, found: Embeddings, rows: Collection[int]) -> dict[int, str]:
    paths, labels = np.asarray(found.paths, str), np.asarray(found.labels, str)
    wanted = {paths[row] for row in rows}
    shown = np.flatnonzero([path in wanted for path in records.paths.tolist()])
    indices = {}
    for row in rows:
        path, label = paths[row], labels[row]
        same = shown[(records.paths[shown] == path) & (records.labels[shown] == label)]
        # A manifest may cut several boxes from one file; they keep their order.
        earlier = int(np.count_nonzero(paths[:row][labels[:row] == label] == path))
        if found.boxes is not None and records.boxes is not None:
            is_box = np.isclose(records.boxes[same], found.boxes[row], equal_nan=True).all(axis=1)
            same, earlier = same[is_box], 0
        if earlier < len(same):
            indices[row] = int(same[earlier])
    pictures = thumbnails(records, indices.values())
    return {row: pictures[index] for row, index in indices.items() if index in pictures}
