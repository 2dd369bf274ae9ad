"""How fast a large gallery is checked and searched.

    python -m benchmarks.gallery_speed unchanged --workdir=DIR [--count=100000]
    python -m benchmarks.gallery_speed search --workdir=DIR [--count=1000000] [--like=FILE.npz]

Neither embeds its gallery, which would take hours: the vectors are written into the file.
`unchanged` times `bier index` on small files in 1,000 class folders. `search` draws ten vectors a
class from a Gaussian model of the labelled vectors in `--like`, which has their covariance between
and within classes. Its queries are further vectors of the gallery's classes, and of new ones.
"""

import argparse
import hashlib
import json
import resource
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from PIL import Image

import bier_jax
from bier_jax.backbones.description import describe
from bier_jax.data.records import file_stamp
from bier_jax.gallery import store
from bier_jax.gallery.model_choice import settings_of
from bier_jax.metrics.embeddings import load_embeddings
from bier_jax.metrics.neighbours import nearest
from bier_jax.model.extractor import ImageExtractor
from bier_jax.model.file import save_model
from bier_jax.model.model import untrained_model
from bier_jax.training.heads import at_width

WIDTH, PER_CLASS, QUERIES = 512, 10, 250


def write_gallery(file, model, vectors, labels, folder=None):
    """Row N gets the id N + 1, and is `folder/LABEL/N.png`, or else on one of ten shelves."""
    with store.opened(file, writes=True) as gallery, gallery.transaction():
        place = {"folder": gallery.folder, "name": hashlib.sha256(bytes(file)).hexdigest()}
        gallery.configure(settings_of(gallery, model) | place)
        contents = [hashlib.sha256(vector).digest()[:16] for vector in vectors]
        gallery.put_vectors(contents, vectors, [""] * len(vectors))
        gallery.put(
            store.Image(
                row + 1,
                path := f"{folder or gallery.folder}/{label}/{row}.png",
                "",
                label=str(label),
                columns="" if folder else f'{{"shelf": "{row % 10}"}}',
                source=str(folder or ""),
                stamp=file_stamp(path) if folder else "",
                content=content,
            )
            for row, (label, content) in enumerate(zip(labels, contents, strict=True))
        )


def small_model(folder):
    """It embeds the command line's queries in no time, so that what is timed is the gallery."""
    model = untrained_model(ImageExtractor(describe("small")))
    features = np.random.default_rng(0).normal(size=(WIDTH, sum(model.group_sizes)))
    save_model(folder, at_width(model, features.astype(np.float32), WIDTH))
    return bier_jax.load(folder)


def command_seconds(*words):
    started = time.perf_counter()
    printed = subprocess.check_output([sys.executable, "-m", "bier_jax.main", *map(str, words)])
    return time.perf_counter() - started, printed


def unchanged(args, model):
    file, folder = args.workdir / "unchanged.db", args.workdir / "photos"
    count = args.count or 100_000
    if not file.exists():
        labels, picture = np.arange(count) % 1000, (args.workdir / "query.png").read_bytes()
        for row, label in enumerate(labels):
            (folder / str(label)).mkdir(parents=True, exist_ok=True)
            (folder / f"{label}/{row}.png").write_bytes(picture)
        vectors = np.random.default_rng(0).standard_normal((count, WIDTH), np.float32)
        write_gallery(file, model, vectors, labels, folder)
    for _ in range(3):
        seconds, printed = command_seconds("index", f"--gallery={file}", "--json", folder)
        assert json.loads(printed)["unchanged"] == count
        print(f"bier index of {count:,} unchanged files: {seconds:.2f} s")


def drawn(like, classes, labels):
    """A vector for each label, of which the same label always has the same centre."""
    found = load_embeddings(like)
    vectors = found.vectors[:, :WIDTH] / np.linalg.norm(found.vectors, axis=1, keepdims=True)
    own = np.unique(found.labels, return_inverse=True)[1]
    means = np.stack([vectors[own == label].mean(axis=0) for label in range(own.max() + 1)])

    def draw(spread, count, seed):
        values, axes = np.linalg.eigh(np.cov(spread.T))
        noise = np.random.default_rng(seed).standard_normal((count, len(axes)), np.float32)
        return noise @ (axes * np.sqrt(values.clip(0))).T.astype(np.float32)

    centres = means.mean(axis=0) + draw(means, classes, 0)
    result = np.zeros((len(labels), WIDTH), np.float32)
    for start in range(0, len(labels), 50_000):
        part = labels[start : start + 50_000]
        block = centres[part] + draw(vectors - means[own], len(part), (len(labels), start))
        block /= np.linalg.norm(block, axis=1, keepdims=True)
        result[start : start + len(part), : block.shape[1]] = block
    return result


def timed(title, work):
    started = time.perf_counter()
    result = work()
    print(f"{title}: {time.perf_counter() - started:.2f} s", flush=True)
    return result


def search(args, model):
    count = args.count or 1_000_000
    file, classes = args.workdir / f"{args.like.stem}-{count}.db", count // PER_CLASS
    if not file.exists():
        labels = np.arange(count) % classes
        write_gallery(file, model, drawn(args.like, classes + QUERIES, labels), labels)
    queries = drawn(args.like, classes + QUERIES, np.arange(-QUERIES, QUERIES))
    gallery = timed("open", lambda: model.open_gallery(file))
    timed("first search, with its index", lambda: gallery.search_vectors(queries[0]))
    exact = nearest(queries, gallery.vectors, 10)[1] + 1
    for title, part in (("new classes", slice(QUERIES)), ("known classes", slice(QUERIES, None))):
        seconds, found = [], []
        for query, wanted in zip(queries[part], exact[part], strict=True):
            started = time.perf_counter()
            (matches,) = gallery.search_vectors(query, 10)
            seconds.append(time.perf_counter() - started)
            found.append(np.isin(wanted, [match["id"] for match in matches]))
        median, slow = 1000 * np.percentile(seconds, [50, 99])
        print(f"{title}: median {median:.1f} ms, 99% in {slow:.1f} ms, recall {np.mean(found):.2%}")
    timed("one exact search", lambda: nearest(queries[:1], gallery.vectors, 10))
    gallery.search_vectors(queries[0], where={"shelf": 2})
    timed("search of a tenth", lambda: gallery.search_vectors(queries[0], where={"shelf": 3}))
    print(f"peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.1f} GiB")
    seconds, _ = command_seconds("search", f"--gallery={file}", args.workdir / "query.png")
    print(f"bier search: {seconds:.1f} s")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("what", choices=("unchanged", "search"))
    parser.add_argument("--workdir", required=True, type=lambda text: Path(text).resolve())
    parser.add_argument("--count", type=int)
    parser.add_argument("--like", type=Path, metavar="FILE.npz")
    args = parser.parse_args()
    if args.what == "search" and not args.like:
        parser.error("search needs --like: labelled vectors from `bier embed`")
    model = small_model(args.workdir / "model")
    Image.new("RGB", (16, 16), "red").save(args.workdir / "query.png")
    {"unchanged": unchanged, "search": search}[args.what](args, model)


if __name__ == "__main__":
    main()
