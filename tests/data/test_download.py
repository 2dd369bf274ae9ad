"""Downloads, from a server on this machine."""

import hashlib
import http.server
import io
import sys
import tarfile
import threading
import types
import zipfile

import huggingface_hub
import pytest

from bier_jax import files
from bier_jax.data import sources
from bier_jax.data.download import Download, fetch_archives, fetch_from_hub
from bier_jax.errors import UserError

pytestmark = pytest.mark.usefixtures("cache")


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests += 1
        content = self.server.files.get(self.path, 404)
        if content is None:  # The connection closes with no reply.
            return
        if isinstance(content, int):
            self.send_error(content)
            return
        self.send_response(200)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content[: self.server.cut_at])

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as served:
        served.files, served.cut_at, served.requests = {}, None, 0
        served.url = f"http://127.0.0.1:{served.server_port}"
        threading.Thread(target=served.serve_forever, args=(0.01,), daemon=True).start()
        yield served
        served.shutdown()


@pytest.fixture
def tarball(write_image):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as tar:
        tar.add(write_image("a.png"), "set/a.png")
    return buffer.getvalue()


def test_an_empty_root_downloads_once(server, write_image, monkeypatch):
    for name in ("images_background", "images_evaluation"):
        buffer = io.BytesIO()
        with zipfile.ZipFile(buffer, "w") as zipped:
            zipped.write(write_image("a.png"), f"{name}/{name[7:]}/character01/a.png")
        server.files[f"/{name}.zip"] = buffer.getvalue()
    downloads = [
        Download(server.url + path, hashlib.md5(content).hexdigest(), "md5")
        for path, content in server.files.items()
    ]
    monkeypatch.setattr(sources, "_OMNIGLOT_ARCHIVES", downloads)
    for _ in range(2):
        labels = sources.read_dataset("omniglot", "").records.labels
        assert labels.tolist() == ["background/character01", "evaluation/character01"]
    assert server.requests == 2


@pytest.mark.parametrize(
    ("fault", "kind", "message"),
    [
        (404, UserError, "404"),
        (b"altered", UserError, "does not match the known hash"),
        (503, ConnectionError, "503"),
        (429, ConnectionError, "429"),
        (None, ConnectionError, "closed connection"),
        ("cut", ConnectionError, "100 bytes read"),
    ],
)
def test_a_failed_download_is_named_and_not_trusted_later(
    server, tarball, cache, tmp_path, fault, kind, message
):
    download = Download(f"{server.url}/set.tgz", hashlib.sha256(tarball).hexdigest())
    server.files = {"/set.tgz": tarball if fault == "cut" else fault}
    server.cut_at = 100 if fault == "cut" else None
    with pytest.raises(kind, match=rf"set\.tgz failed: .*{message}.* set data\.root"):
        fetch_archives("set", [download])
    assert not [path for path in (cache / "datasets").iterdir() if path.is_dir()]

    server.files, server.cut_at = {"/set.tgz": tarball}, None
    folder = fetch_archives("set", [download])
    assert (folder / "set" / "a.png").read_bytes() == (tmp_path / "a.png").read_bytes()


def fetch(server, content, name="set.tgz"):
    server.files[f"/{name}"] = content
    download = Download(f"{server.url}/{name}", hashlib.sha256(content).hexdigest())
    return fetch_archives("set", [download])


@pytest.mark.skipif(sys.version_info >= (3, 12), reason="Every later Python has the filter.")
def test_unpacking_needs_no_tar_filter(server, tarball, monkeypatch):
    extractall = tarfile.TarFile.extractall
    monkeypatch.setattr(tarfile.TarFile, "extractall", lambda tar, path: extractall(tar, path))
    folder = fetch(server, tarball)
    assert sorted(path.name for path in folder.rglob("*")) == ["a.png", "set"]


@pytest.mark.parametrize("way", ["parent", "absolute", "link"])
def test_an_archive_cannot_write_outside_its_folder(server, cache, way):
    outside, buffer = cache / "datasets" / "outside", io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as tar:
        if way == "link":
            link = tarfile.TarInfo("up")
            link.type, link.linkname = tarfile.SYMTYPE, ".."
            tar.addfile(link)
        names = {"parent": "../outside", "absolute": str(outside), "link": "up/outside"}
        tar.addfile(tarfile.TarInfo(names[way]))
    with pytest.raises(UserError, match="not a plain file inside its folder"):
        fetch(server, buffer.getvalue())
    assert not outside.exists()


def test_a_cache_that_cannot_be_written_still_gives_its_data(
    server, tarball, monkeypatch, tmp_path
):
    folder = fetch(server, tarball)
    monkeypatch.setattr(files, "cache_dir", lambda _: tmp_path)
    assert (fetch(server, tarball), server.requests) == (folder, 1)


@pytest.mark.parametrize(("status", "kind"), [(404, UserError), (502, ConnectionError)])
def test_the_hubs_reply_decides_whether_to_retry(monkeypatch, status, kind):
    def snapshot_download(*_, **__):
        reply = OSError(status)
        reply.response = types.SimpleNamespace(status_code=status)
        raise FileNotFoundError("Cannot find the snapshot.") from reply

    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
    with pytest.raises(kind, match="owner/set failed"):
        fetch_from_hub("set", "owner/set", ["*"])


def test_an_archive_that_cannot_be_unpacked_is_named(server):
    with pytest.raises(UserError, match=r"Unpacking .*set\.zip failed"):
        fetch(server, b"<html>Sign in</html>", "set.zip")


def test_a_hub_download_that_fails_half_way_is_not_trusted(monkeypatch):
    calls = []

    def snapshot_download(repository, *, repo_type, allow_patterns, local_dir):
        calls.append((repository, repo_type))
        (local_dir / f"{len(calls)}.parquet").touch()
        if len(calls) == 1:
            raise ConnectionError("Connection reset.")

    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
    with pytest.raises(ConnectionError, match="Connection reset"):
        fetch_from_hub("set", "owner/set", ["*.parquet"])
    for _ in range(2):
        folder = fetch_from_hub("set", "owner/set", ["*.parquet"])
    assert [path.name for path in folder.iterdir()] == ["2.parquet"]
    assert calls == [("owner/set", "dataset")] * 2
