"""Turns a config into the plain values that the rest of a run works from."""

import dataclasses
import functools
import inspect
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from bier_jax import core, mesh
from bier_jax.backbones.backbone import RANDOM
from bier_jax.backbones.description import Description, describe
from bier_jax.config import AUTO, reads_vectors
from bier_jax.core.boosting import RULES
from bier_jax.core.losses import LOSSES
from bier_jax.data.augment import Augmentation
from bier_jax.data.records import Dataset
from bier_jax.data.vectors import Vectors
from bier_jax.errors import UserError, look_up
from bier_jax.model.extractor import ImageExtractor, VectorExtractor
from bier_jax.model.images import Images
from bier_jax.model.model import untrained_model
from bier_jax.runs.inputs import DataSource, SplitRule
from bier_jax.training.corpus import Corpus, ImageCorpus, VectorCorpus
from bier_jax.training.decorrelate import decorrelate
from bier_jax.training.fit import Intervals, Recipe
from bier_jax.training.heads import Head, Starts
from bier_jax.training.objective import Objective
from bier_jax.training.optimizer import OPTIMIZERS, SCHEDULES
from bier_jax.training.sources import FeatureSource, ImageSource, Source
from bier_jax.training.step import Trainer

_AUTOMATIC_EPOCHS = 20
_AUTOMATIC_STEPS = (100, 20_000)


@dataclasses.dataclass(frozen=True)
class CorpusPlan:
    """The data and the untrained backbone. Runs with equal plans can share one corpus."""

    data: DataSource
    extractor: ImageExtractor | None  # None if the data is vectors.
    weights: str
    random_seed: int | None  # None unless the weights are random.
    store: str
    precision: str
    devices: mesh.Devices

    def open(self, dataset: Dataset | None = None) -> Corpus:
        dataset = dataset or self.data.read()
        if isinstance(vectors := dataset.records.archive, Vectors):
            given = VectorExtractor(vectors.matrix.shape[1], vectors.made_by)
            return VectorCorpus(dataset, untrained_model(given))
        assert self.extractor
        untrained = untrained_model(self.extractor, self.weights, self.random_seed or 0)
        images = Images(
            dataset.records, self.extractor.geometry, mode=self.store, devices=self.devices
        )
        dtype = mesh.compute_dtype(self.precision)
        return ImageCorpus(dataset, untrained, images, dtype=dtype, devices=self.devices)


@dataclasses.dataclass(frozen=True)
class Plan:
    corpus: CorpusPlan
    split: SplitRule
    recipe: Recipe
    steps: int  # Below 0, they follow the size of the data.
    refit: str
    tunes: bool  # Whether any training step reads images.

    def run_length(self, images: int) -> int:
        automatic = np.clip(_AUTOMATIC_EPOCHS * images // self.recipe.batch_size, *_AUTOMATIC_STEPS)
        return self.steps if self.steps >= 0 else int(automatic)


def make_plan(config: ConfigDict, devices: mesh.Devices) -> Plan:
    """Also checks every name in the config, so call it before any slow work."""
    model, head, optimizer, train = config.model, config.head, config.optimizer, config.train
    data = DataSource.of(config.data)
    devices.check_batch_size(train.batch_size)
    source: Source = FeatureSource(devices)
    extractor = random_seed = None
    weights = model.weights
    if not reads_vectors(data.root):
        backbone = _prepared(describe(model.backbone), **config.image)
        weights = weights or backbone.folder  # Two folders can have equal descriptions.
        poolings = tuple(dict.fromkeys(model.pooling))
        extractor = ImageExtractor(backbone, poolings, model.flip_average)
        module = extractor.module(
            mesh.compute_dtype(model.precision),
            train_statistics=model.train_statistics,
            tune_from=model.tune_from,
            remat=model.remat,
        )
        if not model.frozen:
            source = ImageSource(devices, module, Augmentation(**config.augment))
        if weights == RANDOM or not (weights or backbone.pretrained):
            random_seed = config.seed
    tunes = isinstance(source, ImageSource) and train.steps != 0
    corpus = CorpusPlan(
        data,
        extractor,
        weights=weights,
        random_seed=random_seed,
        # Pixels that are seen once are not worth keeping.
        store=config.data.store if tunes or config.data.store == "disk" else "stream",
        precision=model.precision,
        devices=devices,
    )
    sizes = model.group_sizes or core.derive_group_sizes(model.width, model.learners)
    shape = Head(sizes, model.weighting, model.turn_per_learner, centring=head.centring)
    last_shape = dataclasses.replace(
        shape,
        group_sizes=head.again_group_sizes or sizes,
        own_axes=bool(head.again_group_sizes),
        more_pooling=head.again_pooling,
    )
    look_up("optimizer", optimizer.name, OPTIMIZERS)
    look_up("schedule", optimizer.schedule, SCHEDULES)
    trainer = Trainer(
        source,
        _objective(config.loss, config.diversity, sizes),
        dropout=head.dropout,
        optimizer=optimizer.name,
        schedule=optimizer.schedule,
        average_decay=optimizer.average,
        shard_parameters=train.shard_parameters,
    )
    spread = functools.partial(
        decorrelate,
        loss=config.diversity.init,
        group_sizes=sizes,
        steps=config.diversity.init_steps,
        sgd=optimizer.name == "sgd",
        seed=config.seed,
    )
    decorrelates = config.diversity.init != "none"
    recipe = Recipe(
        trainer,
        Starts(shape, head.shrinkages, config.seed, decorrelate=spread if decorrelates else None),
        last_head=last_shape if head.whiten_again else None,
        seed=config.seed,
        batch_size=train.batch_size,
        per_class=train.per_class,
        learning_rate=optimizer.learning_rate,
        head_learning_rate=optimizer.head_learning_rate,
        weight_decay=optimizer.weight_decay,
        warmup_share=optimizer.warmup_share,
        lambda_div=config.diversity.lambda_div,
        intervals=Intervals(train.log_every, train.validate_every, train.checkpoint_every),
        fall_back=train.fall_back,
        refit_further=train.refit_further,
    )
    split = SplitRule.of(config.data)
    return Plan(corpus, split, recipe, steps=train.steps, refit=train.refit, tunes=tunes)


def _prepared(usual: Description, *, resize: Any, size: Any, fit: str) -> Description:
    """The backbone with the user's preprocessing. A side that is not given keeps its proportion."""
    margin = np.divide(usual.resize, usual.size)
    if size == AUTO:
        size = usual.size if resize == AUTO else np.round(resize / margin)
    if resize == AUTO:
        resize = np.round(size * margin)
    resize, size = (tuple(np.broadcast_to(s, 2).astype(int).tolist()) for s in (resize, size))
    if np.greater(size, resize).any():
        raise UserError("image.size is cut out of image.resize, so it cannot be larger.")
    return dataclasses.replace(
        usual, resize=resize, size=size, fit=usual.fit if fit == AUTO else fit
    )


def _objective(loss: Any, diversity: Any, sizes: tuple[int, ...]) -> Objective:
    make_loss = look_up("loss", loss.name, LOSSES)
    accepted = inspect.signature(make_loss).parameters
    for option, value in loss.options.items():
        default = look_up(f"option of {loss.name}", option, accepted).default
        if isinstance(default, float) and not isinstance(value, int | float):
            raise UserError(f"loss.options.{option} must be a number, not {value!r}.")
    look_up("boosting rule", loss.rule, RULES)
    try:
        metric = make_loss(**loss.options)
    except ValueError as error:
        raise UserError(f"In loss.options of {loss.name}: {error}") from error
    return Objective(
        sizes,
        metric,
        rule=loss.rule,
        auxiliary=diversity.auxiliary,
        lambda_w=diversity.lambda_w,
    )
