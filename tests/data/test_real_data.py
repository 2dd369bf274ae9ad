"""The published counts, on real files. These run only where BIER_TEST_DATA names their folder."""

import shutil

import numpy as np
import pytest

from bier_jax.data.batches import decode_batches
from bier_jax.data.decode import Geometry
from bier_jax.data.layouts import vehicleid
from bier_jax.data.records import Role
from bier_jax.data.sources import list_images, read_dataset


def counts(dataset):
    assert dataset.notes["official_counts"]
    return [dataset.records.has(role).sum() for role in (Role.TRAIN, Role.TEST)]


def test_cub_index(real_data, tmp_path):
    folder = shutil.copytree(real_data("annotations") / "CUB_200_2011", tmp_path / "cub")
    for name in (folder / "images.txt").read_text().split()[1::2]:
        (folder / "images" / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / "images" / name).touch()
    assert counts(read_dataset("cub", str(folder))) == [5_864, 5_924]


def test_cub_boxes_fit_the_original_images(real_data):
    records = read_dataset("cub", str(real_data("cub_sample")), crop_to_box=True).records
    assert not any(broken for *_, broken in decode_batches(records, Geometry(16), 64))


@pytest.mark.parametrize(
    ("layout", "folder", "expected"),
    [("cars", "cars196", [8_054, 8_131]), ("omniglot", "omniglot", [19_280, 13_180])],
)
def test_counts(real_data, layout, folder, expected):
    assert counts(read_dataset(layout, str(real_data(folder)))) == expected


def test_vehicleid_list(real_data):
    path = real_data("annotations") / "VehicleID/train_test_split/test_list_800.txt"
    names, vehicles = zip(*vehicleid.read_list(path), strict=True)
    assert (len(set(names)), len(set(vehicles))) == (6_493, 800)


def test_all_formats_load_and_the_eight_orientations_agree(real_data):
    records = list_images([str(real_data("formats"))])
    ((_, pixels, broken),) = decode_batches(records, Geometry(32), 1000)
    assert not broken
    scenes = pixels[records.labels == "exif"].astype(int)
    # Each file shows its own digit, so they differ a little.
    assert len(scenes) == 8 and np.abs(scenes - scenes[0]).mean(axis=(1, 2, 3)).max() < 5
