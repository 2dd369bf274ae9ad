"""What a request to `bier serve` costs beside its embedding, and how the server stands a load.

    python -m benchmarks.serving PHOTOS

The first part posts photos one at a time, and in turn embeds the same bytes in this process. The
second has many clients post at once, to a small untrained backbone so that it ends in minutes and
the server, not the model, is what is strained. All of it is on loopback. Linux only.
"""

import argparse
import collections
import contextlib
import dataclasses
import functools
import http.client
import json
import os
import re
import secrets
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from etils import epath

import bier_jax
from bier_jax import mesh
from bier_jax.backbones.description import describe
from bier_jax.model.extractor import ImageExtractor
from bier_jax.model.file import save_model
from bier_jax.model.model import untrained_model
from bier_jax.runs.inputs import list_inputs

ROUTES = ("/embed", "/search", "/identify?false_accept=0.05")
TOKEN = secrets.token_urlsafe()


@contextlib.contextmanager
def server(gallery):
    """Its process and its address, once it is ready."""
    command = [sys.executable, "-m", "bier_jax.main", "serve", f"--gallery={gallery}", "--port=0"]
    start, env = time.perf_counter(), os.environ | {"BIER_TOKEN": TOKEN}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=env) as process:
        try:
            address = process.stdout.readline().strip().removeprefix("http://")
            print(f"ready in {time.perf_counter() - start:.1f} s")
            yield process, address
        finally:
            process.terminate()


def post(connection, route, photo):
    connection.request("POST", route, photo, {"Authorization": f"Bearer {TOKEN}"})
    response = connection.getresponse()
    answer = json.load(response)
    if response.status != 200:
        raise RuntimeError(f"{response.status}: {answer}")
    return answer


def milliseconds(function, *arguments):
    start = time.perf_counter()
    function(*arguments)
    return 1000 * (time.perf_counter() - start)


def megabytes(process):
    return (
        int(re.search(r"VmRSS:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1]) / 1e3
    )


def one_at_a_time(gallery, photos):
    model, times = bier_jax.open_gallery(gallery).embedder, collections.defaultdict(list)
    model.embed(photos[0])
    with server(gallery) as (_, address):
        connection = http.client.HTTPConnection(address)
        ways = {"embed, in Python": model.embed}
        ways |= {route: functools.partial(post, connection, route) for route in ROUTES}
        # Several in a row, so that each way also pays for what it leaves running.
        for start in range(0, len(photos), 5):
            for name, way in ways.items():
                times[name] += [milliseconds(way, photo) for photo in photos[start : start + 5]]
    for name, taken in times.items():
        ratios = np.divide(taken, times["embed, in Python"])
        low, ratio, high = np.percentile(ratios, [25, 50, 75])
        print(
            f"{name:28} first {taken[0]:4.0f} ms, median {np.median(taken):5.1f} ms, "
            f"ratio {ratio:.2f} (quartiles {low:.2f} to {high:.2f})"
        )


def load(gallery, photos, clients, requests):
    """An answer that belongs to another photo counts as an error."""
    expected, own = bier_jax.open_gallery(gallery).embedder.embed(photos), threading.local()

    def ask(number):
        if not hasattr(own, "connection"):
            own.connection = http.client.HTTPConnection(address, timeout=60)
        index, route = number // len(ROUTES) % len(photos), ROUTES[number % len(ROUTES)]
        answer = post(own.connection, route, photos[index])
        if route == "/embed":
            np.testing.assert_allclose(answer["embedding"], expected[index], atol=1e-4)
        elif answer["matches"][0]["score"] < 0.9999:
            raise RuntimeError("A gallery's photo did not find itself.")

    times, errors, memory = [], collections.Counter(), []
    with server(gallery) as (process, address), ThreadPoolExecutor(clients) as pool:
        start = time.perf_counter()
        asked = [pool.submit(milliseconds, ask, number) for number in range(requests)]
        for done, future in enumerate(asked, start=1):
            if error := future.exception():
                errors[repr(error)[:200]] += 1
            else:
                times.append(future.result())
            if done % max(requests // 10, 1) == 0:
                memory.append(f"{megabytes(process):.0f}")
        seconds = time.perf_counter() - start
    print(
        f"{clients} clients, {requests:,} requests in {seconds:.0f} s: {requests / seconds:.0f}/s"
    )
    print(f"errors: {errors.total()}", *errors, sep="\n")
    print("median and 99th percentile, ms:", *np.percentile(times, [50, 99]).round())
    print("the server's memory after each tenth, MB:", *memory)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("photos", help="a folder with a folder for each class")
    parser.add_argument("--model", default="facebook/dinov2-small")
    parser.add_argument("--gallery", help="a .db in which to keep that model's vectors")
    parser.add_argument("--rounds", type=int, default=60, help="0 skips the first part")
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--requests", type=int, default=10_000, help="0 skips the second part")
    args = parser.parse_args()
    mesh.prepare_process()
    paths = np.random.default_rng(0).permutation(list_inputs([args.photos]).paths)
    photos = [Path(path).read_bytes() for path in paths[:1000]]
    with tempfile.TemporaryDirectory() as scratch:
        if args.rounds:
            gallery = args.gallery or f"{scratch}/real.db"
            bier_jax.index([args.photos], gallery, args.model)
            one_at_a_time(gallery, photos[: args.rounds])
        if args.requests:
            backbone = dataclasses.replace(describe("small"), resize=(32, 32), size=(32, 32))
            save_model(epath.Path(scratch, "small"), untrained_model(ImageExtractor(backbone)))
            bier_jax.index([args.photos], f"{scratch}/small.db", f"{scratch}/small")
            load(f"{scratch}/small.db", photos, args.clients, args.requests)


if __name__ == "__main__":
    main()
