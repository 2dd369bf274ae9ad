import io
import json
import os
import subprocess
import sys

import jax
import numpy as np
import pytest
from PIL import Image

from bier_jax.errors import UserError
from bier_jax.export.write import export
from bier_jax.metrics.embeddings import Embeddings, save_embeddings
from bier_jax.model.extractor import VectorExtractor
from bier_jax.outputs import check_output
from bier_jax.report.search_page import write_search_page

NAMES = {"embeddings": "a.npz", "onnx": "a.onnx", "stablehlo": "a.bin", "search page": "a.html"}
VECTORS = Embeddings(np.eye(2), model_id="abc")


@pytest.fixture(scope="module")
def ours(tmp_path_factory):
    folder = tmp_path_factory.mktemp("outputs")
    save_embeddings(folder / "a.npz", VECTORS)
    write_search_page(folder / "a.html", [])
    notes = {"model_id": "abc", "resize": "4", "fit": "crop"}
    for kind in ("onnx", "stablehlo"):
        out, inputs = folder / NAMES[kind], VectorExtractor(4).inputs
        export(lambda x: 2 * x, inputs, out, format=kind, metadata=notes)
    return folder


@pytest.fixture(scope="module")
def foreign():
    import onnx

    photo, arrays = io.BytesIO(), io.BytesIO()
    Image.new("L", (4, 4)).save(photo, "JPEG")
    np.savez(arrays, embeddings=np.eye(2), labels=[1, 2])
    model = onnx.helper.make_model(onnx.GraphProto(), producer_name="pytorch")
    program = jax.export.export(jax.jit(lambda x: x + 1))(1.0).serialize()
    page = b"<!doctype html><title>Search results</title>"
    return [photo.getvalue(), arrays.getvalue(), model.SerializeToString(), program, page, b"[]"]


@pytest.mark.parametrize("kind", NAMES)
def test_only_a_new_or_empty_file_or_our_own_of_that_kind_may_be_replaced(
    ours, foreign, tmp_path, kind
):
    check_output(ours / NAMES[kind], kind)
    path = tmp_path / "new" / NAMES[kind]
    check_output(path, kind)
    path.touch()
    check_output(path, kind)
    other_kinds = [(ours / name).read_bytes() for other, name in NAMES.items() if other != kind]
    for content in [*foreign, *other_kinds]:
        path.write_bytes(content)
        with pytest.raises(UserError, match=r"exists and is not .* Give another name"):
            check_output(path, kind)
        assert path.read_bytes() == content


def test_the_notes_beside_a_stablehlo_file_replace_nothing_else(tmp_path):
    (tmp_path / "config.json").write_text('{"model_id": "abc", "fit": "crop", "mean": [0, 0, 0]}')
    with pytest.raises(UserError, match=r"config\.json exists"):
        check_output(tmp_path / "config", "stablehlo")


def test_a_folder_a_pipe_or_a_wrong_suffix_is_refused(tmp_path):
    os.mkfifo(tmp_path / "pipe.npz")
    (tmp_path / "folder.npz").mkdir()
    for name in ("pipe.npz", "folder.npz", "a.npy"):
        with pytest.raises(UserError, match=r"name of a \.npz file"):
            check_output(tmp_path / name, "embeddings")


@pytest.mark.parametrize("separate_gallery", [False, True])
def test_a_runs_own_files_are_kept_and_a_users_gallery_may_lie_beside_them(
    tmp_path, separate_gallery
):
    for name in ("embeddings.npz", "gallery.npz"):
        save_embeddings(tmp_path / name, VECTORS)
        check_output(tmp_path / name, "embeddings")
    record = {"format_version": 1, "config": {}, "data_id": "", "weights_id": "", "steps": 1}
    (tmp_path / "config.json").write_text(json.dumps(record))
    results = {"queries": 5, "queries_without_match": 1, "data": {"test_images": 6}}
    results["data"]["test_images"] += 4 * separate_gallery
    (tmp_path / "results.json").write_text(json.dumps(results))
    kept = {"embeddings.npz": "embeddings", "report.html": "search page"}
    if separate_gallery:
        kept["gallery.npz"] = "embeddings"
    else:
        check_output(tmp_path / "gallery.npz", "embeddings")
    for name, kind in kept.items():
        with pytest.raises(UserError, match="belongs to the run"):
            check_output(tmp_path / name, kind)


def test_checking_needs_no_jax():
    code = "import sys, bier_jax.outputs; assert 'jax' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
