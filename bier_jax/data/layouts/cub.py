"""CUB-200-2011, read from its index files, since some copies hold extra images."""

from pathlib import Path

from bier_jax.data.layouts.benchmark import Benchmark, split_by_class_id
from bier_jax.data.locate import locate_images, require_file
from bier_jax.data.records import Dataset, make_records
from bier_jax.data.tables import IMAGE_NAME, INTEGER, NUMBER, read_columns, to_integer, to_number
from bier_jax.errors import UserError

BENCHMARK = Benchmark(
    "cub", ks=(1, 2, 4, 8, 16, 32), official={"train": (5_864, 100), "test": (5_924, 100)}
)
OBTAIN = "Unpack CUB_200_2011.tgz there, or leave data.root empty to download it."


def read(root: Path) -> Dataset:
    index = require_file(root, "images.txt", mend=OBTAIN)
    folder = index.parent
    id_cells, names = read_columns(index, INTEGER, IMAGE_NAME, example="1 001.Albatross/a.jpg")
    name_by_id = dict(zip(map(to_integer, id_cells), names, strict=True))
    ids = sorted(name_by_id)
    class_rows = _rows_for(ids, folder / "image_class_labels.txt", INTEGER, example="1 1")
    class_ids = [int(class_id) for (class_id,) in class_rows]
    boxes = None
    if (box_file := folder / "bounding_boxes.txt").exists():
        box_rows = _rows_for(ids, box_file, *[NUMBER] * 4, example="1 60.0 27.0 325.0 304.0")
        boxes = [(x, y, x + width, y + height) for x, y, width, height in box_rows]
    records = make_records(
        locate_images(
            folder / "images", map(name_by_id.__getitem__, ids), listed_in=index, mend=OBTAIN
        ),
        class_ids,
        boxes=boxes,
        roles=split_by_class_id(class_ids, 100),
    )
    return BENCHMARK.describe(records)


def _rows_for(ids: list[int], path: Path, *patterns: str, example: str) -> list[list[float]]:
    """The numbers that follow each image id in `path`."""
    columns = read_columns(path, INTEGER, *patterns, example=example)
    rows = {
        to_integer(key): list(map(to_number, rest)) for key, *rest in zip(*columns, strict=True)
    }
    for image_id in ids:
        if image_id not in rows:
            raise UserError(f"{path} has no row for image {image_id}. {OBTAIN}")
    return [rows[image_id] for image_id in ids]
