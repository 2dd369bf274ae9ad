import numpy as np
import pytest
from PIL import Image

from bier_jax.data.records import make_records
from bier_jax.errors import UserError
from bier_jax.report import thumbnails


def test_boxes_of_one_file_keep_their_own_pictures(tmp_path):
    paths, labels = np.array([str(tmp_path / "pair.png")] * 2), np.array(["a", "a"])
    Image.linear_gradient("L").save(paths[0])
    records = make_records(paths, labels, boxes=[[0, 0, 50, 50], [0, 200, 50, 250]])
    pictures = thumbnails.row_thumbnails(records, paths, labels, [1, 0])
    assert pictures == thumbnails.thumbnails(records, [0, 1])
    assert pictures[0] != pictures[1]


def test_a_report_starts_no_download(tmp_path, monkeypatch):
    monkeypatch.setenv("BIER_CACHE", str(tmp_path))
    monkeypatch.setattr(thumbnails, "read_dataset", lambda *_, **__: pytest.fail("would download"))
    with pytest.raises(UserError, match="not been downloaded"):
        thumbnails.run_records(
            {"layout": "cars", "root": ""}, np.array(["gone.jpg"]), np.array(["a"])
        )
