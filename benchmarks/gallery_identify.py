"""Whether `identify` keeps its promise, with a third of the classes out of training and gallery.

    python -m benchmarks.gallery_identify --workdir=DIR --groceries=DIR --cows=DIR \\
        [--draws=10] [--full-draws=0] [--first-draw=0]

Each class gives 20 photos. A known class has 16 in the gallery, which are also what a model is
trained on, and 4 as queries. Every draw tries frozen DINOv2-S alone and under the head that
`folder.py` fits to its features; the first `--full-draws` also run `folder.py` on the photos.
Finished runs are kept, so a stopped benchmark resumes.
"""

import argparse
import collections
import logging
import shutil
from pathlib import Path

import numpy as np
from etils import epath

import bier_jax
from benchmarks.photo_sets import SETS
from bier_jax import api, mesh
from bier_jax.commands.output import table
from bier_jax.config import validated
from bier_jax.metrics.embeddings import Embeddings, load_embeddings, save_embeddings
from bier_jax.model.extractor import VectorExtractor
from bier_jax.model.file import save_model
from bier_jax.model.model import untrained_model
from bier_jax.runs import pipeline
from bier_jax.runs.folder import RunFolder

PHOTOS, IN_GALLERY, RATES = 20, 16, (0.01, 0.05)


def folder_config(root):
    return bier_jax.load_config("configs/folder.py", {"data.root": str(root)})


def features_of(name, root, out):
    """DINOv2-S's features of a sample, which is copied into `out`."""
    if not (file := out / "features.npz").exists():
        random = np.random.default_rng(0)
        for label, paths in sorted(SETS[name](root).items()):
            (out / "photos" / label).mkdir(parents=True, exist_ok=True)
            for place, path in enumerate(random.permutation(sorted(paths))[:PHOTOS]):
                shutil.copyfile(path, out / "photos" / label / f"{place:02}{path.suffix}")
        api.prepare(folder_config(out / "photos"), file)
    return load_embeddings(file)


def split(labels, draw):
    """The rows of the gallery, and of one photo of each of its classes."""
    random = np.random.default_rng(draw)
    names = random.permutation(np.unique(labels))
    members = [random.permutation(np.flatnonzero(labels == at)) for at in names[len(names) // 3 :]]
    return np.concatenate([rows[:IN_GALLERY] for rows in members]), [rows[0] for rows in members]


def trained(root, workdir):
    if not RunFolder(workdir).results():
        pipeline.train(validated(folder_config(root)), RunFolder(workdir))
    return bier_jax.load(workdir)


def measure(model, vectors, labels, given, searched):
    """At each rate: the false accepts, and the known queries given their own label and another."""
    gallery = model.open_gallery(Embeddings(vectors[searched], labels[searched]))
    asked = np.delete(np.arange(len(labels)), given)
    is_known, figures = np.isin(labels[asked], labels[given]), np.full((len(RATES), 3), np.nan)
    for row, rate in zip(figures, RATES, strict=True):
        if rate >= gallery.lowest_false_accept:
            verdicts = gallery.identify_vectors(vectors[asked], false_accept=rate, k=1)
            said = np.array([verdict["label"] or "" for verdict in verdicts])
            is_right, is_named = said == labels[asked], said != ""
            wrong = (is_named & ~is_right)[is_known]
            row[:] = is_named[~is_known].mean(), is_right[is_known].mean(), wrong.mean()
    return figures


def models(found, given, out, *, full):
    """Each model's title, itself, and its vectors of all the photos."""
    save_model(epath.Path(out / "alone"), untrained_model(VectorExtractor(found.vectors.shape[1])))
    save_embeddings(out / "given.npz", found.take(given))
    for title, model in (
        ("no training", bier_jax.load(out / "alone")),
        ("a head", trained(out / "given.npz", out / "head")),
    ):
        yield title, model, model.embed(found.vectors)
    if full:
        rows = [f"{path},{label}" for path, label in zip(found.paths, found.labels, strict=True)]
        (out / "given.csv").write_text("\n".join(["path,label", *np.array(rows)[given]]))
        model = trained(out / "given.csv", out / "full")
        print(RunFolder(out / "full").results()["verdict"][0])
        if not (file := out / "full.npy").exists():
            np.save(file, model.embed(found.paths.tolist()))
        yield "folder.py", model, np.load(file)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--workdir", required=True)
    for name in SETS:
        parser.add_argument(f"--{name}", metavar="DIR")
    parser.add_argument("--draws", type=int, default=10)
    parser.add_argument("--full-draws", type=int, default=0)
    parser.add_argument("--first-draw", type=int, default=0)
    args = parser.parse_args()
    logging.disable(logging.WARNING)
    mesh.prepare_process()
    results = collections.defaultdict(list)
    for name in (name for name in SETS if getattr(args, name)):
        out = Path(args.workdir, name).resolve()
        found = features_of(name, getattr(args, name), out)
        for number in range(args.draws):
            given, single = split(found.labels, draw := args.first_draw + number)
            full = number < args.full_draws
            for title, model, vectors in models(found, given, out / str(draw), full=full):
                for size, searched in ((IN_GALLERY, given), (1, single)):
                    figures = measure(model, vectors, found.labels, given, searched)
                    results[f"{name}, {title}, {size} a class"].append(figures)
    headings = [f"{rate:.0%}: {what}" for rate in RATES for what in ("false", "right", "wrong")]
    lines = [["% of queries", "draws", *headings, "worst draw's false"]]
    for title, draws in results.items():
        means, worst = 100 * np.mean(draws, axis=0).ravel(), 100 * np.max(draws, axis=0)[:, 0]
        cells = [*(f"{mean:.1f}" for mean in means), " / ".join(f"{at:.1f}" for at in worst)]
        lines.append([title, str(len(draws)), *(cell.replace("nan", "-") for cell in cells)])
    print(table(lines))


if __name__ == "__main__":
    main()
