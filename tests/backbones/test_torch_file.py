"""The files here are written by hand. `test_parity.py` reads ones that PyTorch wrote."""

import pickle
import zipfile

import numpy as np
import pytest

from bier_jax.backbones.torch_file import read_state_dict

STORAGE = np.arange(7, dtype="<f4")


def state_dict(offset=1):
    """In pickle's text protocol: {"w": a 3x2 view of storage "0", with strides (1, 3)}."""
    storage = "(Vstorage\nctorch\nFloatStorage\nV0\nVcpu\nI7\ntQ"
    tensor = f"ctorch._utils\n_rebuild_tensor_v2\n({storage}I{offset}\n(I3\nI2\nt(I1\nI3\ntI00\ntR"
    return f"(Vw\n{tensor}d.".encode()


def write_archive(path, pickled):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("model/data.pkl", pickled)
        archive.writestr("model/data/0", STORAGE.tobytes())


def write_stream(path, pickled):
    header = b"".join(map(pickle.dumps, (0x1950A86A20F9469CFC6C, 1001, {"little_endian": True})))
    storages = pickle.dumps(["0"]) + len(STORAGE).to_bytes(8, "little") + STORAGE.tobytes()
    path.write_bytes(header + pickled + storages)


pytestmark = pytest.mark.parametrize("write", [write_archive, write_stream])


def test_tensors_are_views_of_their_storage(write, tmp_path):
    write(tmp_path / "w.pth", state_dict())
    assert read_state_dict(tmp_path / "w.pth")["w"].tolist() == [[1, 4], [2, 5], [3, 6]]


def test_a_view_beyond_its_storage_is_refused(write, tmp_path):
    write(tmp_path / "w.pth", state_dict(offset=2))
    with pytest.raises(ValueError, match="size of buffer"):
        read_state_dict(tmp_path / "w.pth")


def test_pickled_code_is_not_run(write, tmp_path, capsys):
    write(tmp_path / "w.pth", b"cbuiltins\nprint\n(Vran\ntR.")
    with pytest.raises(pickle.UnpicklingError, match=r"builtins\.print"):
        read_state_dict(tmp_path / "w.pth")
    assert not capsys.readouterr().out


def test_tensors_that_are_not_wanted_are_not_taken(write, tmp_path):
    write(tmp_path / "w.pth", state_dict(offset=2))
    assert read_state_dict(tmp_path / "w.pth", wanted=lambda name: name != "w") == {}
