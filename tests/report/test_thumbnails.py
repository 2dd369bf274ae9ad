import numpy as np
import pytest
from PIL import Image

from bier_jax import default_config
from bier_jax.data.records import make_records
from bier_jax.errors import UserError
from bier_jax.metrics.embeddings import Embeddings
from bier_jax.report import thumbnails


@pytest.mark.parametrize("stored_boxes", [None, [[0, 0, 50, 50], [0, 200, 50, 250]]])
def test_boxes_of_one_file_keep_their_own_pictures(tmp_path, stored_boxes):
    paths, table = np.array([str(tmp_path / "pair.png")] * 2), tmp_path / "table.csv"
    Image.linear_gradient("L").save(paths[0])
    if stored_boxes is None:
        table.write_text("path,label,x1,y1,x2,y2\npair.png,a,0,0,50,50\npair.png,a,0,200,50,250\n")
    found = Embeddings(np.eye(2), np.array(["a", "a"]), paths, boxes=stored_boxes)
    pictures = thumbnails.run_thumbnails(default_config({"data.root": table}).data, found, [1, 0])
    records = make_records(paths, boxes=[[0, 0, 50, 50], [0, 200, 50, 250]])
    assert pictures == thumbnails.thumbnails(records, [0, 1])
    assert pictures[0] != pictures[1]


def test_a_report_starts_no_download(tmp_path, monkeypatch):
    monkeypatch.setenv("BIER_CACHE", str(tmp_path))
    monkeypatch.setattr(
        thumbnails.DataSource, "read", lambda *_, **__: pytest.fail("would download")
    )
    found = Embeddings(np.eye(1), np.array(["a"]), np.array(["gone.jpg"]))
    with pytest.raises(UserError, match="not been downloaded"):
        thumbnails.run_thumbnails(default_config({"data.layout": "cars"}).data, found, [0])


def test_a_box_that_is_looked_up_alone_gets_its_own_picture(tmp_path, monkeypatch):
    monkeypatch.setattr(thumbnails, "_files_suffice", lambda *_: False)  # As for prepared data.
    paths, table = np.array([str(tmp_path / "pair.png")]), tmp_path / "table.csv"
    Image.linear_gradient("L").save(paths[0])
    table.write_text("path,label,x1,y1,x2,y2\npair.png,a,0,0,50,50\npair.png,a,0,200,50,250\n")
    found = Embeddings(np.eye(1), np.array(["a"]), paths, boxes=np.array([[0, 200, 50, 250]]))
    pictures = thumbnails.run_thumbnails(default_config({"data.root": table}).data, found, [0])
    assert pictures == thumbnails.thumbnails(make_records(paths, boxes=found.boxes), [0])
