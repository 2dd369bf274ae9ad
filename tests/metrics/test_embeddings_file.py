import zipfile

import numpy as np
import pytest

from bier_jax.errors import UserError
from bier_jax.metrics.embeddings import Embeddings, load_embeddings, save_embeddings

VECTORS = np.arange(6, dtype=np.float32).reshape(2, 3)


def test_round_trip_needs_no_pickle(tmp_path):
    path = tmp_path / "new" / "vectors.npz"
    labels = np.array(["Škoda", "Ford"], dtype=object)
    save_embeddings(path, Embeddings(VECTORS, labels, ["a.jpg", "b.jpg"], "abc", (1, 2)))
    with np.load(path, allow_pickle=False) as file:
        assert file["format_version"] == 2
        np.testing.assert_array_equal(file["embeddings"], VECTORS, strict=True)
    loaded = load_embeddings(path)
    np.testing.assert_array_equal(loaded.vectors, VECTORS, strict=True)
    assert (list(loaded.labels), list(loaded.paths)) == (["Škoda", "Ford"], ["a.jpg", "b.jpg"])
    assert (loaded.model_id, loaded.group_sizes) == ("abc", (1, 2))
    assert list(path.parent.iterdir()) == [path]


def test_unknown_fields_stay_unknown(tmp_path):
    save_embeddings(tmp_path / "bare.npz", Embeddings(VECTORS))
    loaded = load_embeddings(tmp_path / "bare.npz")
    assert (loaded.labels, loaded.paths, loaded.model_id, loaded.group_sizes) == (None,) * 4


@pytest.mark.parametrize("dtype", [np.float16, np.float64])
def test_another_librarys_file(tmp_path, dtype):
    path = tmp_path / "other.npz"
    labels = ["Škoda".encode(), b"Ford"]
    notes = {"unread": {"a": 1}, "split": "train"}
    np.savez_compressed(path, embeddings=VECTORS.astype(dtype), labels=labels, **notes)
    loaded = load_embeddings(path)
    np.testing.assert_array_equal(loaded.vectors, VECTORS)
    assert (loaded.labels.tolist(), loaded.split) == (["Škoda", "Ford"], None)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"features": VECTORS}, "no array named 'embeddings'.*features"),
        ({"embeddings": VECTORS, "labels": np.array(["a", "b"], object)}, "Python objects"),
        ({"embeddings": VECTORS, "labels": [1, 2, 3]}, "2 embeddings, but its labels"),
        ({"embeddings": VECTORS[0]}, "one vector a row"),
        ({"renamed": VECTORS, "format_version": 3}, "format version 3"),
        ({"embeddings": VECTORS, "group_sizes": 2}, "group_sizes.*sum to 3"),
        ({"embeddings": VECTORS, "group_sizes": [1.5, 1.5]}, "group_sizes.*sum to 3"),
        ({"embeddings": VECTORS, "group_sizes": "3"}, "group_sizes.*sum to 3"),
        ({"embeddings": VECTORS, "groups": "clip"}, "groups.*one for each"),
        ({"embeddings": VECTORS, "boxes": [0, 0, 1, 1]}, "boxes.*4 numbers"),
        ({"embeddings": VECTORS, "model_id": ["a", "b"]}, "model_id.*one string"),
    ],
)
def test_wrong_contents_are_named(tmp_path, arrays, message):
    np.savez(tmp_path / "bad.npz", **arrays)
    with pytest.raises(UserError, match=message):
        load_embeddings(tmp_path / "bad.npz")


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[: len(data) // 2],
        lambda data: data.replace(VECTORS.tobytes(), (VECTORS + 1).tobytes()),
    ],
    ids=["empty", "cut short", "changed"],
)
def test_a_damaged_file_is_named(tmp_path, damage):
    path = tmp_path / "vectors.npz"
    save_embeddings(path, Embeddings(VECTORS))
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(UserError, match=r"vectors\.npz is damaged"):
        load_embeddings(path)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(UserError, match=r"no file .*absent\.npz"):
        load_embeddings(tmp_path / "absent.npz")


def test_boxes_groups_and_the_folder_are_stored_and_follow_their_rows(tmp_path):
    boxes = np.array([[np.nan] * 4, [1, 2, 3, 4]], np.float32)
    labels = [2**70 + 1, 2**70]
    stored = Embeddings(VECTORS, labels, boxes=boxes, groups=["clip", None], paths_folder="/data")
    save_embeddings(tmp_path / "vectors.npz", stored)
    taken = load_embeddings(tmp_path / "vectors.npz").take([1, 0])
    np.testing.assert_array_equal(taken.vectors, VECTORS[::-1])
    np.testing.assert_array_equal(taken.boxes, boxes[::-1], strict=True)
    assert list(map(int, taken.labels)) == labels[::-1]
    assert (taken.groups.tolist(), taken.paths, taken.paths_folder) == (["", "clip"], None, "/data")


def test_a_scalar_group_size_is_one_learner(tmp_path):
    np.savez(tmp_path / "old.npz", embeddings=VECTORS, group_sizes=3, format_version=1)
    assert load_embeddings(tmp_path / "old.npz").group_sizes == (3,)


def test_another_kind_of_file_is_told_what_to_be_saved_as(tmp_path):
    np.save(tmp_path / "vectors.npy", VECTORS)
    np.savetxt(tmp_path / "vectors.csv", VECTORS)
    for name, member in (("vectors.xlsx", "xl/workbook.xml"), ("vectors.pt", "archive/data.pkl")):
        with zipfile.ZipFile(tmp_path / name, "w") as archive:
            archive.writestr(member, "")
    for path in tmp_path.iterdir():
        with pytest.raises(UserError, match=r"is not an \.npz file\. Save .*np\.savez"):
            load_embeddings(path)
