"""Which data a run reads, and how that is split."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from bier_jax.data.records import Dataset, Records
from bier_jax.data.sources import read_dataset
from bier_jax.data.splits import Splits, likely_training_rows, make_splits
from bier_jax.data.survey import Survey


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
        return read_dataset(self.layout, self.root, crop_to_box=self.crop_to_box, name=self.name)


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

    def likely_training_rows(self, records: Records) -> np.ndarray:
        return likely_training_rows(records, **vars(self))


def vector_extractor(root):
    raise NotImplementedError
