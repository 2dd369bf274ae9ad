"""Which data a run reads, and how that is split."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from bier_jax.config import reads_vectors
from bier_jax.data.records import DEFAULT_KS, Dataset, Records, make_records
from bier_jax.data.sources import list_images, read_dataset
from bier_jax.data.splits import Splits, make_splits
from bier_jax.data.survey import Survey
from bier_jax.data.vectors import Vectors, split_roles
from bier_jax.errors import UserError
from bier_jax.metrics.embeddings import Embeddings, load_embeddings
from bier_jax.metrics.inputs import non_finite
from bier_jax.metrics.labels import as_labels, as_texts


@dataclasses.dataclass(frozen=True)
class DataSource:
    layout: str
    root: str
    name: str
    crop_to_box: bool

    @classmethod
    def of(cls, data: Mapping[str, Any]) -> "DataSource":
        """From the `data` section of a config."""
        return cls(**{field.name: data[field.name] for field in dataclasses.fields(cls)})

    def read(self) -> Dataset:
        if not reads_vectors(self.root):
            return read_dataset(
                self.layout, self.root, crop_to_box=self.crop_to_box, name=self.name
            )
        found = load_embeddings(self.root)
        as_labels(found.labels, len(found.vectors), f"labels in {self.root}")
        if self.layout != "folder" and found.split is None:
            raise UserError(
                f"{self.root} has no `split` array, so it cannot follow the protocol of "
                f"'{self.layout}'. Add one that says train or test, or use configs/folder.py."
            )
        notes = {"dataset": "vectors", "benchmark": False, "protocol": "vectors"}
        return Dataset(vector_records(found), DEFAULT_KS, notes)


@dataclasses.dataclass(frozen=True)
class SplitRule:
    validation_share: float
    adjacent: bool
    seed: int

    @classmethod
    def of(cls, data: Mapping[str, Any]) -> "SplitRule":
        """From the `data` section of a config."""
        adjacent = data["validation_classes"] == "adjacent"
        return cls(data["validation_share"], adjacent, data["split_seed"])

    def apply(self, dataset: Dataset, survey: Survey) -> Splits:
        return make_splits(dataset, survey, **vars(self))


def list_inputs(paths: Sequence[str]) -> Records:
    """The images in files, folders and manifests, or the vectors in one `.npz`."""
    if len(paths) == 1 and reads_vectors(paths[0]):
        return vector_records(load_embeddings(paths[0]))
    return list_images(paths)


def vector_records(found: Embeddings) -> Records:
    """Vectors without paths are named by their rows."""
    with np.errstate(over="ignore"):
        matrix = np.ascontiguousarray(found.vectors, np.float32)
    if not np.isfinite(matrix).all():
        raise non_finite(matrix, "vectors")
    labels, groups = (None if v is None else as_texts(v) for v in (found.labels, found.groups))
    return make_records(
        np.arange(len(matrix)) if found.paths is None else found.paths,
        labels,
        boxes=found.boxes,
        roles=None if found.split is None else split_roles(found.split),
        groups=groups,
        archive=Vectors(matrix, found.model_id or "", found.paths_folder),
    )
