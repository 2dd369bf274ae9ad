"""A shop's week on the groceries, from the command line, and its photos against its catalogue.

    python -m benchmarks.gallery_shop --workdir=NEW_DIR --groceries=DIR [--model=M] [--photos=4]

The shop has `--photos` of each product, drawn from the data set's test part.
"""

import argparse
import csv
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np


def bier(*words, cwd):
    started, root = time.perf_counter(), str(Path(__file__).resolve().parents[1])
    command = [sys.executable, "-m", "bier_jax.main", *map(str, words), "--json"]
    printed = subprocess.check_output(command, cwd=cwd, env=os.environ | {"PYTHONPATH": root})
    lines = [json.loads(line) for line in printed.splitlines()]
    told = lines[0] if words[0] == "index" else f"{len(lines)} queries"
    print(f"{time.perf_counter() - started:6.1f} s  bier {words[0]}: {told}", flush=True)
    return lines


def write_manifest(file, photos, categories):
    """`photos` are in folders that are named as their products."""
    with file.open("w", newline="") as out:
        rows = ([os.path.relpath(at, file.parent), at.parent.name] for at in photos)
        table = [[path, label, categories[label]] for path, label in rows]
        csv.writer(out).writerows([["path", "label", "category"], *table])


def week(shop, spare, categories, model):
    """Returns where the shop has moved to."""

    def index(*words, **expected):
        write_manifest(shop / "stock.csv", sorted(shop.glob("photos/*/*")), categories)
        (counts,) = bier("index", "--gallery=shop.db", "stock.csv", *words, cwd=shop)
        assert {key: count for key, count in counts.items() if count} == expected

    photos = sorted(shop.glob("photos/*/*"))
    index(f"--model={model}", added=len(photos))
    for path in photos[:5]:
        shutil.copy(spare[path.parent.name].pop(), path.with_stem(f"new {path.stem}"))
    for path in photos[5:9]:
        shutil.copy(spare[path.parent.name].pop(), path)
    renamed = [path.rename(path.with_stem(f"old {path.stem}")) for path in photos[9:12]]
    for path in photos[12:14]:
        path.unlink()
    index(added=5, changed=4, removed=2, unchanged=len(photos) - 6)

    query = Path("moved", renamed[0].relative_to(shop))
    shop, category = shop.rename(shop.with_name("moved")), categories[query.parent.name]
    words = ["--gallery=moved/shop.db", f"--where=category={category}", "--k=9999", query]
    matches = bier("search", *words, cwd=shop.parent)[0]["matches"]
    wanted = {at for at in shop.glob("photos/*/*") if categories[at.parent.name] == category}
    assert {shop.parent / match["path"] for match in matches} == wanted
    assert matches[0]["path"] == str(query)
    index(unchanged=len(photos) + 3)
    return shop


def catalogue(shop, pictures, categories, model):
    write_manifest(shop / "catalogue.csv", pictures, categories)
    bier("index", f"--model={model}", "--gallery=catalogue.db", "catalogue.csv", cwd=shop)
    results = bier("identify", "--gallery=catalogue.db", "--false-accept=0.05", "photos", cwd=shop)
    truth = np.array([Path(result["query"]).parent.name for result in results])
    found = np.array([[match["label"] for match in result["matches"]] for result in results])
    hits, said = found == truth[:, None], np.array([result["label"] or "" for result in results])
    kinds = [categories[a] == categories[b] for a, b in zip(found[:, 0], truth, strict=True)]
    print(
        f"{len(truth)} shop photos against {len(pictures)} catalogue pictures: the product is "
        f"first for {hits[:, 0].mean():.1%}, among five for {hits.any(axis=1).mean():.1%}, and its "
        f"category first for {np.mean(kinds):.1%}. At 5% false accepts, identify names "
        f"{np.mean(said == truth):.1%} rightly and {np.mean((said != truth) & (said != '')):.1%} "
        "wrongly."
    )


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--workdir", required=True, type=lambda text: Path(text).resolve())
    parser.add_argument("--groceries", required=True, type=lambda text: Path(text).resolve())
    parser.add_argument("--model", default="facebook/dinov2-small")
    parser.add_argument("--photos", type=int, default=4)
    args = parser.parse_args()
    with (args.groceries / "classes.csv").open(newline="") as file:
        _, *products = csv.reader(file)
    categories = {row[0]: row[2] for row in products}
    shop, spare, random = args.workdir / "shop", {}, np.random.default_rng(0)
    for name in categories:
        paths = list(random.permutation(sorted(args.groceries.glob(f"test/**/{name}/*.jpg"))))
        (shop / "photos" / name).mkdir(parents=True)
        for path in paths[: args.photos]:
            shutil.copy(path, shop / "photos" / name)
        spare[name] = paths[args.photos :]
    model = os.path.abspath(args.model) if os.path.exists(args.model) else args.model
    shop = week(shop, spare, categories, model)
    catalogue(shop, [args.groceries / row[4].lstrip("/") for row in products], categories, model)


if __name__ == "__main__":
    main()
