"""From a layout's name and a path to a data set."""

import dataclasses
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from bier_jax.data.download import Download, fetch_archives, fetch_from_hub
from bier_jax.data.layouts import cars, cub, demo, inshop, omniglot, sop, tfds, vehicleid
from bier_jax.data.layouts.arguments import read_arguments
from bier_jax.data.layouts.benchmark import log_differences
from bier_jax.data.layouts.folder import log_unlabelled, read_folder
from bier_jax.data.layouts.manifest import MANIFEST_SUFFIXES, read_manifest
from bier_jax.data.layouts.walk import walk_images
from bier_jax.data.records import DEFAULT_KS, Dataset, Records, Role
from bier_jax.data.tables import refuse_other_table
from bier_jax.errors import UserError, look_up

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
        records, notes = _read_class_folders(root)
    elif root.suffix.lower() in MANIFEST_SUFFIXES:
        records, notes = read_manifest(root, need_labels=True)
    else:
        refuse_other_table(root)
        raise UserError(f"{root} is neither a folder nor a CSV file. Unpack it, or save it as CSV.")
    protocol = "whole" if records.boxes is None else "cropped"
    notes = {"dataset": "folder", "benchmark": False, "protocol": protocol, **notes}
    return Dataset(records, DEFAULT_KS, notes)


def _read_class_folders(root: Path) -> tuple[Records, dict[str, Any]]:
    listing = walk_images(root)
    passed_over = listing.report()
    if not listing.paths:
        raise UserError(f"There are no images in or below {root}. Check the path.")
    records, notes = read_folder(listing)
    if (records.labels == "").all():
        raise UserError(
            f"The images in {root} are in no class folders. Put each class in a folder of its "
            "own, or set data.root to a CSV file with the columns path and label."
        )
    log_unlabelled(records, notes, fate="left out")
    return records.take(records.labels != ""), notes | passed_over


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
    paths = [os.path.expanduser(path) for path in paths]
    if not paths:
        raise UserError("No images were given. Name image files, folders or a CSV manifest.")
    for path in paths:
        if not os.path.isfile(path) and (folder := tfds.find_version_folder(path)):
            if len(paths) > 1:
                raise UserError("A TFDS data set cannot be mixed with other paths. Give it alone.")
            return tfds.read_version_folder(folder).records
        if not os.path.lexists(path):
            raise UserError(f"{path} does not exist. Name an image, a folder or a CSV manifest.")
    return read_arguments(paths)


def scored_rows(records: Records) -> np.ndarray:
    """The labelled rows of the test part, else of the validation part, else of all the data.

    Where some of them are marked as only query or only gallery, those with no mark are left out.
    """
    labelled = records.labels != ""
    parts = (labelled & records.has(role) for role in (Role.TEST, Role.VALIDATION))
    scored = next((part for part in parts if part.any()), labelled)
    if (records.has(Role.QUERY) != records.has(Role.GALLERY))[scored].any():
        scored &= records.has(Role.QUERY | Role.GALLERY)
    return np.flatnonzero(scored)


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
