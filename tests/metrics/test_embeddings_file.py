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
        assert file["format_version"] == 1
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
    np.savez_compressed(path, embeddings=VECTORS.astype(dtype), labels=labels, unread={"a": 1})
    loaded = load_embeddings(path)
    np.testing.assert_array_equal(loaded.vectors, VECTORS)
    assert loaded.labels.tolist() == ["Škoda", "Ford"]


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"features": VECTORS}, "no array named 'embeddings'.*features"),
        ({"embeddings": VECTORS, "labels": np.array(["a", "b"], object)}, "Python objects"),
        ({"embeddings": VECTORS, "labels": [1, 2, 3]}, "2 embeddings, but its labels"),
        ({"embeddings": VECTORS[0]}, "one vector a row"),
        ({"renamed": VECTORS, "format_version": 2}, "format version 2"),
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
