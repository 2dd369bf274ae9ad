"""Small pictures that a page carries inside itself."""

import io
import os
from collections.abc import Collection, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from PIL import Image

from bier_jax import files
from bier_jax.data.decode import Geometry, decode
from bier_jax.data.layouts.manifest import MANIFEST_SUFFIXES
from bier_jax.data.records import Records, make_records
from bier_jax.data.sources import FILE_LAYOUTS, read_dataset
from bier_jax.errors import UserError
from bier_jax.report.templates import data_uri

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


def run_records(data: Mapping[str, Any], paths: np.ndarray, labels: np.ndarray) -> Records:
    """Records that hold these images of a run's `data`. A report never starts a download."""
    layout, root = data["layout"], data.get("root", "")
    crop_to_box, name = data.get("crop_to_box", False), data.get("name", "")
    may_have_boxes = crop_to_box or root.lower().endswith(MANIFEST_SUFFIXES)
    if layout in FILE_LAYOUTS and not may_have_boxes and os.path.isfile(paths[0]):
        return make_records(paths, labels)  # Spares listing the whole data set.
    if layout in FILE_LAYOUTS and not root and not (files.cache_dir("datasets") / layout).exists():
        raise UserError(f"The '{layout}' data has not been downloaded on this machine.")
    return read_dataset(layout, root, crop_to_box=crop_to_box, name=name).records


def row_thumbnails(
    records: Records, paths: np.ndarray, labels: np.ndarray, rows: Collection[int]
) -> dict[int, str]:
    """A data URI for each of these rows of an embeddings file that the data still has."""
    wanted = {paths[row] for row in rows}
    shown = np.flatnonzero([path in wanted for path in records.paths.tolist()])
    indices = {}
    for row in rows:
        path, label = paths[row], labels[row]
        same = shown[(records.paths[shown] == path) & (records.labels[shown] == str(label))]
        # A manifest may cut several boxes from one file; they keep their order.
        earlier = np.count_nonzero(paths[:row][labels[:row] == label] == path)
        if earlier < len(same):
            indices[row] = int(same[earlier])
    pictures = thumbnails(records, indices.values())
    return {row: pictures[index] for row, index in indices.items() if index in pictures}
