"""One fit of a recipe to a part of the data: its shapes, its first state and its models."""

import dataclasses
import functools
from typing import Any

import jax
import numpy as np

from bier_jax.core.whitening import Start
from bier_jax.data.sampler import BalancedSampler
from bier_jax.training.corpus import Part
from bier_jax.training.heads import Head, Starts
from bier_jax.training.judge import Candidate
from bier_jax.training.optimizer import Rates
from bier_jax.training.sources import Batch
from bier_jax.training.step import Constants, Programs, State, Trainer, weights_of


@dataclasses.dataclass(frozen=True)
class Intervals:
    """Steps between logged rows, validations and checkpoints. 0 follows the run's length."""

    log: int
    validate: int
    checkpoint: int


@dataclasses.dataclass(frozen=True, eq=False)
class Recipe:
    """How to get from a part of the data to a model."""

    trainer: Trainer
    starts: Starts
    last_head: Head | None  # To be whitened on the tuned backbone.
    seed: int
    batch_size: int
    per_class: int
    learning_rate: float
    head_learning_rate: float
    weight_decay: float
    warmup_share: float
    lambda_div: float
    intervals: Intervals
    fall_back: bool
    refit_further: float

    def constants(self, start: Start, steps: int) -> Constants:
        rates = Rates(
            backbone=self.learning_rate,
            head=self.head_learning_rate,
            weight_decay=self.weight_decay,
            steps=steps,
            warmup_steps=round(self.warmup_share * steps),
        )
        rates, lambda_div = jax.tree.map(np.float32, (rates, self.lambda_div))
        fixed_map = self.trainer.source.fixed_map(start)
        return Constants(np.int32(self.seed), rates, lambda_div, fixed_map)


@dataclasses.dataclass(frozen=True, eq=False)
class Fit:
    recipe: Recipe
    part: Part
    schedule: int  # The number of steps that the rates are laid out for.

    @functools.cached_property
    def sampler(self) -> BalancedSampler:
        recipe = self.recipe
        return BalancedSampler(
            self.part.classes,
            recipe.batch_size,
            recipe.per_class,
            seed=recipe.seed,
            devices=recipe.trainer.devices.count,
        )

    @functools.cached_property
    def state_like(self) -> State:
        """The state's shapes and shardings."""
        kernel = self.recipe.starts.like(self.part).kernel
        shapes = jax.eval_shape(self._initial_state, self._tuned, kernel)
        return jax.tree.map(
            lambda leaf, to: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=to),
            shapes,
            self.recipe.trainer.shardings(shapes),
        )

    def compile(self) -> Programs:
        """Needs only shapes, so the programs compile while the data is being read."""
        recipe, corpus = self.recipe, self.part.corpus
        start, size = recipe.starts.like(self.part), self.sampler.batch_size
        indices = jax.ShapeDtypeStruct((size,), np.int32)
        if (resident := recipe.trainer.source.data_like(self.part, start)) is not None:
            batch = Batch(resident, indices, indices)
        else:
            batch = Batch(corpus.untrained.extractor.inputs(size), None, indices)
        constants = recipe.constants(start, self.schedule)
        programs = recipe.trainer.compile(self.state_like, constants, batch)
        if recipe.last_head:  # This also refuses a block that the backbone lacks, before training.
            corpus.compile(recipe.last_head.extractor(corpus))
        return programs

    def initial_state(self, start: Start, weights: dict[str, Any] | None = None) -> State:
        """With the untrained backbone and the start's kernel, or with another fit's `weights`."""
        tuned, kernel = (weights, weights["kernel"]) if weights else (self._tuned, start.kernel)
        shardings = self.recipe.trainer.shardings(self.state_like)
        return jax.jit(self._initial_state, out_shardings=shardings)(tuned, kernel)

    def weights(self, state: State) -> dict[str, Any]:
        """A host copy of the weights that a model is made from."""
        return self.recipe.trainer.devices.to_host(state.average or weights_of(state))

    def candidate(
        self, start: Start, weights: dict[str, Any], *, step: int, shrinkage: float | None
    ) -> Candidate:
        tuned = {name: weights[name] for name in ("params", "batch_stats")}
        variables = self.recipe.trainer.source.whole(self.part.corpus.untrained.variables, tuned)
        model = self.recipe.starts.head.model(self.part, variables, start.head(weights["kernel"]))
        return Candidate(
            model, step, self.schedule, shrinkage=shrinkage, weights=weights, start=start
        )

    @property
    def _tuned(self) -> dict[str, Any]:
        return self.recipe.trainer.source.tuned(self.part.corpus.untrained.variables)

    def _initial_state(self, tuned: dict[str, Any], kernel: Any) -> State:
        classes, seed = self.part.classes.max() + 1, self.recipe.seed
        return self.recipe.trainer.initial_state(tuned, kernel, classes=classes, seed=seed)
