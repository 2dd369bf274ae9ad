"""Kills `bier index` again and again with a reader open, and compares the end with a calm run.

    python -m benchmarks.gallery_kills --workdir=DIR [--kills=20]

The folder grows before each start, so that there is always work. Every other kill aims at an open
transaction, and the rest come just after a commit.
"""

import argparse
import dataclasses
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image

import bier_jax
from bier_jax.backbones.description import describe
from bier_jax.model.extractor import ImageExtractor
from bier_jax.model.file import save_model
from bier_jax.model.model import untrained_model


def add_photos(folder, count, seed):
    random = np.random.default_rng(seed)
    folder.mkdir(parents=True)
    for number in range(count):
        Image.fromarray(random.integers(0, 256, (4, 4, 3), np.uint8)).save(folder / f"{number}.png")


def held(gallery):
    rows = zip(gallery.paths, gallery.labels, gallery.vectors, strict=True)
    return {path: (label, vector.tobytes()) for path, label, vector in rows}


class Reader:
    """Follows the file, and fails if anything that it has seen is lost."""

    def __init__(self, gallery):
        self.gallery, self.stop, self._lock = gallery, threading.Event(), threading.Lock()

    def look(self):
        with self._lock:
            newer = self.gallery.refreshed()
            assert newer is self.gallery or held(self.gallery).items() <= held(newer).items()
            self.gallery = newer
        return len(newer)

    def follow(self):
        while not self.stop.wait(0.02):
            self.look()
            assert self.gallery.search_vectors(self.gallery.vectors[0], 1)[0][0]["score"] > 0.999


def kill_and_compare(workdir, kills):
    """How many kills came in a transaction, how many left work undone, and the final size."""
    backbone = dataclasses.replace(describe("small"), resize=(112, 112), size=(112, 112))
    save_model(workdir / "model", untrained_model(ImageExtractor(backbone, ("avg@2",))))
    model, photos, file = bier_jax.load(workdir / "model"), workdir / "photos", workdir / "g.db"
    share, journal = 2 * model.batch_size, Path(f"{file}-journal")
    for name in "ab":
        add_photos(photos / name, 1, ord(name))
    bier_jax.index(photos, file, model)
    command = [sys.executable, "-m", "bier_jax.main", "index", f"--gallery={file}", photos]
    reader, in_transaction, unfinished = Reader(model.open_gallery(file)), 0, 0
    with ThreadPoolExecutor(1) as pool:
        following = pool.submit(reader.follow)
        try:
            for kill in range(kills):
                add_photos(photos / f"class {kill}", share, kill)
                size, stale = reader.look(), _modified(journal)
                with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
                    while len(reader.gallery) == size and process.poll() is None:
                        if kill % 2 == 0 and _modified(journal) not in (None, stale):
                            in_transaction += 1
                            break
                        time.sleep(0.0005)
                    process.kill()
                assert process.returncode == -signal.SIGKILL
                unfinished += reader.look() < 2 + (kill + 1) * share
            size = reader.look()
            counts = bier_jax.index(photos, file, model)
        finally:
            reader.stop.set()
        following.result()
    assert (counts["unchanged"], counts["added"]) == (size, reader.look() - size)
    bier_jax.index(photos, workdir / "calm.db", model)
    found, calm = reader.gallery, model.open_gallery(workdir / "calm.db")
    ours, theirs = np.argsort(found.paths), np.argsort(calm.paths)
    np.testing.assert_array_equal(found.paths[ours], calm.paths[theirs])
    np.testing.assert_array_equal(found.labels[ours], calm.labels[theirs])
    np.testing.assert_allclose(found.vectors[ours], calm.vectors[theirs], atol=1e-5)
    return in_transaction, unfinished, len(calm)


def _modified(path):
    try:
        return path.stat().st_mtime_ns
    except FileNotFoundError:
        return None


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--workdir", required=True, type=Path)
    parser.add_argument("--kills", type=int, default=20)
    args = parser.parse_args()
    in_transaction, unfinished, size = kill_and_compare(args.workdir.resolve(), args.kills)
    print(
        f"{args.kills} kills: {in_transaction} at an open transaction, {unfinished} with work "
        f"undone. Nothing was lost, and all {size:,} images are as an uninterrupted run has them."
    )


if __name__ == "__main__":
    main()
