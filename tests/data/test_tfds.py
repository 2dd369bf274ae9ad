"""Stock TFDS data sets, and `prepare`'s."""

import io
import json
import sys

import numpy as np
import pytest
import tensorflow_datasets as tfds
from etils import epath
from PIL import Image

from bier_jax.data import prepare as prepare_module
from bier_jax.data.decode import Geometry
from bier_jax.data.prepare import prepare
from bier_jax.data.records import Dataset, Records, Role
from bier_jax.data.sources import list_images, read_dataset
from bier_jax.data.store import open_store
from bier_jax.errors import UserError


def grey_png(level):
    buffer = io.BytesIO()
    Image.new("L", (4, 4), level).save(buffer, "PNG")
    return buffer.getvalue()


def write_stock(root, name, splits, label="label", version="1.0.0"):
    """A data set as TFDS itself writes it. Each image is grey at the level of its label."""
    folder = root / name / version
    folder.mkdir(parents=True)
    features = {"image": tfds.features.Image(), label: tfds.features.ClassLabel(num_classes=200)}
    identity = tfds.core.DatasetIdentity(name, tfds.core.Version(version), str(folder), __name__)
    info = tfds.core.DatasetInfo(builder=identity, features=tfds.features.FeaturesDict(features))
    writer = tfds.core.SequentialWriter(info, 2, file_format="array_record")
    writer.initialize_splits(list(splits))
    for split, labels in splits.items():
        examples = [{"image": grey_png(max(value, 0)), label: value} for value in labels]
        writer.add_examples({split: examples})
    writer.close_all()
    return folder


def stored(records):
    return open_store(records, Geometry(8), mode="device", device_bytes=0)


def test_a_classification_split_is_merged_and_unlabelled_examples_are_dropped(tmp_path):
    write_stock(tmp_path, "toys", {"train": [9]}, version="1.9.0")
    write_stock(tmp_path, "toys", {"train": [1, 2, 3], "test": [-1, 2, 50]}, version="1.10.0")
    records = read_dataset("tfds", str(tmp_path), name="toys").records
    assert records.labels.tolist() == ["1", "2", "3", "2", "50"]
    assert not records.roles.any()
    assert stored(records.take([4, 0])).pixels[:, 0, 0, 0].tolist() == [50, 1]
    assert len(read_dataset("tfds", str(tmp_path), name="toys:1.9.0").records) == 1


@pytest.mark.parametrize(
    ("name", "label", "splits", "is_test"),
    [
        ("cars196", "label", {"train": [97, 98], "test": [98, 0]}, [0, 1, 1, 0]),
        ("caltech_birds2011", "label", {"train": [99, 100], "test": [99]}, [0, 1, 0]),
        ("stanford_online_products", "class_id", {"train": [0, 1], "test": [2]}, [0, 0, 1]),
        ("omniglot", "label", {"train": [0], "test": [1], "small1": [0]}, [0, 1]),
    ],
)
def test_benchmarks_get_their_zero_shot_split(tmp_path, name, label, splits, is_test):
    write_stock(tmp_path, name, splits, label)
    dataset = read_dataset("tfds", str(tmp_path), name=name)
    assert dataset.records.roles.tolist() == [Role.TEST if test else Role.TRAIN for test in is_test]
    assert dataset.notes["benchmark"]


@pytest.mark.parametrize("kept", [0, 20, -3])
def test_a_truncated_cache_of_labels_is_rebuilt(tmp_path, cache, kept):
    write_stock(tmp_path, "toys", {"train": [1, 2, 3]})
    read_dataset("tfds", str(tmp_path), name="toys")
    (saved,) = cache.glob("surveys/*")
    whole = saved.read_bytes()
    saved.write_bytes(whole[:kept])
    assert read_dataset("tfds", str(tmp_path), name="toys").records.labels.tolist() == list("123")
    assert saved.read_bytes() == whole


def test_data_sets_that_cannot_be_used_say_what_to_do(tmp_path):
    with pytest.raises(UserError, match="tfds build toys --file_format=array_record"):
        read_dataset("tfds", str(tmp_path), name="toys")
    folder = write_stock(tmp_path, "toys", {"train": [1]}, label="colour")
    with pytest.raises(UserError, match="no 'label', only colour, image"):
        read_dataset("tfds", str(tmp_path), name="toys")
    next(folder.glob("*.array_record*")).unlink()
    with pytest.raises(UserError, match=r"array_record-0+ is missing"):
        read_dataset("tfds", str(tmp_path), name="toys")
    info = folder / "dataset_info.json"
    info.write_text(json.dumps(json.loads(info.read_text()) | {"fileFormat": "tfrecord"}))
    with pytest.raises(UserError, match=r"tfds convert_format .*--out_file_format=array_record"):
        read_dataset("tfds", str(tmp_path), name="toys")


@pytest.fixture
def dataset(photos):
    """A cropped benchmark with one broken image."""
    (photos / "b" / "1.png").write_bytes(b"")
    rows = [
        f"{label}/{n}.png,{label}é,{'train' if label == 'a' else 'test'},{n},1,15,12,g{n}\n"
        for label in "cab"
        for n in range(7)
    ]
    (photos / "list.csv").write_text(
        "path,label,split,x1,y1,x2,y2,group\n" + "".join(rows), "utf-8"
    )
    records = read_dataset("folder", str(photos / "list.csv")).records
    return Dataset(records, (1, 3), {"dataset": "cub", "benchmark": True, "protocol": "cropped"})


def test_prepared_data_is_the_same_data(dataset, tmp_path, monkeypatch):
    monkeypatch.setattr(prepare_module, "_EXAMPLES_PER_SHARD", 8)
    out = str(tmp_path / "out")
    prepare(dataset, out)
    expected = stored(dataset.records)
    for layout, name in (("cub", ""), ("folder", ""), ("tfds", "bier_cub")):
        again = read_dataset(layout, out, crop_to_box=True, name=name)
        assert (again.ks, again.notes) == (dataset.ks, dataset.notes)
        for column in ("paths", "labels", "boxes", "roles", "groups"):
            np.testing.assert_array_equal(
                getattr(again.records, column), getattr(dataset.records, column)
            )
    found = stored(list_images([out]))
    np.testing.assert_array_equal(found.pixels, expected.pixels)
    assert found.survey.content_id == expected.survey.content_id
    assert found.survey.broken == expected.survey.broken != {}
    assert read_dataset("cub", out).notes["protocol"] == "whole"
    with pytest.raises(UserError, match="holds the data set 'cub', not 'cars'"):
        read_dataset("cars", out)


def test_tfds_itself_reads_prepared_data(dataset, tmp_path):
    prepare(dataset, tmp_path / "out")
    source = tfds.builder_from_directory(tmp_path / "out/bier_cub/1.0.0").as_data_source("examples")
    assert len(source) == 21
    assert (source[0]["image"].shape, source[0]["label"]) == ((16, 20, 3), 2)


def test_the_copy_for_a_bucket_is_complete(dataset, tmp_path):
    prepare_module._write_remote(dataset, "bier_cub", epath.Path(tmp_path / "bucket"))
    records = read_dataset("cub", str(tmp_path / "bucket")).records
    assert records.read(20) == dataset.records.read(20)


def test_prepare_never_overwrites_and_leaves_nothing_when_stopped(dataset, photos, monkeypatch):
    with pytest.raises(UserError, match="not an empty folder"):
        prepare(dataset, photos)

    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(Records, "read", interrupt)
    with pytest.raises(KeyboardInterrupt):
        prepare(dataset, photos.parent / "out")
    assert list(photos.parent.iterdir()) == [photos]


def test_preparing_without_array_record_says_so(dataset, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "array_record", None)
    with pytest.raises(UserError, match="no build for Windows"):
        prepare(dataset, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_damaged_shard_and_a_later_format_are_refused(dataset, tmp_path):
    prepare(dataset, tmp_path / "out")
    folder = tmp_path / "out/bier_cub/1.0.0"
    shard = next(folder.glob("*.array_record*"))
    shard.write_bytes(shard.read_bytes()[:5000])
    with pytest.raises(UserError, match="prepare the data set again"):
        stored(read_dataset("cub", str(folder)).records)
    (folder / "bier_notes.json").write_text('{"format_version": 99}')
    with pytest.raises(UserError, match="format version 99"):
        read_dataset("cub", str(folder))
