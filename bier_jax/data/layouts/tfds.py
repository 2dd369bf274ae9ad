"""TensorFlow Datasets in ArrayRecord files, `bier prepare`'s output among them."""

import hashlib
import io
import os
import re

import numpy as np
from etils import epath
from tqdm import tqdm

from bier_jax import files
from bier_jax.data.array_records import ArrayRecords
from bier_jax.data.batches import chunks, map_ahead, thread_count
from bier_jax.data.layouts import cars, cub, omniglot, sop
from bier_jax.data.layouts.benchmark import split_by_class_id
from bier_jax.data.records import DEFAULT_KS, Dataset, Role, make_records
from bier_jax.errors import UserError, check_format_version

FORMAT_VERSION = 1
INFO_FILE = "dataset_info.json"
# `bier prepare` adds these, so that opening its output does not read every example.
NOTES_FILE = "bier_notes.json"
INDEX_FILE = "bier_index.npz"

_LABEL_FEATURES = ("label", "class_id")
_VERSION = re.compile(r"\d+\.\d+\.\d+")
_ENTRIES_SEARCHED = 20
_BENCHMARKS = {
    "caltech_birds2011": cub.BENCHMARK,
    "cars196": cars.BENCHMARK,
    "stanford_online_products": sop.BENCHMARK,
    "omniglot": omniglot.BENCHMARK,
}
_ROLES = {"train": Role.TRAIN, "validation": Role.VALIDATION, "test": Role.TEST}


def read(root: str, name: str) -> Dataset:
    """The data set `name[/config][:version]` in the data folder `root`."""
    root = root or os.environ.get("TFDS_DATA_DIR") or os.path.expanduser("~/tensorflow_datasets")
    place = os.path.join(root, *name.split(":"))
    folder = find_version_folder(place)
    if folder is None and not name:
        raise UserError(f"{root} is not one TFDS data set. Set data.name to the one to use.")
    if folder is None:
        raise UserError(
            f"There is no prepared data set in {place}. Where TensorFlow is installed, run: "
            f"tfds build {name} --file_format=array_record --data_dir={root}"
        )
    return read_version_folder(folder)


def find_version_folder(root: str) -> epath.Path | None:
    """`root` if it is a TFDS version folder, or the newest in `root` or `root/name`, or None."""
    try:
        top = epath.Path(root)
        if _is_version_folder(top):
            return top
        children = _children(top)
    except ImportError as error:
        raise UserError(f"Reading {root} needs an extra: pip install 'bier_jax[gcs]'") from error
    found = _versions(children)
    if not found and len(children) <= _ENTRIES_SEARCHED:
        found = _versions([grandchild for child in children for grandchild in _children(child)])
    if len(names := {folder.parent.name for folder in found}) > 1:
        raise UserError(
            f"{root} holds several TFDS data sets: {', '.join(sorted(names))}. Name one of them."
        )
    return max(found, key=lambda folder: list(map(int, folder.name.split("."))), default=None)


def read_version_folder(folder: epath.Path) -> Dataset:
    info = files.read_json(folder / INFO_FILE)
    if "array_record" not in (info.get("fileFormat"), *info.get("alternativeFileFormats", ())):
        raise UserError(
            f"{folder} is in the {info.get('fileFormat', 'tfrecord')} format, not ArrayRecord. "
            "Where TensorFlow is installed, run: tfds convert_format "
            f"--dataset_version_dir={folder} --out_file_format=array_record"
        )
    return _read_prepared(folder) if (folder / NOTES_FILE).exists() else _read_stock(folder)


def _children(folder: epath.Path) -> list[epath.Path]:
    try:
        return [child for child in folder.iterdir() if not child.name.startswith(".")]
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return []


def _versions(paths: list[epath.Path]) -> list[epath.Path]:
    return [path for path in paths if _VERSION.fullmatch(path.name) and _is_version_folder(path)]


def _is_version_folder(folder: epath.Path) -> bool:
    return (folder / INFO_FILE).exists() and (folder / "features.json").exists()


def _read_prepared(folder: epath.Path) -> Dataset:
    saved = files.read_json(folder / NOTES_FILE)
    check_format_version(saved["format_version"], FORMAT_VERSION, folder)
    if not (folder / INDEX_FILE).exists():
        raise UserError(f"{folder / INDEX_FILE} is missing. Copy or prepare the data set again.")
    with np.load(io.BytesIO((folder / INDEX_FILE).read_bytes())) as index:
        records = make_records(
            index["paths"],
            index["labels"],
            boxes=index.get("boxes"),
            roles=index["roles"],
            groups=index.get("groups"),
            archive=ArrayRecords(folder, identity=saved["source_fingerprint"]),
        )
    return Dataset(records, tuple(saved["ks"]), saved["notes"])


def _read_stock(folder: epath.Path) -> Dataset:
    archive = ArrayRecords(folder)
    labels = _labels(archive)
    labelled = ~np.isin(labels, ("-1", ""))  # TFDS gives -1 where a split's labels are secret.
    if not labelled.any():
        raise UserError(f"No example in {folder} has a label. Choose a data set with labels.")
    paths = [
        f"{archive.name}/{split}/{number}"
        for split, size in zip(archive.splits, archive.sizes, strict=True)
        for number in range(size)
    ]
    roles = np.repeat([_ROLES.get(split, Role.TRAIN) for split in archive.splits], archive.sizes)
    known = _BENCHMARKS.get(archive.name)
    trained = set(labels[labelled & (roles == Role.TRAIN)].tolist())
    scored = set(labels[labelled & (roles != Role.TRAIN)].tolist())
    # TFDS's own split is kept only where it is by class.
    if not trained or not scored or trained & scored:
        roles[:] = Role.NONE
        if known:
            roles = split_by_class_id(labels.astype(int) + 1, known.official["train"][1])
    records = make_records(paths, labels, roles=roles, archive=archive).take(labelled)
    if known:
        return known.describe(records)
    notes = {"dataset": archive.name, "benchmark": False, "protocol": "whole"}
    return Dataset(records, DEFAULT_KS, notes)


def _labels(archive: ArrayRecords) -> np.ndarray:
    """Each example's label. Finding them reads the whole data set, so they are cached."""
    key = next((key for key in _LABEL_FEATURES if key in archive.features), None)
    if key is None:
        raise UserError(
            f"The data set in {archive.folder} has no 'label', only "
            f"{', '.join(archive.features)}. Choose one with a label for each image."
        )
    stamp = hashlib.sha256(archive.stamp().encode()).hexdigest()[:32]
    cache = files.cache_dir("surveys") / f"{stamp}-labels.npy"
    if (saved := files.read_cached(cache, np.load)) is not None:
        return saved
    parts = chunks(np.arange(len(archive)), 256)
    texts = map_ahead(
        lambda rows: [archive.text(row, key) for row in rows.tolist()],
        parts,
        ahead=2 * thread_count(),
    )
    progress = tqdm(texts, "Reading labels", len(parts), leave=False, disable=None)
    labels = np.array([text for part in progress for text in part], str)
    with files.atomic(cache) as partial:
        np.save(partial, labels)
    return labels
