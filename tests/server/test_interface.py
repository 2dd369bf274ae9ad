import http.client
import io
import json
import os
import shutil
import struct
import time
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

import bier_jax
from bier_jax.server.uploads import MOST_BYTES


@pytest.fixture
def photo(photos):
    return photos / "class 05/0.png"


def encoded(image, format):
    file = io.BytesIO()
    image.save(file, format)
    return file.getvalue()


def soon(ask, holds):
    """The server rests a little after it has read a gallery."""
    deadline = time.monotonic() + 60
    while not holds(answer := ask()) and time.monotonic() < deadline:
        time.sleep(0.02)
    return answer


def png_that_claims(width, height):
    data = encoded(Image.new("L", (1, 1)), "PNG")
    header = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


@pytest.mark.parametrize(
    ("command", "options"),
    [
        ("search", {}),
        ("search", {"k": 3, "where": "<i>aisle</i>=<u>1</u>", "per-label": 1}),
        ("identify", {"false-accept": 0.2}),
    ],
)
def test_answers_are_those_of_the_command_line(client, shop, photo, bier, command, options):
    flags = [f"--{name}={value}" for name, value in options.items()]
    printed = json.loads(bier(command, f"--gallery={shop}", "--json", *flags, photo))
    data = photo.read_bytes()
    bodies = [
        ({"content": data}, None),
        ({"content": data, "headers": {"content-type": "application/x-www-form-urlencoded"}}, None),
        ({"files": {"any name": ("a.png", data)}}, "a.png"),
        ({"json": client.post("/embed", content=data).json()}, None),
    ]
    for body, name in bodies:
        answer = client.post(f"/{command}", params=options, **body).json()
        assert answer == printed | {"query": name}


def test_concurrent_requests_each_get_their_own_vector(client, photos, model):
    files = sorted(photos.rglob("*.png"))[:48]
    with ThreadPoolExecutor(16) as pool:
        answers = pool.map(lambda file: client.post("/embed", content=file.read_bytes()), files)
        vectors = [answer.json()["embedding"] for answer in answers]
    np.testing.assert_allclose(vectors, model.embed(files), atol=1e-5)


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("/search?k=0", "k: "),
        ("/search?k=1001", "1000"),
        ("/search?k=1&k=2", "twice"),
        ("/search?top=3", "top: there is no such option"),
        ("/embed?k=3", "k: there is no such option"),
        ("/search?where=lable=x", "'label'"),
        ("/search?where=label", "=VALUE"),
        ("/identify?false_accept=nan", "false_accept: "),
        ("/identify?false_accept=0.00001", "%"),
    ],
)
def test_a_wrong_option_is_named(client, photo, url, cause):
    answer = client.post(url, content=photo.read_bytes())
    assert answer.status_code == 400
    assert cause in answer.json()["detail"]


def test_an_upload_that_is_no_usable_image_is_refused(client, photo, model):
    data, width = photo.read_bytes(), model.width
    damaged_huge = png_that_claims(12_000, 12_000)[:29] + b"\0" * 4 + data[33:]
    form = {"content-type": "multipart/form-data; boundary=x"}
    for body, status, cause in [
        ({"content": b""}, 400, "empty"),
        ({"content": str(photo)}, 415, "not an image"),
        ({"content": data[:80]}, 415, "cannot be read"),
        ({"content": encoded(Image.open(photo), "EPS")}, 415, "EPS is not taken"),
        ({"content": png_that_claims(12_000, 12_000)}, 413, "128 million"),
        ({"content": damaged_huge}, 415, "cannot be read"),
        ({"content": iter([bytes(2**20)] * 33)}, 413, "32 MiB"),
        ({"files": [("a", data), ("b", data)]}, 400, "one image"),
        ({"files": {"a": data}, "data": {"k": "3"}}, 400, "options go in the URL"),
        ({"content": data, "headers": form}, 400, "one image"),
        ({"json": {"path": str(photo)}}, 400, f"{width} numbers"),
        ({"json": {"embedding": [1.0]}}, 400, f"{width} numbers"),
        ({"json": {"embedding": [0.0] * width}}, 400, f"{width} numbers"),
        ({"json": {"embedding": [1e300] * width}}, 400, f"{width} numbers"),
        ({"json": {"embedding": [1.0] * width, "model_id": "other"}}, 400, "another model"),
    ]:
        answer = client.post("/search", **body)
        assert (answer.status_code, cause in answer.json()["detail"]) == (status, True), answer.text


def test_a_large_upload_is_refused_before_it_is_sent(client):
    connection = http.client.HTTPConnection(client.base_url.host, client.base_url.port, timeout=60)
    connection.request("POST", "/search", headers={"content-length": MOST_BYTES + 1})
    assert connection.getresponse().status == 413
    connection.close()


def test_a_match_can_be_seen_and_searched_by(client, photo, markup):
    [match] = client.post("/search?k=1", content=photo.read_bytes()).json()["matches"]
    assert match["label"] == markup
    shown = client.get(f"/images/{match['id']}")
    assert Image.open(io.BytesIO(shown.content)).size == (10, 10)
    again = client.get(shown.url, headers={"if-none-match": shown.headers["etag"]})
    assert again.status_code == 304
    stored = client.get(f"/images/{match['id']}/embedding").json()
    assert client.post("/search", json=stored).json()["matches"][0]["id"] == match["id"]


def test_nothing_but_the_gallerys_images_is_shown_and_nothing_is_written(client, shop, photo):
    before = shop.read_bytes()
    for url in ("-1", "99999", "9" * 30, "shop.db", "..%2Fshop.db", photo, "99999/embedding"):
        assert client.get(f"/images/{url}").status_code in (400, 404)
    for url in ("/app.py", "/page.html", "/docs", "/redoc"):
        assert client.get(url).status_code == 404
    assert {client.request(verb, "/images/1").status_code for verb in ("PUT", "DELETE")} == {405}
    assert shop.read_bytes() == before


def test_a_box_is_shown_alone_and_a_file_that_is_no_longer_an_image_is_not(
    serving, model, tmp_path
):
    image = Image.new("RGB", (2000, 500), "red")
    image.paste("blue", (1000, 0, 2000, 500))
    image.save(tmp_path / "shelf.png")
    (tmp_path / "boxes.csv").write_text("path,label,x1,y1,x2,y2\nshelf.png,a,1000,0,2000,500\n")
    bier_jax.index([str(tmp_path / "boxes.csv")], tmp_path / "boxes.db", model)
    with serving(tmp_path / "boxes.db") as client:
        [match] = client.post("/search", content=encoded(image, "PNG")).json()["matches"]
        shown = np.asarray(Image.open(io.BytesIO(client.get(f"/images/{match['id']}").content)))
        np.testing.assert_allclose(shown, np.broadcast_to([0, 0, 255], (192, 384, 3)), atol=3)
        (tmp_path / "shelf.png").write_text("private")
        assert client.get(f"/images/{match['id']}").status_code == 404


def test_a_new_index_is_seen_and_a_lost_file_is_reported(serving, model, photos, photo, tmp_path):
    folder, gallery = tmp_path / "photos", tmp_path / "g.db"
    shutil.copytree(photos / "class 00", folder)
    bier_jax.index([str(folder)], gallery, model)
    with serving(gallery) as client:

        def nearest():
            return client.post("/search", content=photo.read_bytes()).json()["matches"][0]

        assert nearest()["score"] < 0.9999
        assert client.post("/identify", content=photo.read_bytes()).status_code == 400
        added = shutil.copy(photo, folder / "né.png")
        bier_jax.index([str(folder)], gallery, model)
        assert os.path.samefile(soon(nearest, lambda match: match["score"] > 0.9999)["path"], added)

        gallery.rename(tmp_path / "away.db")
        health = soon(lambda: client.get("/health").json(), lambda health: health["detail"])
        assert (health["status"], health["images"]) == ("stale", 7)
        assert "g.db" in health["detail"]
        assert os.path.samefile(nearest()["path"], added)
        assert not gallery.exists()


def test_the_description_fits_the_answers(client, photo):
    description = client.get("/openapi.json").json()
    for url, operations in description["paths"].items():
        [(verb, operation)] = operations.items()
        options = {"false_accept": 0.05} if url == "/identify" else {}
        answer = client.request(verb, url.format(id=1), params=options, content=photo.read_bytes())
        [(media_type, content)] = operation["responses"]["200"]["content"].items()
        assert (answer.status_code, answer.headers["content-type"]) == (200, media_type)
        if name := content.get("schema", {}).get("$ref", "").rpartition("/")[2]:
            assert set(answer.json()) == set(
                description["components"]["schemas"][name]["properties"]
            )
    search = description["paths"]["/search"]["post"]
    names = {parameter["name"] for parameter in search["parameters"]}
    assert names == {"k", "where", "per_label", "rerank"}
    assert "multipart/form-data" in search["requestBody"]["content"]
