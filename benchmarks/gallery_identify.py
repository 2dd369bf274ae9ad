"""Whether `identify` keeps its promise, with a third of the classes out of training and gallery.

    python -m benchmarks.gallery_identify --workdir=DIR --groceries=DIR --cows=DIR \\
        [--draws=30] [--head-draws=6] [--full-draws=0] [--first-draw=0]
    python -m benchmarks.gallery_identify --runs=DIR

Each class gives 20 photos. A known class has 16 in the gallery, which are also what a model is
trained on, and 4 as queries. Every draw tries frozen DINOv2-S alone, and the first few also the
head that `folder.py` fits to its features. `--full-draws` run it on the photos themselves, which
takes minutes each. Finished runs are kept, so a stopped benchmark resumes.

`--runs` takes the work folder of `benchmarks.folder` instead, and tries each model that `folder.py`
made there from the photos themselves. That is one draw, with half of the classes unknown.
"""

import argparse
import collections
import logging
import shutil
from pathlib import Path

import numpy as np
from etils import epath

import bier_jax
from benchmarks.folder import dataset_of, features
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
    """Each rate, or the lowest supported; the false accepts; known queries right and wrong."""
    gallery = model.open_gallery(Embeddings(vectors[searched], labels[searched]))
    asked = np.delete(np.arange(len(labels)), given)
    is_known, figures = np.isin(labels[asked], labels[given]), []
    for rate in np.maximum(RATES, gallery.lowest_false_accept):
        verdicts = gallery.identify_vectors(vectors[asked], false_accept=rate, k=1)
        said = np.array([verdict["label"] or "" for verdict in verdicts])
        is_right, is_named = said == labels[asked], said != ""
        shares = is_named[~is_known], is_right[is_known], (is_named & ~is_right)[is_known]
        figures.append([rate, *map(np.mean, shares)])
    return figures


def drawn(args, name):
    """A title, a model, its vectors, their labels, and the rows of `split`, for each trial."""
    out = Path(args.workdir, name).resolve()
    found = features_of(name, getattr(args, name), out)
    save_model(epath.Path(out / "alone"), untrained_model(VectorExtractor(found.vectors.shape[1])))
    alone = bier_jax.load(out / "alone")
    for number in range(args.draws):
        rows = split(found.labels, draw := args.first_draw + number)
        yield f"{name}, no training", alone, found.vectors, found.labels, rows
        if number < args.head_draws:
            save_embeddings(out / f"given-{draw}.npz", found.take(rows[0]))
            model = trained(out / f"given-{draw}.npz", out / f"head-{draw}")
            yield f"{name}, a head", model, model.embed(found.vectors), found.labels, rows
        if number < args.full_draws:
            lines = [f"{found.paths[row]},{found.labels[row]}" for row in rows[0]]
            (out / f"given-{draw}.csv").write_text("\n".join(["path,label", *lines]))
            model = trained(out / f"given-{draw}.csv", out / f"full-{draw}")
            print(f"{name}: {RunFolder(out / f'full-{draw}').results()['verdict'][0]}")
            if not (file := out / f"full-{draw}.npy").exists():
                np.save(file, model.embed(found.paths.tolist()))
            yield f"{name}, folder.py", model, np.load(file), found.labels, rows


def finished(workdir):
    """As `drawn`, for the runs of `benchmarks.folder`."""
    for results in sorted(Path(workdir).glob(f"*/ours-{IN_GALLERY}/results.json")):
        run, name = results.parent, results.parts[-3]
        print(f"{name}: {RunFolder(run).results()['verdict'][0]}")
        model = bier_jax.load(run)
        folders = [run.with_name(at) for at in (f"given-{IN_GALLERY}", "known", "unknown")]
        vectors = np.vstack([model.model.vectors(features(model.model, at)) for at in folders])
        labels = [dataset_of(folder).records.labels for folder in folders]
        rows = np.arange(len(labels[0])), np.unique(labels[0], return_index=True)[1]
        yield f"{name}, folder.py", model, vectors, np.concatenate(labels), rows


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--workdir")
    source.add_argument("--runs", metavar="DIR")
    for name in SETS:
        parser.add_argument(f"--{name}", metavar="DIR")
    parser.add_argument("--draws", type=int, default=30)
    parser.add_argument("--head-draws", type=int, default=6)
    parser.add_argument("--full-draws", type=int, default=0)
    parser.add_argument("--first-draw", type=int, default=0)
    args = parser.parse_args()
    logging.disable(logging.WARNING)
    mesh.prepare_process()
    trials = (trial for name in SETS if getattr(args, name) for trial in drawn(args, name))
    results = collections.defaultdict(list)
    for title, model, vectors, labels, rows in finished(args.runs) if args.runs else trials:
        for size, searched in zip((IN_GALLERY, 1), rows, strict=True):
            figures = measure(model, vectors, labels, rows[0], searched)
            results[f"{title}, {size} a class"].append(figures)
    kinds = ("promised", "false", "right", "wrong")
    lines = [["% of queries", "draws", *kinds * len(RATES), "worst draw's false"]]
    for title, draws in results.items():
        means, worst = 100 * np.mean(draws, axis=0).ravel(), 100 * np.max(draws, axis=0)[:, 1]
        cells = [*(f"{mean:.1f}" for mean in means), " / ".join(f"{at:.1f}" for at in worst)]
        lines.append([title, str(len(draws)), *cells])
    print(table(lines))


if __name__ == "__main__":
    main()
