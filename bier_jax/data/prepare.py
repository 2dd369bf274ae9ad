"""Writing any data set as TFDS ArrayRecord: a few large files, which many hosts can share."""

import logging
import os
import re
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from etils import epath
from tqdm import tqdm

from bier_jax import files
from bier_jax.data.array_records import require_array_record
from bier_jax.data.batches import chunks, map_ahead, thread_count
from bier_jax.data.layouts.tfds import FORMAT_VERSION, INDEX_FILE, INFO_FILE, NOTES_FILE
from bier_jax.data.records import Dataset, Records
from bier_jax.errors import UserError

log = logging.getLogger(__name__)

_VERSION = "1.0.0"
_SPLIT = "examples"
_EXAMPLES_PER_SHARD = 4096


def prepare(dataset: Dataset, out: files.PathLike) -> None:
    """Writes `out/bier_NAME/1.0.0/`, whole or not at all. `out` must be new or empty.

    Images are copied as they are, so results are the same as from the original files.
    """
    require_array_record()
    out = os.path.expanduser(out)
    name = "bier_" + re.sub(r"[^a-z0-9]", "_", dataset.notes["dataset"].removeprefix("bier_"))
    try:
        target = epath.Path(out)
        if target.exists() and (not target.is_dir() or any(target.iterdir())):
            raise UserError(f"{out} exists and is not an empty folder. Choose a new one.")
        if files.is_remote(out):
            _write_remote(dataset, name, target)
        else:
            _write_local(dataset, name, Path(out).resolve())
    except ImportError as error:
        raise UserError(f"Writing {out} needs an extra: pip install 'bier_jax[gcs]'") from error
    except OSError as error:
        raise UserError(f"Writing {out} failed: {error}. Check its space and rights.") from error
    log.info("Wrote %s images to %s.", f"{len(dataset.records):,}", out)


def _write_local(dataset: Dataset, name: str, out: Path) -> None:
    out.parent.mkdir(parents=True, exist_ok=True)
    # An existing folder may be a mount point, and a rename cannot cross into one.
    beside = out if out.exists() else out.parent
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=beside) as partial:
        _write(dataset, name, Path(partial, name, _VERSION))
        out.mkdir(exist_ok=True)
        Path(partial, name).rename(out / name)


def _write_remote(dataset: Dataset, name: str, out: epath.Path) -> None:
    """A bucket cannot rename a folder, so the file that readers look for goes last."""
    with tempfile.TemporaryDirectory(dir=files.cache_dir("datasets")) as local:
        _write(dataset, name, Path(local))
        folder = out / name / _VERSION
        folder.mkdir(parents=True, exist_ok=True)
        for path in sorted(Path(local).iterdir(), key=lambda path: path.name == INFO_FILE):
            epath.Path(path).copy(folder / path.name)


def _write(dataset: Dataset, name: str, folder: Path) -> None:
    import tensorflow_datasets as tfds

    records = dataset.records
    folder.mkdir(parents=True, exist_ok=True)
    fingerprint = records.fingerprint()
    classes, class_ids = np.unique(records.labels, return_inverse=True)
    features = {
        "image": tfds.features.Image(),
        "label": tfds.features.ClassLabel(num_classes=len(classes)),
        "role": tfds.features.Scalar(np.uint8, doc="bier_jax.data.records.Role flags"),
    }
    identity = tfds.core.DatasetIdentity(name, tfds.core.Version(_VERSION), str(folder), __name__)
    info = tfds.core.DatasetInfo(builder=identity, features=tfds.features.FeaturesDict(features))
    writer = tfds.core.SequentialWriter(info, _EXAMPLES_PER_SHARD, file_format="array_record")
    writer.initialize_splits([_SPLIT])

    def examples(indices: np.ndarray) -> list[dict[str, Any]]:
        return [
            {"image": _bytes(records, at), "label": class_ids[at], "role": records.roles[at]}
            for at in indices.tolist()
        ]

    with tqdm(total=len(records), desc="Writing", unit=" images", disable=None) as progress:
        for part in map_ahead(examples, chunks(np.arange(len(records))), ahead=thread_count()):
            writer.add_examples({_SPLIT: part})
            progress.update(len(part))
    writer.close_all()

    columns = ("paths", "labels", "roles", "boxes", "groups")
    index = {name: column for name in columns if (column := getattr(records, name)) is not None}
    np.savez_compressed(folder / INDEX_FILE, **index)
    saved = {"format_version": FORMAT_VERSION, "source_fingerprint": fingerprint}
    files.write_json(folder / NOTES_FILE, saved | {"ks": dataset.ks, "notes": dataset.notes})


def _bytes(records: Records, index: int) -> bytes:
    """A file that cannot be read is stored empty, so that it stays a named broken image."""
    try:
        return records.read(index)
    except OSError as error:
        log.warning("%s cannot be read: %s.", records.paths[index], error.strerror)
        return b""
