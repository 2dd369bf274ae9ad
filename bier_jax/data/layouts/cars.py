"""Cars-196 in each layout that people have. Its two halves are merged, then split by class id."""

import hashlib
import os
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from bier_jax import files
from bier_jax.data.download import build_once
from bier_jax.data.layouts.benchmark import Benchmark, split_by_class_id
from bier_jax.data.layouts.walk import walk_images
from bier_jax.data.locate import find_file, locate_images, require_file
from bier_jax.data.records import Box, Dataset, file_stamp, make_records
from bier_jax.data.tables import IMAGE_NAME, INTEGER, NUMBER, read_columns, to_integer, to_number
from bier_jax.errors import UserError

BENCHMARK = Benchmark(
    "cars", ks=(1, 2, 4, 8, 16, 32), official={"train": (8_054, 98), "test": (8_131, 98)}
)
OBTAIN = (
    "Get a copy with cars_train/, cars_test/, devkit/ and cars_test_annos_withlabels.mat, or "
    "leave data.root empty to download one."
)
_HALVES = ("train", "test")
_BOX_FIELDS = ("bbox_x1", "bbox_y1", "bbox_x2", "bbox_y2")


class _Car(NamedTuple):
    path: str
    class_id: int
    box: Box | None


def read(root: Path) -> Dataset:
    cars = _read_any_layout(root)
    class_ids = [car.class_id for car in cars]
    boxes = [car.box for car in cars if car.box]
    records = make_records(
        [car.path for car in cars],
        class_ids,
        boxes=boxes or None,
        roles=split_by_class_id(class_ids, 98),
    )
    return BENCHMARK.describe(records)


def _read_any_layout(root: Path) -> list[_Car]:
    annotations = find_file(root, "cars_annos.mat")
    if annotations and (images := find_file(root, "car_ims")):
        return _read_mat(annotations, images)
    if find_file(root, "anno_train.csv"):
        return _read_class_folders(root)
    if find_file(root, "cars_train_annos.mat"):
        return _read_devkit(root)
    if _parquet_files(root, "train"):
        return _read_parquet(root)
    if annotations:
        raise UserError(
            f"{annotations} names images in car_ims/, which this copy lacks; its names match "
            f"none in cars_train/ or cars_test/, so those have no labels. {OBTAIN}"
        )
    raise UserError(f"There are no Cars-196 annotations in or below {root}. {OBTAIN}")


def _read_devkit(root: Path) -> list[_Car]:
    # The devkit's own test file has no classes, which `_read_mat` explains.
    test = find_file(root, "cars_test_annos_withlabels.mat") or require_file(
        root, "cars_test_annos_withlabels.mat", "cars_test_annos.mat", mend=OBTAIN
    )
    train = require_file(root, "cars_train_annos.mat", mend=OBTAIN)
    return [
        *_read_mat(train, require_file(root, "cars_train", mend=OBTAIN)),
        *_read_mat(test, require_file(root, "cars_test", mend=OBTAIN)),
    ]


def _read_mat(path: Path, images: Path) -> list[_Car]:
    import scipy.io

    try:
        rows = np.atleast_1d(scipy.io.loadmat(path, squeeze_me=True)["annotations"])
    except Exception as error:  # SciPy raises many kinds on a damaged file.
        raise UserError(f"{path} holds no readable annotations ({error}). {OBTAIN}") from error
    fields = rows.dtype.names or ()
    name_field = "fname" if "fname" in fields else "relative_im_path"
    for field in ("class", name_field, *_BOX_FIELDS):
        if field not in fields:
            raise UserError(f"{path} has no '{field}' field. {OBTAIN}")
    if (images / images.name).is_dir():
        images /= images.name
    names = [os.path.basename(str(name)) for name in rows[name_field]]
    paths = locate_images(images, names, listed_in=path, mend=OBTAIN)
    return [
        _Car(image, int(row["class"]), _box(*(row[field] for field in _BOX_FIELDS)))
        for image, row in zip(paths, rows, strict=True)
    ]


def _box(x1: Any, y1: Any, x2: Any, y2: Any) -> Box:
    """From MATLAB's pixels, which count from 1, include both ends and may be uint8."""
    return float(x1) - 1, float(y1) - 1, float(x2), float(y2)


def _read_class_folders(root: Path) -> list[_Car]:
    """Images are found by file name, as the folders do not spell every class as names.csv does."""
    images = require_file(root, "car_data", mend=OBTAIN)
    cars = []
    for half in _HALVES:
        table = require_file(root, f"anno_{half}.csv", mend=OBTAIN)
        folder = require_file(images, half, mend=OBTAIN)
        on_disk = {os.path.basename(path).lower(): path for path in walk_images(folder).paths}
        names, *corners, class_ids = read_columns(
            table, IMAGE_NAME, *[NUMBER] * 4, INTEGER, example="00001.jpg,39,116,569,375,14"
        )
        found = [on_disk.get(name.lower(), name) for name in names]
        paths = locate_images(folder, found, listed_in=table, mend=OBTAIN)
        for path, class_id, *box in zip(paths, class_ids, *corners, strict=True):
            cars.append(_Car(path, to_integer(class_id), _box(*map(to_number, box))))
    return cars


def _parquet_files(root: Path, half: str) -> list[Path]:
    for folder in ("", "data/", "*/data/"):
        if found := sorted(root.glob(f"{folder}{half}-*.parquet")):
            return found
    return []


def _read_parquet(root: Path) -> list[_Car]:
    """Parquet has no fast access to single rows, so the images are unpacked into the cache once."""
    shards = {half: _parquet_files(root, half) for half in _HALVES}
    if not shards["test"]:
        raise UserError(f"{root} has train-*.parquet but no test-*.parquet. {OBTAIN}")
    stamps = [(path.name, file_stamp(path)) for half in _HALVES for path in shards[half]]
    key = hashlib.sha256(ascii(stamps).encode()).hexdigest()[:16]
    folder = build_once(
        files.cache_dir("datasets") / f"cars-unpacked-{key}", lambda out: _unpack(shards, out)
    )
    index = files.read_json(folder / "index.json")
    return [_Car(str(folder / name), class_id, None) for name, class_id in index.items()]


def _unpack(shards: dict[str, list[Path]], out: Path) -> None:
    import pyarrow
    import pyarrow.parquet

    index: dict[str, int] = {}
    for half, paths in shards.items():
        (out / half).mkdir()
        for path in paths:
            try:
                for batch in pyarrow.parquet.ParquetFile(path).iter_batches(batch_size=64):
                    for row in batch.to_pylist():
                        name = f"{half}/{len(index) + 1:05d}.jpg"
                        (out / name).write_bytes(row["image"]["bytes"])
                        index[name] = row["label"] + 1
            except (pyarrow.ArrowException, KeyError, TypeError) as error:
                raise UserError(
                    f"{path} is not a table of 'image' and 'label' ({error}). {OBTAIN}"
                ) from error
    files.write_json(out / "index.json", index)
