import logging
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx2
import pytest

from bier_jax import api
from bier_jax.commands import output
from bier_jax.server import running
from bier_jax.server.access import check_exposure

TOKEN = "a-secret-of-some-length"


@pytest.mark.parametrize(
    ("host", "status"),
    [
        *((host, 200) for host in ("localhost", "LocalHost:9", "127.0.0.1:80", "[::1]:8000")),
        *((host, 400) for host in ("", "shop.test", "localhost.shop.test", "127.0.0.1.shop.test")),
        *((host, 400) for host in ("shop.test@localhost", "localhost:1@shop.test", "0.0.0.0")),
    ],
)
def test_only_this_machines_names_are_answered(client, host, status):
    for url in ("/", "/health"):
        assert client.get(url, headers={"host": host}).status_code == status


def test_another_sites_page_is_refused(client):
    own = str(client.base_url).rstrip("/")
    origins = (own, "http://shop.test", "http://127.0.0.1:1", "null")
    answers = [client.get("/health", headers={"origin": origin}) for origin in origins]
    assert [answer.status_code for answer in answers] == [200, 403, 403, 403]


@pytest.mark.parametrize(
    ("host", "token", "cause"),
    [
        *((host, "", "needs a token") for host in ("0.0.0.0", "::", "", "192.0.2.1", "shop.test")),
        ("0.0.0.0", "hunter2", "16 or more"),
    ],
)
def test_another_address_needs_a_good_token(bier, monkeypatch, host, token, cause):
    monkeypatch.setattr(running, "listen", lambda *_: pytest.fail("It would have listened."))
    monkeypatch.setenv("BIER_TOKEN", token)
    error = bier("serve", "--gallery=shop.db", f"--host={host}", status=2)
    assert cause in error
    assert "hunter2" not in error
    check_exposure(host, TOKEN)


def test_a_port_in_use_and_a_missing_extra_are_named(bier, monkeypatch):
    assert "65535" in bier("serve", "--gallery=shop.db", "--port=70000", status=2)
    with running.listen("127.0.0.1", 0) as taken:
        words = ("serve", "--gallery=shop.db", f"--port={taken.getsockname()[1]}")
        assert "is in use" in bier(*words, status=2)
        monkeypatch.setitem(sys.modules, "fastapi", None)
        assert "bier_jax[serve]" in bier(*words, status=2)


def test_the_command_asks_for_its_token_keeps_it_out_of_the_log_and_stops(
    shop, model, photos, bier, monkeypatch, caplog
):
    def ask(url):
        assert url.startswith("http://127.0.0.1:")
        with httpx2.Client(base_url=url, trust_env=False, timeout=120) as client:
            for path in ("health", "columns", "images/1", "openapi.json", "search"):
                for given in ("Bearer", f"Bearer {TOKEN}x", f"Basic {TOKEN}", b"Bearer \xff"):
                    answer = client.get(f"/{path}", headers={"authorization": given})
                    assert answer.status_code == 401
            data = (photos / "class 01/0.png").read_bytes()
            assert client.post(f"/search?token={TOKEN}", content=data).status_code == 401
            headers = {"authorization": f"Bearer {TOKEN}", "host": "shop.test"}
            return client.post("/search", content=data, headers=headers).json()

    def on_ready(url):
        answers.append(pool.submit(ask, url))
        answers[0].add_done_callback(lambda _: signal.raise_signal(signal.SIGINT))

    answers = []
    monkeypatch.setenv("BIER_TOKEN", TOKEN)
    monkeypatch.setattr(output, "say", on_ready)
    monkeypatch.setattr(api, "load", lambda *_, **__: model)  # It is compiled already.
    with caplog.at_level(logging.DEBUG), ThreadPoolExecutor(1) as pool:
        bier("serve", f"--gallery={shop}", "--port=0")
    assert answers[0].result()["matches"][0]["label"] == "class 01"
    log = [record.getMessage() for record in caplog.records if not record.name.startswith("http")]
    assert any("144 images" in line for line in log)
    assert not any(TOKEN in line for line in log)
