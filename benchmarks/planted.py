"""How many planted near-duplicates and wrong labels an audit lists, and how much else.

    python -m benchmarks.planted --groceries=DIR --workdir=DIR

Each draw plants 2% of each in the groceries, at 16 photos a class. Whatever was not planted counts
against the precision, though some of it is a real fault: each draw's `suspects.csv` is kept.
"""

import argparse
import shutil
from pathlib import Path

import numpy as np
from PIL import Image, ImageEnhance

from benchmarks.photo_sets import write_folders
from bier_jax import default_config, mesh
from bier_jax.audit.findings import as_csv, examine
from bier_jax.config import validated
from bier_jax.runs.plan import make_plan

SHARE = 0.02
BACKBONE = "google/siglip2-base-patch16-224"


def write_copy(source, target, random):
    """Always saved again; cropped, resized and brightened each half of the time."""
    image = Image.open(source).convert("RGB")
    if random.random() < 0.5:
        size = np.array(image.size)
        lost = random.uniform(0.02, 0.1, 2) * size
        corner = random.random(2) * lost
        image = image.crop((*corner, *(corner + size - lost)))
    if random.random() < 0.5:
        scale = random.uniform(0.4, 0.9)
        image = image.resize((round(scale * image.width), round(scale * image.height)))
    if random.random() < 0.5:
        image = ImageEnhance.Brightness(image).enhance(random.uniform(1.1, 1.4))
    image.save(target, quality=int(random.integers(40, 90)))


def plant(clean, out, seed):
    """Writes the spoilt folder. Returns the pairs of copies and the photos that were moved."""
    shutil.rmtree(out, ignore_errors=True)
    shutil.copytree(clean, out)
    random, photos, folders = np.random.default_rng(seed), sorted(out.glob("*/*")), [*out.iterdir()]
    copied, moved = random.choice(photos, (2, round(SHARE * len(photos))), replace=False)
    pairs, wrong = set(), set()
    for path in copied:
        copy = path.with_name(f"{path.stem}-copy.jpg")
        write_copy(path, copy, random)
        pairs.add(frozenset({str(path), str(copy)}))
    for path in moved:
        folder = random.choice(sorted(set(folders) - {path.parent}))
        wrong.add(str(path.rename(folder / f"from-{path.parent.name}-{path.name}")))
    return pairs, wrong


def audit(folder):
    settings = {"data.root": str(folder), "model.backbone": BACKBONE}
    settings |= {"model.pooling": ("auto",), "model.frozen": True}
    corpus = make_plan(validated(default_config(settings)), mesh.Devices.first()).corpus.open()
    records = corpus.dataset.records
    features = corpus.features(corpus.untrained, np.arange(len(records)))
    return examine(records, features, np.full(len(records), "train"))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--groceries", type=Path, required=True)
    parser.add_argument("--workdir", type=Path, required=True)
    parser.add_argument("--draws", type=int, default=5)
    args = parser.parse_args()
    mesh.prepare_process()
    workdir = args.workdir.resolve()
    clean = write_folders("groceries", args.groceries, workdir, 16).given
    counts = {"near-duplicates": [], "wrong labels": []}
    for seed in range(1, 1 + args.draws):
        draw = workdir / f"draw-{seed}"
        pairs, wrong = plant(clean, draw / "photos", seed)
        findings = audit(draw / "photos")
        (draw / "suspects.csv").write_text(as_csv(findings), encoding="utf-8")
        paths = [photo["path"] for photo in findings["photos"]]
        copies = {frozenset({paths[e["photo"]], paths[e["other"]]}) for e in findings["duplicates"]}
        doubted = {paths[entry["photo"]] for entry in findings["mislabelled"]}
        counts["near-duplicates"].append([len(pairs), len(copies), len(pairs & copies)])
        counts["wrong labels"].append([len(wrong), len(doubted), len(wrong & doubted)])

    print("| fault | draw | planted | listed | both | recall | precision |\n" + "|---" * 7 + "|")
    for fault, draws in counts.items():
        for name, (planted, listed, both) in [*enumerate(draws, 1), ("all", np.sum(draws, axis=0))]:
            shares = f"{both / planted:.0%} | {both / max(listed, 1):.0%}"
            print(f"| {fault} | {name} | {planted} | {listed} | {both} | {shares} |")


if __name__ == "__main__":
    main()
