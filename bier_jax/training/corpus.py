"""A data set as features: images under a backbone, or vectors as they were given."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from bier_jax import mesh
from bier_jax.core import whitening
from bier_jax.data.duplicates import content_keys
from bier_jax.data.records import Dataset
from bier_jax.data.survey import CACHE_VERSION, Survey, survey_only
from bier_jax.data.vectors import vectors_of
from bier_jax.model.extractor import ImageExtractor
from bier_jax.model.feature_cache import cached_features
from bier_jax.model.images import Images
from bier_jax.model.model import Model, digest
from bier_jax.model.runner import Runner


@dataclasses.dataclass(frozen=True, eq=False)
class ImageCorpus:
    dataset: Dataset
    untrained: Model
    images: Images
    dtype: Any
    devices: mesh.Devices
    _runners: dict[Any, Runner] = dataclasses.field(default_factory=dict, init=False)

    @property
    def survey(self) -> Survey:
        return self.images.store.survey

    @functools.cached_property
    def identity(self) -> str:
        """Changes with whatever the untrained backbone computes, but for its pooling."""
        model = self.untrained
        assert isinstance(model.extractor, ImageExtractor)
        computation = model.extractor.computation(model.probe)
        return digest(model.variables, f"{computation} {self.dtype} {CACHE_VERSION}")

    def runner(self, extractor: Any) -> Runner:
        """One for each extractor, so that its program is compiled once."""
        if extractor not in self._runners:
            self._runners[extractor] = Runner(extractor, self.dtype, self.devices)
        return self._runners[extractor]

    def compile(self, extractor: Any) -> None:
        runner = self.runner(extractor)
        runner.compile((self.untrained.variables, {}), runner.batch_size)

    def features(self, model: Model, rows: np.ndarray) -> np.ndarray:
        """The features that `model`'s head takes. The untrained backbone's are cached."""
        untrained = self.untrained
        if model.variables is untrained.variables and model.extractor == untrained.extractor:
            return self._untrained_features(rows)
        return np.concatenate(list(self._compute(model, rows)))

    @functools.cached_property
    def _held(self) -> tuple[np.ndarray, np.ndarray]:
        """Room for every image's untrained features, and a mask of those that are there."""
        count, (width,) = len(self.dataset.records), self.untrained.group_sizes
        return np.zeros((count, width), np.float32), np.zeros(count, bool)

    def _untrained_features(self, rows: np.ndarray) -> np.ndarray:
        """Only those that are asked for are computed, so a trial on a sample costs little."""
        features, is_held = self._held
        if len(new := np.unique(rows[~is_held[rows]])):
            extractor, variables = self.untrained.extractor, self.untrained.variables
            assert isinstance(extractor, ImageExtractor)
            features[new] = cached_features(
                self.identity,
                content_keys(self.dataset.records, self.survey)[new],
                widths=dict(zip(extractor.pooling, extractor.widths(variables), strict=True)),
                compute=lambda places: self._compute(self.untrained, new[places]),
            )
            is_held[new] = True
        return features[rows]

    def _compute(self, model: Model, rows: np.ndarray) -> Iterator[np.ndarray]:
        runner = self.runner(model.extractor)
        size = runner.batch_size
        counts = [min(size, len(rows) - start) for start in range(0, len(rows), size)]

        def rows_at(batch: int) -> np.ndarray:
            # The last batch repeats an image to keep its shape.
            return rows.take(batch * size + np.arange(size), mode="clip")

        weights = self.devices.place((model.variables, {}))
        with contextlib.closing(self.images.batches(rows_at, 0, len(counts))) as pixels:
            yield from runner.run(weights, zip(pixels, counts, strict=True))


@dataclasses.dataclass(frozen=True, eq=False)
class VectorCorpus:
    dataset: Dataset
    untrained: Model
    identity = ""  # The data's own says it all.

    @functools.cached_property
    def survey(self) -> Survey:
        return survey_only(self.dataset.records, self.dataset.records.fingerprint())

    def compile(self, extractor: Any) -> None: ...

    def features(self, model: Model, rows: np.ndarray) -> np.ndarray:
        return vectors_of(self.dataset.records.take(rows))


Corpus = ImageCorpus | VectorCorpus


@dataclasses.dataclass(frozen=True, eq=False)
class Part:
    """The rows of a corpus that a model is fitted on."""

    corpus: Corpus
    rows: np.ndarray

    @functools.cached_property
    def classes(self) -> np.ndarray:
        labels = self.corpus.dataset.records.labels[self.rows]
        return np.unique(labels, return_inverse=True)[1].astype(np.int32)

    @property
    def features(self) -> np.ndarray:
        return self.corpus.features(self.corpus.untrained, self.rows)

    @functools.cached_property
    def statistics(self) -> whitening.ClassStatistics:
        """Slow to find, and the same for every trial."""
        return whitening.class_statistics(self.features, self.classes)

    @functools.cached_property
    def keys(self) -> np.ndarray:
        return np.unique(content_keys(self.corpus.dataset.records, self.corpus.survey)[self.rows])
