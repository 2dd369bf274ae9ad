"""Downloads, from a server of the test's own."""

import contextlib
import hashlib
import http.server
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from huggingface_hub import constants

from bier_jax.backbones import hub as downloads
from bier_jax.backbones import pretrained
from bier_jax.backbones.description import describe
from bier_jax.errors import UserError
from tests.backbones import oracle, test_torch_file
from tests.backbones.test_families import assert_close, features

COMMIT = "c0ffee00" * 5


class Hub(http.server.BaseHTTPRequestHandler):
    """Serves one folder as every model but `owner/absent`."""

    def log_message(self, *_):
        pass

    def do_HEAD(self):
        server, file = self.server, self.server.folder / self.path.rpartition("/")[2]
        server.paths.append(self.path)
        if server.status or "absent" in self.path or not file.is_file():
            self.send_response(server.status or 404)
            if not server.status and "absent" not in self.path:
                self.send_header("X-Error-Code", "EntryNotFound")
                self.send_header("X-Repo-Commit", COMMIT)
            self.end_headers()
            return b""
        body, span = file.read_bytes(), server.honours_ranges and self.headers["Range"]
        self.send_response(206 if span else 200)
        self.send_header("ETag", hashlib.sha256(body).hexdigest())
        if span:
            start, last = map(int, span.removeprefix("bytes=").split("-"))
            body = body[start : last + 1]
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        return body

    def do_GET(self):
        body = self.do_HEAD()[: self.server.cut_after]
        self.server.sent += len(body)
        with contextlib.suppress(ConnectionError):  # The client hangs up once it has its part.
            self.wfile.write(body)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    vars(server).update(folder=tmp_path / "served", paths=[], sent=0, status=0)
    vars(server).update(honours_ranges=True, cut_after=None)
    server.folder.mkdir()
    server.url = f"http://127.0.0.1:{server.server_port}"
    template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "ENDPOINT", server.url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setenv("BIER_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def stored_bytes(folder):
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


@pytest.mark.parametrize("honours_ranges", [True, False])
def test_only_the_image_tower_is_kept_and_then_no_server_is_needed(honours_ranges, hub, tmp_path):
    _, _, expected = oracle.write("siglip", hub.folder)
    hub.honours_ranges, small = honours_ranges, stored_bytes(hub.folder) / 10

    description = describe("owner/model")
    hub.paths.clear()

    assert (description.name, description.revision) == ("owner/model", COMMIT)
    assert describe("owner/model") == description
    assert_close(features(description)[0], expected)
    assert not hub.paths
    assert stored_bytes(tmp_path / "cache") + stored_bytes(tmp_path / "hub") < small
    assert (hub.sent < small) == honours_ranges


def test_a_model_without_a_processor_file_also_needs_no_server_again(hub):
    oracle.write("resnet", hub.folder)
    (hub.folder / "preprocessor_config.json").unlink()
    description = describe("owner/model")
    hub.paths.clear()

    assert describe("owner/model") == description
    assert not hub.paths


def test_two_downloads_at_once_fetch_the_tower_once(hub, monkeypatch):
    _, net, _ = oracle.write("siglip", hub.folder)
    both_began, stream = threading.Barrier(2, timeout=60), downloads._stream

    def in_step(url, start, stop):
        if start == 8:
            both_began.wait()
        return stream(url, start, stop)

    monkeypatch.setattr(downloads, "_stream", in_step)
    with ThreadPoolExecutor() as pool:
        found = list(pool.map(pretrained.read_weights, ["owner/model"] * 2, [COMMIT] * 2))

    name = "vision_model.head.probe"
    np.testing.assert_array_equal([tensors[name] for tensors in found], [net.tensors[name]] * 2)
    assert len(hub.paths) == 2 * 2 + 1  # Each reads the header, in two parts.


def test_a_built_in_name_needs_only_its_weights_in_the_cache(hub, tmp_path):
    description = describe("facebook/dinov2-small")
    snapshot = tmp_path / "hub/models--facebook--dinov2-small/snapshots" / description.revision
    _, net, _ = oracle.write("dinov2", snapshot)

    found = pretrained.read_weights(description.published_as, description.revision)

    assert found.keys() == net.tensors.keys()
    assert not hub.paths


def test_a_model_with_one_tower_is_fetched_at_its_revision_into_the_hubs_cache(hub, tmp_path):
    _, _, expected = oracle.write("timm_resnet", hub.folder)

    assert_close(features(describe("owner/model"))[0], expected)

    assert all(COMMIT in path for path in hub.paths if path.endswith("model.safetensors"))
    assert list((tmp_path / "hub").rglob("model.safetensors"))


def test_a_transfer_that_stops_leaves_nothing_and_can_be_tried_again(hub, tmp_path):
    _, _, expected = oracle.write("siglip", hub.folder)
    hub.cut_after = 15_000
    with pytest.raises(ConnectionError, match=r"Could not download model\.safetensors of owner"):
        describe("owner/model")
    assert not stored_bytes(tmp_path / "cache")
    hub.cut_after = None
    assert_close(features(describe("owner/model"))[0], expected)


def test_a_name_that_is_not_there_is_the_users_mistake_but_a_servers_fault_is_not(hub):
    with pytest.raises(UserError, match=r"owner/absent.*404.*Check the name"):
        describe("owner/absent")
    hub.status = 503
    with pytest.raises(ConnectionError, match="503"):
        pretrained.read_weights("owner/model", revision="")


def test_a_cache_that_cannot_be_written_is_named(hub, tmp_path):
    oracle.write("timm_resnet", hub.folder)
    (tmp_path / "hub").write_text("a file where the folder should be")
    with pytest.raises(UserError, match="Set HF_HOME"):
        describe("owner/model")


def test_googlenets_weights_are_fetched_once_and_checked(hub, tmp_path, monkeypatch):
    def read():
        return pretrained.read_weights(describe("googlenet").published_as, revision="")["w"]

    served = hub.folder / "googlenet-1378be20.pth"
    test_torch_file.write_archive(served, test_torch_file.state_dict())
    monkeypatch.setattr(pretrained, "GOOGLENET_URL", f"{hub.url}/{served.name}")
    assert pretrained.GOOGLENET_SHA256.startswith("1378be20")
    with pytest.raises(ConnectionError, match=r"SHA256 hash .* does not match"):
        read()
    assert not stored_bytes(tmp_path / "cache")

    monkeypatch.setattr(
        pretrained, "GOOGLENET_SHA256", hashlib.sha256(served.read_bytes()).hexdigest()
    )
    np.testing.assert_array_equal(read(), [[1, 4], [2, 5], [3, 6]])
    served.unlink()
    np.testing.assert_array_equal(read(), [[1, 4], [2, 5], [3, 6]])

    test_torch_file.write_archive(tmp_path / served.name, test_torch_file.state_dict(offset=0))
    np.testing.assert_array_equal(read(), [[0, 3], [1, 4], [2, 5]])
