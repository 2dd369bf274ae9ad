"""One fit of a model to some rows of a problem: its start, its batches and its models."""

import contextlib
import dataclasses
import logging
from collections.abc import Generator
from typing import Any

import jax
import numpy as np
import scipy.linalg
from ml_collections import ConfigDict

from bier_jax import mesh
from bier_jax.config import may_whiten_again
from bier_jax.data.sampler import BalancedSampler
from bier_jax.model.model import Extractor, Model
from bier_jax.training import plan
from bier_jax.training.decorrelate import decorrelate
from bier_jax.training.problem import Problem
from bier_jax.training.step import Batch, Constants, State, all_finite, map_features, weights_of
from bier_jax.training.whitening import Start, Whitening, plain_start, start_shapes

logger = logging.getLogger(__name__)

_DECORRELATION_SAMPLE = 20_000


class Fit:
    """Trains on `rows` under a schedule of `steps`. `loop.run` drives it."""

    def __init__(self, config: ConfigDict, problem: Problem, rows: np.ndarray, steps: int) -> None:
        self.config, self.problem, self.rows, self.steps = config, problem, rows, steps
        self.devices = problem.devices
        self.trainer = plan.make_trainer(config, self.devices)
        labels = problem.dataset.records.labels[rows]
        self.classes = np.unique(labels, return_inverse=True)[1].astype(np.int32)
        self.sampler = BalancedSampler(
            *(self.classes, config.train.batch_size, config.train.per_class),
            seed=config.seed,
            devices=self.devices.count,
        )
        self._resident = config.model.frozen or problem.images.resident
        self.start = start_shapes(
            sum(problem.feature_widths), config.model.width, bool(config.head.shrinkages)
        )
        self._shapes = jax.eval_shape(self._initial_state, problem.variables, self.start.kernel)
        # The step compiles while features are computed and the head's start is found.
        source = self._source_shape()
        version = (config.to_json(), source.shape, self.sampler.batch_size, str(self._shapes))
        self.compiled_step = problem.compiler.start("step", version, lambda: self._lower(source))
        self.compiled_check = problem.compiler.start(
            "check", version, lambda: all_finite.lower(self.state_like())
        )
        if may_whiten_again(config) and config.head.again_pooling:
            # This also refuses a block that the backbone lacks, before any training.
            reader = problem.reader_for(self._widened_extractor())
            problem.compiler.start("again", reader, lambda: reader.lower(problem.variables))

    def state_like(self) -> State:
        """The state's shapes and shardings."""
        return jax.tree.map(
            lambda leaf, to: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=to),
            *(self._shapes, self.trainer.shardings(self._shapes)),
        )

    def begin(self, shrinkage: float | None) -> tuple[State, float | None]:
        """The first state, and its shrinkage: the one given, or else the best on validation."""
        config, features = self.config, self.problem.features[self.rows]
        if config.head.shrinkages:
            start, shrinkage = self._whitened_start(shrinkage)
        else:
            start = plain_start(features, config.model.width, config.seed)
        if config.diversity.init != "none" and config.model.learners > 1:
            sample = np.random.default_rng(config.seed).permutation(len(features))
            inputs = map_features(features[sample[:_DECORRELATION_SAMPLE]], *start[:2])
            kernel = decorrelate(
                *(start.kernel, np.asarray(inputs), jax.random.key(config.seed)),
                loss=config.diversity.init,
                group_sizes=self.trainer.objective.group_sizes,
                steps=config.diversity.init_steps,
                sgd=config.optimizer.name == "sgd",
            )
            start = start._replace(kernel=kernel)
        self.start = mesh.from_first_host(start)
        shardings = self.trainer.shardings(self._shapes)
        build = jax.jit(self._initial_state, out_shardings=shardings)
        variables = {} if config.model.frozen else self.problem.variables
        return build(variables, self.start.kernel), shrinkage

    def constants(self) -> Constants:
        return self.devices.place(self._constants())

    def batches(self, first: int, last: int) -> Generator[Batch, None, None]:
        """The batches of the steps from `first` up to `last`. Each host reads only its share."""
        devices, images = self.devices, self.problem.images

        def own(step: int) -> np.ndarray:
            return devices.own_rows(self.sampler(step))

        if not self._resident:
            stream = images.batches(lambda step: self.rows[own(step)], first, last)
            with contextlib.closing(stream):
                for step, pixels in enumerate(stream, first):
                    labels = self.classes[own(step)]
                    yield Batch(pixels, None, devices.join_rows(labels))
            return
        if self.config.model.frozen:
            mapped = map_features(self.problem.features[self.rows], *self.start[:2])
            source, rows = devices.place(mapped), np.arange(len(self.rows))
        else:
            source, rows = images.resident_pixels, self.rows
        for step in range(first, last):
            chosen = own(step)
            indices = devices.join_rows(rows[chosen].astype(np.int32))
            yield Batch(source, indices, devices.join_rows(self.classes[chosen]))

    def weights(self, state: State) -> dict[str, Any]:
        """A host copy of the weights that a model is made from."""
        return self.devices.to_host(state.average or weights_of(state))

    def model(self, weights: dict[str, Any]) -> Model:
        tuned = {name: weights[name] for name in ("params", "batch_stats")}
        variables = self.problem.variables if self.config.model.frozen else tuned
        return self._model(variables, self.start.head(weights["kernel"]))

    def whitened_again(self, variables: dict[str, Any], shrinkage: float) -> Model:
        """The tuned backbone, under a closed-form head like the whitened start."""
        extractor, sizes = self._widened_extractor(), self.config.head.again_group_sizes
        features = self.problem.features_of(extractor, variables, self.rows)
        # One run of axes, cut into `sizes`, gives each learner axes of its own.
        runs = (sum(sizes),) if sizes else self.trainer.objective.group_sizes
        start = Whitening(features, self.classes).start(shrinkage, runs)
        head = mesh.from_first_host(start.head(start.kernel))
        return self._model(variables, head, extractor, sizes)

    def _widened_extractor(self) -> Extractor:
        trained = self.problem.reader.extractor
        pooling = dict.fromkeys((*trained.pooling, *self.config.head.again_pooling))
        return dataclasses.replace(trained, pooling=tuple(pooling))

    def _model(
        self,
        variables: dict[str, Any],
        head: dict[str, Any],
        extractor: Extractor | None = None,
        groups: tuple[int, ...] = (),
    ) -> Model:
        extractor = extractor or self.problem.reader.extractor
        groups = groups or self.trainer.objective.group_sizes
        if self.config.model.turn_per_learner:
            extractor = dataclasses.replace(extractor, turns=len(groups))
            learners = np.split(head["kernel"], np.cumsum(groups)[:-1], axis=1)
            mean = np.tile(head["mean"], len(groups))
            head = {"mean": mean, "kernel": scipy.linalg.block_diag(*learners)}
        return Model(extractor, variables, head, groups, self.config.model.weighting)

    def _whitened_start(self, shrinkage: float | None) -> tuple[Start, float]:
        options = self.config.head.shrinkages
        whitening = self.problem.whitening(self.rows, self.classes)

        def start_at(shrinkage: float) -> Start:
            return whitening.start(shrinkage, self.trainer.objective.group_sizes)

        if shrinkage is None and (len(options) == 1 or self.problem.splits.validation is None):
            shrinkage = options[len(options) // 2]
        if shrinkage is not None:
            return start_at(shrinkage), shrinkage

        def validated(shrinkage: float) -> tuple[float, float, Start]:
            start = start_at(shrinkage)
            model = self._model(self.problem.variables, start.head(start.kernel))
            return self.problem.validate(model)["map@r"], shrinkage, start

        _, best, start = max(map(validated, options), key=lambda found: found[0])
        logger.info("Whitening validates best with a shrinkage of %g.", best)
        return start, best

    def _initial_state(self, variables: dict[str, Any], kernel: Any) -> State:
        head = plan.initial_head(self.trainer, kernel, self.classes.max() + 1, self.config.seed)
        return self.trainer.initial_state(variables, head)

    def _constants(self) -> Constants:
        config = self.config
        fixed_map = (None, None) if config.model.frozen else self.start[:2]
        rates, lambda_div = plan.make_rates(config, self.steps), config.diversity.lambda_div
        return Constants(np.int32(config.seed), rates, np.float32(lambda_div), *fixed_map)

    def _source_shape(self) -> jax.ShapeDtypeStruct:
        if self.config.model.frozen:
            return jax.ShapeDtypeStruct((len(self.rows), len(self.start.kernel)), np.float32)
        images, *shape = self.problem.images.shape
        count = images if self._resident else self.sampler.batch_size
        return jax.ShapeDtypeStruct((count, *shape), np.uint8)

    def _lower(self, source: jax.ShapeDtypeStruct) -> Any:
        indices = jax.ShapeDtypeStruct((self.sampler.batch_size,), np.int32)
        batch = Batch(source, indices if self._resident else None, indices)
        step = self.trainer.jit(self._shapes, resident=self._resident)
        return step.lower(self._shapes, self._constants(), batch)
