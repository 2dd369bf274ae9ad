"""The training step: one program over all devices, with pairs across the global batch."""

import dataclasses
from concurrent.futures import Future
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from bier_jax import core, mesh
from bier_jax.core.whitening import random_kernel
from bier_jax.model.runner import compile_ahead
from bier_jax.training.objective import Objective
from bier_jax.training.optimizer import Rates, make_optimizer
from bier_jax.training.sources import Batch, Source


class State(NamedTuple):
    step: Array
    params: dict[str, Any]  # "backbone" (empty if frozen) and "head".
    batch_stats: dict[str, Any]
    moments: Any
    average: Any  # A moving average of `weights_of(state)`, or None.
    diverged_at: Array  # The first step whose loss was not finite, or 0.


class Constants(NamedTuple):
    """Fixed within a run. As arguments, they let runs that differ in them share one program."""

    seed: Any
    rates: Rates
    lambda_div: Any
    fixed_map: tuple[Any, ...]


class Programs(NamedTuple):
    step: Future[Any]
    all_finite: Future[Any]


def weights_of(state: State) -> dict[str, Any]:
    """What a model needs of the state: no proxies, regressors or optimiser moments."""
    return {
        "params": state.params["backbone"],
        "batch_stats": state.batch_stats,
        "kernel": state.params["head"]["kernel"],
    }


@jax.jit
def all_finite(tree: Any) -> Array:
    return jnp.array([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(tree)]).all()


@dataclasses.dataclass(frozen=True, eq=False)
class Trainer:
    """Everything that shapes the step's program."""

    source: Source
    objective: Objective
    dropout: float
    optimizer: str
    schedule: str
    average_decay: float
    shard_parameters: bool
    _programs: dict[str, Programs] = dataclasses.field(default_factory=dict, init=False)

    @property
    def devices(self) -> mesh.Devices:
        return self.source.devices

    def initial_state(self, tuned: Any, kernel: Any, *, classes: int, seed: int) -> State:
        """Its head is `kernel`, with the proxies and regressors that only training needs."""
        head, sizes = {"kernel": kernel}, self.objective.group_sizes
        if (loss := self.objective.loss).on_proxies:
            classes, width = classes * self.source.class_variants, kernel.shape[1]
            proxies = random_kernel(width, classes * loss.sub_centres, seed + 1).T
            head["proxies"] = proxies.reshape(loss.proxy_shape(classes, width))
        if self.objective.auxiliary == "adversarial":
            head["regressors"] = core.init_regressors(jax.random.key(seed), group_sizes=sizes)
        params = {"backbone": tuned["params"], "head": head}
        moments = self._optimizer(params, Rates(*jnp.ones(len(Rates._fields)))).init(params)
        state = State(jnp.int32(0), params, tuned["batch_stats"], moments, None, jnp.int32(0))
        return state._replace(average=weights_of(state)) if self.average_decay else state

    def shardings(self, state: State) -> State:
        if self.shard_parameters:
            return jax.tree.map(self.devices.spread, state)
        return jax.tree.map(lambda _: self.devices.replicated, state)

    def jit(self, state: State, batch: Batch) -> Any:
        """`step` for the mesh, and for arguments like these."""
        replicated, by_row = self.devices.replicated, self.devices.by_row
        data = by_row if batch.rows is None else replicated
        return jax.jit(
            self.step,
            in_shardings=(self.shardings(state), replicated, Batch(data, by_row, by_row)),
            out_shardings=(self.shardings(state), replicated),
            donate_argnums=0,
            compiler_options=mesh.compiler_options(),
        )

    def compile(self, state: State, constants: Constants, batch: Batch) -> Programs:
        """The programs for these shapes, which compile in the background and only once."""
        shapes = str((state, batch))
        if shapes not in self._programs:
            lowered = self.jit(state, batch).lower(state, constants, batch), all_finite.lower(state)
            self._programs[shapes] = Programs(*map(compile_ahead, lowered))
        return self._programs[shapes]

    def step(self, state: State, constants: Constants, batch: Batch) -> tuple[State, dict]:
        gradients, (terms, batch_stats) = jax.grad(self._loss, has_aux=True)(
            state.params, state, constants, batch
        )
        optimizer = self._optimizer(state.params, constants.rates)
        updates, moments = optimizer.update(gradients, state.moments, state.params)
        params: Any = optax.apply_updates(state.params, updates)
        step = state.step + 1
        diverges = (state.diverged_at == 0) & ~jnp.isfinite(terms["loss"])
        diverged_at = jnp.where(diverges, step, state.diverged_at)
        state = State(step, params, batch_stats, moments, state.average, diverged_at)
        if self.average_decay:
            # Early on the average follows closely, so that it forgets the start.
            share = jnp.maximum(1 - self.average_decay, 9 / (step + 9))
            average = jax.tree.map(
                lambda old, new: old + share * (new - old), state.average, weights_of(state)
            )
            state = state._replace(average=average)
        return state, terms

    def _loss(
        self, params: dict[str, Any], state: State, constants: Constants, batch: Batch
    ) -> tuple[Array, Any]:
        key = jax.random.fold_in(jax.random.key(constants.seed), state.step)
        source_key, dropout_key = jax.random.split(key)
        inputs, labels, batch_stats = self.source.encode(
            {"params": params["backbone"], "batch_stats": state.batch_stats},
            batch.data if batch.rows is None else batch.data[batch.rows],
            batch.labels,
            key=source_key,
            fixed_map=constants.fixed_map,
        )
        if self.dropout:
            kept = jax.random.bernoulli(dropout_key, 1 - self.dropout, inputs.shape)
            inputs = inputs * kept / (1 - self.dropout)
        inputs = jax.lax.with_sharding_constraint(inputs, self.devices.by_row)
        loss, terms = self.objective(params["head"], inputs, labels, constants.lambda_div)
        return loss, (terms, batch_stats)

    def _optimizer(self, params: dict[str, Any], rates: Rates) -> optax.GradientTransformation:
        tuned = self.source.trainable(params["backbone"])
        parts = {
            "backbone": jax.tree.map(lambda is_tuned: "backbone" if is_tuned else "frozen", tuned),
            "head": {name: name if name == "proxies" else "head" for name in params["head"]},
        }
        return make_optimizer(self.optimizer, self.schedule, rates, parts)
