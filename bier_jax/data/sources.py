"""From a layout's name and a path to a data set."""

import dataclasses
import logging
import os
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from bier_jax.data.download import Download, fetch_archives, fetch_from_hub
from bier_jax.data.layouts import cars, cub, demo, inshop, omniglot, sop, tfds, vehicleid
from bier_jax.data.layouts.benchmark import log_differences
from bier_jax.data.layouts.folder import read_folder
from bier_jax.data.layouts.manifest import MANIFEST_SUFFIXES, read_manifest
from bier_jax.data.records import DEFAULT_KS, Dataset, Records, make_records
from bier_jax.errors import UserError, look_up

log = logging.getLogger(__name__)

_CUB_ARCHIVE = Download(
    "https://data.caltech.edu/records/65de6-vp158/files/CUB_200_2011.tgz",
    "0c685df5597a8b24909f6a7c9db6d11e008733779a671760afef78feb49bf081",
)
_OMNIGLOT = "https://raw.githubusercontent.com/brendenlake/omniglot/master/python"
_OMNIGLOT_ARCHIVES = (
    Download(f"{_OMNIGLOT}/images_background.zip", "68d2efa1b9178cc56df9314c21c6e718", "md5"),
    Download(f"{_OMNIGLOT}/images_evaluation.zip", "6b91aef0f799c5bb55b94e3f2daec811", "md5"),
)
_CARS_ON_THE_HUB = ("tanganke/stanford_cars", ("data/train-*.parquet", "data/test-*.parquet"))


@dataclasses.dataclass(frozen=True)
class Layout:
    """A reader of files, what to tell a user who has none, and how to fetch them if public."""

    read: Callable[[Path], Dataset]
    obtain: str
    fetch: Callable[[], Path] | None = None


def _read_own_data(root: Path) -> Dataset:
    if root.is_dir():
        records = read_folder(root)
    elif root.suffix.lower() in MANIFEST_SUFFIXES:
        records = read_manifest(root, need_labels=True)
    else:
        raise UserError(f"{root} is neither a folder nor a CSV file. Unpack it, or save it as CSV.")
    protocol = "whole" if records.boxes is None else "cropped"
    notes = {"dataset": "folder", "benchmark": False, "protocol": protocol}
    loose = records.labels == ""
    if loose.all():
        raise UserError(
            f"The images in {root} are in no class folders. Put each class in a folder of its "
            "own, or set data.root to a CSV file with the columns path and label."
        )
    if loose.any():
        notes["images_outside_class_folders"] = count = int(loose.sum())
        log.warning("Ignoring %d images in no class folder: %s", count, records.paths[loose][0])
    return Dataset(records.take(~loose), DEFAULT_KS, notes)


FILE_LAYOUTS = {
    "cub": Layout(cub.read, cub.OBTAIN, lambda: fetch_archives("cub", [_CUB_ARCHIVE])),
    "cars": Layout(cars.read, cars.OBTAIN, lambda: fetch_from_hub("cars", *_CARS_ON_THE_HUB)),
    "sop": Layout(sop.read, sop.OBTAIN),
    "inshop": Layout(inshop.read, inshop.OBTAIN),
    "vehicleid": Layout(vehicleid.read, vehicleid.OBTAIN),
    "omniglot": Layout(
        omniglot.read, omniglot.OBTAIN, lambda: fetch_archives("omniglot", _OMNIGLOT_ARCHIVES)
    ),
    "folder": Layout(
        _read_own_data, "Set data.root to a folder of class folders, or to a CSV manifest."
    ),
}
LAYOUTS = (*FILE_LAYOUTS, "tfds", "demo")


def read_dataset(layout: str, root: str, *, crop_to_box: bool = False, name: str = "") -> Dataset:
    """Reads a data set's annotations, and checks that the images they name are there.

    Args:
      layout: one of `LAYOUTS`.
      root: where the data, or `bier prepare`'s output for it, lies. If empty, a public data set
        is downloaded once.
      crop_to_box: whether a benchmark's images are cut to their annotated boxes. A manifest's
        boxes always apply.
      name: the data set's name, for the `tfds` layout.
    """
    look_up("data layout", layout, dict.fromkeys(LAYOUTS))
    root = os.path.expanduser(root)
    if layout == "tfds":
        dataset = tfds.read(root, name)
    elif root and (folder := tfds.find_version_folder(root)):
        dataset = tfds.read_version_folder(folder)
        if layout != "folder" and dataset.notes["dataset"] != layout:
            raise UserError(
                f"{root} holds the data set '{dataset.notes['dataset']}', not '{layout}'. "
                "Use the config that it was prepared with, or configs/folder.py."
            )
    elif layout == "demo":
        dataset = demo.read()
    else:
        dataset = FILE_LAYOUTS[layout].read(_local_root(layout, root))
    dataset = _apply_protocol(dataset, crop_to_box)
    log_differences(dataset.notes)
    return dataset


def list_images(paths: Sequence[str]) -> Records:
    """The images in these files, folders and manifests, in the order given, each once."""
    parts = [_list_one(os.path.expanduser(path), name_class=len(paths) > 1) for path in paths]
    if not parts:
        raise UserError("No images were given. Name image files, folders or a CSV manifest.")
    if len(parts) == 1:
        return parts[0]
    if any(part.archive is not None for part in parts):
        raise UserError("A TFDS data set cannot be mixed with other paths. Give it alone.")
    boxes = np.concatenate(
        [np.full((len(part), 4), np.nan) if part.boxes is None else part.boxes for part in parts]
    )
    records = make_records(
        np.concatenate([part.paths for part in parts]),
        np.concatenate([part.labels for part in parts]),
        boxes=None if np.isnan(boxes).all() else boxes,
        roles=np.concatenate([part.roles for part in parts]),
        groups=np.concatenate(
            [np.full(len(part), "") if part.groups is None else part.groups for part in parts]
        ),
    )
    first: dict[object, int] = {}
    for index, path in enumerate(records.paths.tolist()):
        first.setdefault((os.path.abspath(path), records.box(index)), index)
    return records.take(list(first.values()))


def _list_one(path: str, name_class: bool) -> Records:
    if os.path.isfile(path):
        if path.lower().endswith(MANIFEST_SUFFIXES):
            return read_manifest(Path(path), need_labels=False)
        return make_records([path])
    if folder := tfds.find_version_folder(path):
        return tfds.read_version_folder(folder).records
    if not os.path.isdir(path):
        raise UserError(f"{path} does not exist. Name an image, a folder or a CSV manifest.")
    records = read_folder(Path(path))
    if name_class and (records.labels == "").all():  # As in `photos/*`, expanded by the shell.
        label = os.path.basename(os.path.abspath(path))
        return dataclasses.replace(records, labels=np.full(len(records), label))
    return records


def _local_root(layout: str, root: str) -> Path:
    entry = FILE_LAYOUTS[layout]
    if not root:
        if entry.fetch is None:
            raise UserError(f"data.root is not set. {entry.obtain}")
        return entry.fetch()
    if "://" in root:
        raise UserError(
            f"{root} holds no prepared data, and image files are read from local disks only. "
            "Write it with `bier prepare`."
        )
    if not os.path.exists(root):
        raise UserError(f"data.root is {root}, which does not exist. {entry.obtain}")
    if layout != "folder" and not os.path.isdir(root):
        raise UserError(f"data.root is the file {root}. Unpack it, and give the folder.")
    return Path(os.path.abspath(root))


def _apply_protocol(dataset: Dataset, crop_to_box: bool) -> Dataset:
    """Keeps the boxes only if images are to be cut to them."""
    records, notes = dataset.records, dataset.notes
    if records.boxes is None:
        if crop_to_box:
            cause = notes.get("not_original") or (
                "This data has no boxes. Cropping needs the original annotation files, and "
                "prepared data has boxes only if it was prepared with cropping on."
            )
            raise UserError(f"Cannot crop to the boxes. {cause} Turn data.crop_to_box off.")
        return dataset
    if crop_to_box or not notes["benchmark"]:
        return Dataset(records, dataset.ks, notes | {"protocol": "cropped"})
    whole = dataclasses.replace(records, boxes=None)
    return Dataset(whole, dataset.ks, notes | {"protocol": "whole"})
