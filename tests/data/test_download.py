"""Downloads, from a server on this machine."""

import hashlib
import http.server
import io
import tarfile
import threading
import zipfile

import huggingface_hub
import pytest

from bier_jax.data import sources
from bier_jax.data.download import Download, fetch_archives, fetch_from_hub
from bier_jax.errors import UserError

pytestmark = pytest.mark.usefixtures("cache")


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests += 1
        if self.path not in self.server.files:
            self.send_error(404)
            return
        content = self.server.files[self.path]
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
    ("fault", "message"),
    [("absent", "404"), ("cut", "stopped at 100 of"), ("altered", "checksum")],
)
def test_a_failed_download_is_named_and_not_trusted_later(
    server, tarball, cache, tmp_path, fault, message
):
    download = Download(f"{server.url}/set.tgz", hashlib.sha256(tarball).hexdigest())
    server.files = {} if fault == "absent" else {"/set.tgz": tarball + b"!" * (fault == "altered")}
    server.cut_at = 100 if fault == "cut" else None
    with pytest.raises(UserError, match=message):
        fetch_archives("set", [download])
    assert not [path for path in (cache / "datasets").iterdir() if path.is_dir()]

    server.files, server.cut_at = {"/set.tgz": tarball}, None
    folder = fetch_archives("set", [download])
    assert (folder / "set" / "a.png").read_bytes() == (tmp_path / "a.png").read_bytes()


def test_an_archive_that_cannot_be_unpacked_is_named(server):
    server.files["/set.zip"] = page = b"<html>Sign in</html>"
    with pytest.raises(UserError, match=r"Unpacking .*set\.zip failed"):
        fetch_archives("set", [Download(f"{server.url}/set.zip", hashlib.sha256(page).hexdigest())])


def test_a_hub_download_that_fails_half_way_is_not_trusted(monkeypatch):
    calls = []

    def snapshot_download(repository, *, repo_type, allow_patterns, local_dir):
        calls.append((repository, repo_type))
        (local_dir / f"{len(calls)}.parquet").touch()
        if len(calls) == 1:
            raise ConnectionError("Connection reset.")

    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
    with pytest.raises(UserError, match="Connection reset"):
        fetch_from_hub("set", "owner/set", ["*.parquet"])
    for _ in range(2):
        folder = fetch_from_hub("set", "owner/set", ["*.parquet"])
    assert [path.name for path in folder.iterdir()] == ["2.parquet"]
    assert calls == [("owner/set", "dataset")] * 2
