"""What a config's data and backbone give before anything is fitted."""

import dataclasses
import functools
import logging
import time
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict
from tqdm import tqdm

from bier_jax import mesh
from bier_jax.backbones import backbone as backbones
from bier_jax.config import data_source, flatten, validation_split
from bier_jax.data.records import Dataset
from bier_jax.data.sources import read_dataset
from bier_jax.data.splits import Splits, make_splits
from bier_jax.metrics import scoring
from bier_jax.metrics.embeddings import Embeddings
from bier_jax.model.file import digest
from bier_jax.model.model import Extractor, Model
from bier_jax.training.compiler import Compiler
from bier_jax.training.features import FeatureReader
from bier_jax.training.images import Images
from bier_jax.training.whitening import Whitening

logger = logging.getLogger(__name__)


@dataclasses.dataclass(eq=False)
class Problem:
    """The images, their splits and the untrained backbone. Fits that share these share one."""

    dataset: Dataset
    images: Images
    split_options: dict[str, Any]
    reader: FeatureReader
    variables: dict[str, Any]
    weights_id: str
    identity: tuple[Any, Any, Any]  # The settings behind the images, the features and the splits.
    compiler: Compiler = dataclasses.field(default_factory=Compiler)
    _whitenings: dict[bytes, Whitening] = dataclasses.field(default_factory=dict)
    _readers: dict[Extractor, FeatureReader] = dataclasses.field(default_factory=dict)

    @classmethod
    def open(
        cls, config: ConfigDict, devices: mesh.Devices, earlier: "Problem | None" = None
    ) -> "Problem":
        """Reuses as much of `earlier` as the config allows."""
        data, model, image = config.data, config.model, config.image
        extractor = Extractor(
            model.backbone, model.pooling, image.resize, image.size, image.fit, model.flip_average
        )
        # A frozen backbone sees each image once, so there is nothing to gain by keeping pixels.
        seen_once = model.frozen or config.train.steps == 0
        mode = "stream" if seen_once and data.store != "disk" else data.store
        weights_id = backbones.weights_id(model.backbone, model.weights)
        seed = config.seed if weights_id == backbones.RANDOM else 0
        split = validation_split(flatten(config.to_dict()))
        identity = (
            (data_source(data), extractor.geometry, mode),
            (extractor, model.precision, weights_id, seed),
            split,
        )
        if earlier and earlier.identity == identity:
            return earlier
        same_images = earlier if earlier and earlier.identity[0] == identity[0] else None
        reader = FeatureReader(extractor, mesh.compute_dtype(model.precision), devices)
        dataset = same_images.dataset if same_images else read_dataset(**data_source(data))
        variables = backbones.initial_variables(
            extractor.module(),
            image_size=image.size,
            weights=model.weights,
            key=jax.random.key(seed),
        )
        variables = jax.device_get(variables)
        if weights_id == backbones.RANDOM:
            weights_id = digest(variables)
        if config.cpu_advice and mesh.on_cpu() and earlier is None:
            _announce_duration(config, reader, variables, len(dataset.records))
        images = (
            same_images.images
            if same_images
            else Images(dataset.records, extractor.geometry, mode, devices)
        )
        return cls(dataset, images, split, reader, variables, weights_id, identity)

    @property
    def content_id(self) -> str:
        return self.images.store.survey.content_id

    @functools.cached_property
    def splits(self) -> Splits:
        return make_splits(self.dataset, self.images.store.survey, **self.split_options)

    @property
    def devices(self) -> mesh.Devices:
        return self.reader.devices

    @functools.cached_property
    def features(self) -> np.ndarray:
        """The untrained backbone's features of every image."""
        return self.reader.read_all(
            self.variables, self.weights_id, self.images, self.feature_widths
        )

    @functools.cached_property
    def feature_widths(self) -> list[int]:
        return self.reader.extractor.widths(self.variables)

    @property
    def untrained(self) -> Model:
        return Model(self.reader.extractor, self.variables, {}, (self.features.shape[1],))

    @functools.cached_property
    def untrained_validation(self) -> scoring.Metrics:
        return self.validate(self.untrained)

    def whitening(self, rows: np.ndarray, classes: np.ndarray) -> Whitening:
        """The statistics of these rows. They are slow to find, and the same for every trial."""
        key = rows.tobytes()
        if key not in self._whitenings:
            self._whitenings[key] = Whitening(self.features[rows], classes)
        return self._whitenings[key]

    def reader_for(self, extractor: Extractor) -> FeatureReader:
        """One reader for each extractor, so that its program is compiled once."""
        if extractor == self.reader.extractor:
            return self.reader
        if extractor not in self._readers:
            self._readers[extractor] = FeatureReader(extractor, self.reader.dtype, self.devices)
        return self._readers[extractor]

    def features_of(self, extractor: Extractor, variables: Any, rows: np.ndarray) -> np.ndarray:
        reader = self.reader_for(extractor)
        if reader is self.reader and variables is self.variables:
            return self.features[rows]
        return reader.read(self.devices.place(variables), self.images, rows)

    def embed(self, model: Model, rows: np.ndarray) -> Embeddings:
        features = self.features_of(model.extractor, model.variables, rows)
        records, vectors = self.dataset.records, np.asarray(model.vectors(features))
        return Embeddings(
            vectors, records.labels[rows], records.paths[rows], None, model.group_sizes
        )

    def validate(self, model: Model, *, per_learner: bool = False) -> scoring.Metrics:
        task = self.splits.validation
        assert task is not None
        rows = scoring.rows_of(task)
        sides = scoring.sides(task, rows, self.embed(model, rows))
        return scoring.score(*sides, per_learner=per_learner, **self._scoring_options)

    def test(
        self, model: Model, *, per_learner: bool = False
    ) -> tuple[scoring.Metrics, tuple[Embeddings, Embeddings | None]]:
        """The test metrics, and the headline protocol's queries and gallery."""
        tasks = [task for draws in self.splits.tests.values() for task in draws]
        rows = scoring.rows_of(*tasks)
        found = self.embed(model, rows)
        metrics = scoring.score_tests(
            self.splits.tests, rows, found, per_learner=per_learner, **self._scoring_options
        )
        return metrics, scoring.sides(tasks[0], rows, found)

    @property
    def _scoring_options(self) -> dict[str, Any]:
        return {"ks": self.dataset.ks, "share": mesh.host_share(), "gather": mesh.gather}


def _announce_duration(
    config: ConfigDict, reader: FeatureReader, variables: Any, images: int
) -> None:
    """Times one forward pass. A training step costs about three."""
    shape = (reader.batch_size // jax.process_count(), *reader.extractor.geometry.shape)
    pixels = reader.devices.join_rows(np.ones(shape, np.uint8))
    variables = reader.devices.place(variables)
    reader.forward(variables, pixels).block_until_ready()
    start = time.perf_counter()
    reader.forward(variables, pixels).block_until_ready()
    per_image = (time.perf_counter() - start) / reader.batch_size
    trained = 0 if config.model.frozen else max(config.train.steps, 0) * config.train.batch_size
    duration = tqdm.format_interval(per_image * (3 * trained + 2 * images))
    logger.warning(
        "There is no accelerator. On this CPU the run will take about %s ([h:]m:s). %s",
        *(duration, config.cpu_advice),
    )
