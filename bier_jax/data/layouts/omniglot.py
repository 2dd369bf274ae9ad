"""Omniglot: the background alphabets train, and the evaluation alphabets test."""

from pathlib import Path

from bier_jax.data.layouts.benchmark import Benchmark
from bier_jax.data.layouts.walk import walk_images
from bier_jax.data.locate import require_file
from bier_jax.data.records import Dataset, Role, make_records
from bier_jax.errors import UserError

BENCHMARK = Benchmark(
    "omniglot", ks=(1, 2, 4, 8), official={"train": (19_280, 964), "test": (13_180, 659)}
)
OBTAIN = (
    "Unpack images_background.zip and images_evaluation.zip there, or leave data.root empty to "
    "download them."
)


def read(root: Path) -> Dataset:
    paths, labels, roles = [], [], []
    for name, role in (("images_background", Role.TRAIN), ("images_evaluation", Role.TEST)):
        folder = require_file(root, name, mend=OBTAIN)
        listing = walk_images(folder)
        images = zip(listing.paths, listing.folders, strict=True)
        drawings = [(path, parents) for path, parents in images if len(parents) >= 2]
        if not drawings:
            raise UserError(f"{folder} holds no <alphabet>/<character>/ images. {OBTAIN}")
        for path, parents in drawings:
            paths.append(path)
            # Names like character01 repeat across alphabets.
            labels.append("/".join(parents[-2:]))
            roles.append(role)
    records = make_records(paths, labels, roles=roles)
    return BENCHMARK.describe(records)
