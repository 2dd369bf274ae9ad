"""PKU VehicleID, with its small, medium and large test lists."""

from pathlib import Path

from bier_jax.data.layouts.benchmark import Benchmark
from bier_jax.data.locate import locate_images, require_file
from bier_jax.data.records import Dataset, Role, make_records
from bier_jax.data.tables import INTEGER, read_columns, to_integer

BENCHMARK = Benchmark(
    "vehicleid",
    ks=(1, 5),
    official={
        "train": (113_346, 13_164),
        "small": (6_493, 800),
        "medium": (13_377, 1_600),
        "large": (19_777, 2_400),
    },
)
OBTAIN = (
    "Request VehicleID from Peking University, unpack it, and set data.root to the folder that "
    "holds image/ and train_test_split/."
)
_LISTS = {
    "train_list.txt": Role.TRAIN,
    "test_list_800.txt": Role.TEST | Role.SMALL,
    "test_list_1600.txt": Role.TEST | Role.MEDIUM,
    "test_list_2400.txt": Role.TEST | Role.LARGE,
}


def read(root: Path) -> Dataset:
    lists = require_file(root, "train_test_split/train_list.txt", mend=OBTAIN).parent
    require_file(lists, *list(_LISTS)[1:], mend=OBTAIN)
    vehicles: dict[str, int] = {}
    roles: dict[str, Role] = {}
    for list_name, role in _LISTS.items():
        if (lists / list_name).exists():
            for name, vehicle in read_list(lists / list_name):
                vehicles[name] = vehicle
                roles[name] = roles.get(name, Role.NONE) | role
    paths = locate_images(lists.parent / "image", vehicles, listed_in=lists, mend=OBTAIN)
    records = make_records(paths, list(vehicles.values()), roles=list(roles.values()))
    return BENCHMARK.describe(records)


def read_list(path: Path) -> list[tuple[str, int]]:
    """File names and vehicle ids. The leading zeros that a spreadsheet drops are put back."""
    images, vehicles = read_columns(path, INTEGER, INTEGER, example="0279029 23781")
    return [
        (f"{to_integer(image):07d}.jpg", to_integer(vehicle))
        for image, vehicle in zip(images, vehicles, strict=True)
    ]
