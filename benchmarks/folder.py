"""What `folder.py` makes of users' folders, beside 0.3.0's default, each backbone and the peer.

    python -m benchmarks.folder --workdir=DIR --cars=DIR --groceries=DIR --cows=DIR \\
        --omniglot=DIR --birds=DIR [--photos=16,3] [--peer-python=PATH] [--config.K=V]

Each method sees only the given folder. `docs/results.md` has the protocol. Finished rows are kept,
so a stopped comparison resumes.
"""

import argparse
import contextlib
import dataclasses
import functools
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.photo_sets import MOST_PHOTOS, SETS, write_folders
from benchmarks.sides import Worker
from bier_jax import files, load_config, mesh, retrieval_metrics, train
from bier_jax.backbones.description import describe
from bier_jax.commands.output import table
from bier_jax.data.sources import read_dataset
from bier_jax.errors import TooLittleData
from bier_jax.metrics.embeddings import Embeddings
from bier_jax.metrics.open_set import open_set_scores, summary
from bier_jax.model.extractor import ImageExtractor
from bier_jax.model.file import open_model
from bier_jax.model.images import Images
from bier_jax.model.model import untrained_model
from bier_jax.training.corpus import ImageCorpus

OURS, FORMER = "folder.py", "0.3.0's default"
DINOV2, SIGLIP2 = "facebook/dinov2-small", "google/siglip2-base-patch16-224"
HEADLINE_SETS = ("cars", "groceries", "cows")
_TUNED = {
    "loss": "supervised_contrastive",
    "batch": 32,
    "learning_rate": 5e-5,
    "head_learning_rate": 1e-3,
}
_FROZEN = {"batch": 128, "head_learning_rate": 1e-3, "dropout": 0.3}
PEER_RECIPES = {
    **{
        f"frozen, {loss}, {steps} steps": _FROZEN | {"loss": loss, "steps": steps}
        for loss in ("supervised_contrastive", "multi_similarity")
        for steps in (100, 1000)
    },
    "tuned at 126 px": _TUNED | {"size": 126},
}


@functools.cache
def dataset_of(folder):
    return read_dataset("folder", str(folder))


def features(model, folder):
    """Through the feature cache, since most models here share a frozen backbone."""
    dataset, devices, extractor = dataset_of(folder), mesh.Devices.first(), model.extractor
    width = sum(extractor.widths(model.variables))
    backbone = dataclasses.replace(model, head={}, group_sizes=(width,))
    images = Images(dataset.records, extractor.geometry, mode="stream", devices=devices)
    corpus = ImageCorpus(dataset, backbone, images, mesh.compute_dtype("auto"), devices)
    return corpus.features(backbone, np.arange(len(dataset.records)))


def score(vectors, folders):
    """New classes are ranked among themselves, and told from known ones by their top score."""
    given, known, unknown = (dataset_of(folder).records.labels for folder in folders)
    queries = Embeddings(np.vstack(vectors[1:]), np.concatenate([known, unknown]))
    telling = summary([open_set_scores(queries, Embeddings(vectors[0], given))])
    ranking = retrieval_metrics(vectors[2], unknown, ks=[1])
    return {"recall@1": ranking["recall@1"], "map@r": ranking["map@r"], "auroc": telling["auroc"]}


def score_model(model, folders):
    return score([model.vectors(features(model, folder)) for folder in folders], folders)


@functools.cache
def backbone(name, *poolings):
    return untrained_model(ImageExtractor(describe(name), poolings))


def alone(name, pooling, folders):
    return score_model(backbone(name, pooling), folders)


def former(folders, out):
    config = load_config("configs/folder.py", {"data.root": folders.given, "effort": "none"})
    try:
        train(config, out)
    except TooLittleData:
        return {}
    return score_model(open_model(out)[0], folders)


def ours(folders, out, flags):
    """From the command line, with empty caches. Only the backbones' weights are at hand."""
    with tempfile.TemporaryDirectory() as scratch:
        command = [sys.executable, "-m", "bier_jax.main", "--config=configs/folder.py", *flags]
        command += [f"--config.data.root={folders.given}", f"--workdir={out}"]
        if out.exists():
            raise SystemExit(f"{out} is from a stopped run, which cannot be timed. Delete it.")
        started = time.perf_counter()
        subprocess.run(command, env=os.environ | {"BIER_CACHE": scratch}, check=True)
        seconds = time.perf_counter() - started
    chosen = files.read_json(out / "results.json")["verdict"][0]
    return score_model(open_model(out)[0], folders) | {"seconds": seconds, "chosen": chosen}


def peer(folders, recipe, *, seconds, python):
    """All its time goes to training: it is charged nothing for loading, or for frozen features."""
    records = [dataset_of(folder).records for folder in folders]
    inputs = [side.paths for side in records]
    if "size" not in recipe:
        inputs = [features(backbone(DINOV2, "cls", "avg"), folder) for folder in folders]
    worker = Worker("peer.folder.fit", {}, python)
    with tempfile.TemporaryDirectory() as scratch, contextlib.closing(worker):
        task, classes = f"{scratch}/task.npz", np.unique(records[0].labels, return_inverse=True)[1]
        np.savez(task, classes=classes, **{f"inputs{n}": side for n, side in enumerate(inputs)})
        steps = worker(task, seconds, recipe)["steps"]
        return score(list(np.load(task).values()), folders) | {"seconds": seconds, "steps": steps}


def measure(name, photos, args, flags):
    """Each method's row, from its file if it has been measured."""
    out, rows = Path(args.workdir, name).resolve(), {}
    folders = write_folders(name, getattr(args, name), out, photos)

    def add(method, work):
        path = out / "rows" / f"{photos} {method}.json"
        if not path.exists():
            files.write_json(path, work())
        rows[method] = files.read_json(path)

    add(FORMER, functools.partial(former, folders, out / f"former-{photos}"))
    add("DINOv2-S alone", functools.partial(alone, DINOV2, "cls", folders))
    add("SigLIP 2 B alone", functools.partial(alone, SIGLIP2, "auto", folders))
    add(OURS, functools.partial(ours, folders, out / f"ours-{photos}", flags))
    if args.peer_python and name in HEADLINE_SETS and photos == MOST_PHOTOS:
        limits = {"seconds": rows[OURS]["seconds"], "python": args.peer_python}
        for title, recipe in PEER_RECIPES.items():
            add(f"peer, {title}", functools.partial(peer, folders, recipe, **limits))
    return rows


def print_table(photos, by_set):
    def cell(row):
        figures = (f"{100 * row[key]:.1f}" for key in ("recall@1", "map@r", "auroc"))
        return " / ".join(figures) if row else "refused"

    lines = [[f"{photos} a class: Recall@1 / MAP@R / AUROC", *by_set, "mean MAP@R"]]
    for method in dict.fromkeys(method for rows in by_set.values() for method in rows):
        cells = [cell(rows[method]) if method in rows else "" for rows in by_set.values()]
        headline = [by_set[name][method]["map@r"] for name in HEADLINE_SETS if name in by_set]
        lines.append(
            [method, *cells, f"{100 * np.mean(headline):.1f}" if len(headline) == 3 else ""]
        )
    lines.append(["seconds", *(f"{rows[OURS]['seconds']:.0f}" for rows in by_set.values()), ""])
    print(table(lines))
    for name, rows in by_set.items():
        print(f"{name}: {rows[OURS]['chosen']}")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--workdir", required=True)
    for name in SETS:
        parser.add_argument(f"--{name}", metavar="DIR")
    parser.add_argument("--photos", default=f"{MOST_PHOTOS},3")
    parser.add_argument("--peer-python")
    args, flags = parser.parse_known_args()
    mesh.prepare_process()
    names = [name for name in SETS if getattr(args, name)]
    for photos in map(int, args.photos.split(",")):
        print_table(photos, {name: measure(name, photos, args, flags) for name in names})


if __name__ == "__main__":
    main()
