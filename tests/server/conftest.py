"""Real servers on loopback, over small galleries."""

import contextlib
import csv
import dataclasses
import shutil
import threading

import httpx2
import pytest
from etils import epath

import bier_jax
from bier_jax.backbones.description import describe
from bier_jax.model.extractor import ImageExtractor
from bier_jax.model.file import save_model
from bier_jax.model.model import untrained_model
from bier_jax.server.app import create_app
from bier_jax.server.running import http_server, listen

MARKUP = """<img src=x onerror="document.title='run'"> & </script><b>5 = "é"</b>"""


@pytest.fixture(scope="session")
def markup():
    return MARKUP


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served") / "model"
    backbone = dataclasses.replace(describe("small"), resize=(8, 8), size=(8, 8))
    save_model(epath.Path(folder), untrained_model(ImageExtractor(backbone, ("flat",))))
    return folder


@pytest.fixture(scope="session")
def model(model_folder):
    return bier_jax.load(model_folder)


@pytest.fixture(scope="session")
def shop(photos, model, tmp_path_factory):
    """A gallery of every photo. Class 5's label, a column's name and its values hold markup."""
    folder = tmp_path_factory.mktemp("shop")
    shutil.copytree(photos, folder / "photos")
    with open(folder / "shop.csv", "w", newline="", encoding="utf-8") as file:
        table = csv.writer(file)
        table.writerow(["path", "label", "<i>aisle</i>"])
        for path in sorted(folder.rglob("*.png")):
            number = int(path.parent.name.split()[1])
            label = MARKUP if number == 5 else path.parent.name
            table.writerow([path.relative_to(folder), label, f"<u>{number % 3}</u>"])
    bier_jax.index([str(folder / "shop.csv")], folder / "shop.db", model)
    return folder / "shop.db"


@pytest.fixture(scope="session")
def serving(model):
    @contextlib.contextmanager
    def start(gallery, token=None):
        server = http_server(create_app(bier_jax.open_gallery(gallery, model), token))
        with listen("127.0.0.1", 0) as listener:
            url = f"http://127.0.0.1:{listener.getsockname()[1]}"
            thread = threading.Thread(target=server.run, args=([listener],))
            thread.start()
            try:
                with httpx2.Client(base_url=url, trust_env=False, timeout=120) as client:
                    yield client
            finally:
                server.should_exit = True
                thread.join()

    return start


@pytest.fixture(scope="module")
def client(serving, shop):
    with serving(shop) as client:
        yield client
