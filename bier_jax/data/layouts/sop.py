"""Stanford Online Products."""

from pathlib import Path

from bier_jax.data.layouts.benchmark import Benchmark
from bier_jax.data.locate import locate_images, require_file
from bier_jax.data.records import Dataset, Role, make_records
from bier_jax.data.tables import IMAGE_NAME, INTEGER, read_columns, to_integer

BENCHMARK = Benchmark(
    "sop", ks=(1, 10, 100, 1000), official={"train": (59_551, 11_318), "test": (60_502, 11_316)}
)
OBTAIN = (
    "Get Stanford_Online_Products.zip from its authors, unpack it, and set data.root to the "
    "folder that holds Ebay_train.txt."
)


def read(root: Path) -> Dataset:
    folder = require_file(root, "Ebay_train.txt", mend=OBTAIN).parent
    paths, labels, roles = [], [], []
    for name, role in (("Ebay_train.txt", Role.TRAIN), ("Ebay_test.txt", Role.TEST)):
        _, class_ids, _, names = read_columns(
            folder / name, *[INTEGER] * 3, IMAGE_NAME, example="1 1 1 bicycle_final/1_0.JPG"
        )
        paths += locate_images(folder, names, listed_in=folder / name, mend=OBTAIN)
        labels += list(map(to_integer, class_ids))
        roles += [role] * len(names)
    records = make_records(paths, labels, roles=roles)
    return BENCHMARK.describe(records)
