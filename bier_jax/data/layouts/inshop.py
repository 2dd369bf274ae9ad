"""DeepFashion's In-Shop Clothes Retrieval."""

from pathlib import Path

from bier_jax.data.layouts.benchmark import Benchmark
from bier_jax.data.locate import find_file, locate_images, require_file
from bier_jax.data.records import Dataset, Role, make_records
from bier_jax.data.tables import IMAGE_NAME, WORD, read_columns

BENCHMARK = Benchmark(
    "inshop",
    ks=(1, 10, 20, 30, 40, 50),
    official={"train": (25_882, 3_997), "query": (14_218, 3_985), "gallery": (12_612, 3_985)},
)
OBTAIN = (
    "Get DeepFashion's In-shop Clothes Retrieval Benchmark from its authors, unpack Img/img.zip, "
    "and set data.root to the folder that holds Eval/list_eval_partition.txt and img/."
)
_ROLES = {"train": Role.TRAIN, "query": Role.TEST | Role.QUERY, "gallery": Role.TEST | Role.GALLERY}


def read(root: Path) -> Dataset:
    index = require_file(root, "list_eval_partition.txt", mend=OBTAIN)
    names, items, statuses = read_columns(
        index, IMAGE_NAME, WORD, "|".join(_ROLES), example="img/MEN/a.jpg id_00000080 train"
    )
    folder = index.parent.parent if index.parent.name == "Eval" else index.parent
    # The archive is unpacked beside Eval/ by some, and inside Img/ by others.
    first = Path(names[0].replace("\\", "/"))
    if found := find_file(folder, str(first)):
        folder = found.parents[len(first.parts) - 1]
    records = make_records(
        locate_images(folder, names, listed_in=index, mend=OBTAIN),
        [item.lower() for item in items],
        roles=[_ROLES[status.lower()] for status in statuses],
    )
    return BENCHMARK.describe(records)
