"""The training step: one program over all devices, with pairs across the global batch."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from bier_jax.backbones.backbone import Backbone, trainable
from bier_jax.data.augment import Augmentation, augment
from bier_jax.mesh import Devices, compiler_options
from bier_jax.model.model import HIGHEST
from bier_jax.training.objective import Objective
from bier_jax.training.optimizer import Rates, make_optimizer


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
    mean: Any  # With `projection`, the fixed map before W; None if the source is mapped already.
    projection: Any


class Batch(NamedTuple):
    """Rows of `source`, which stays on the devices; or, with no `rows`, all of `source`."""

    source: Any  # uint8 images, or the mapped features of a frozen backbone.
    rows: Any
    labels: Any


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


def map_features(features: Any, mean: Any, projection: Any) -> Array:
    """The fixed map before `W`. A projection of one dimension scales each feature."""
    centred = features - mean
    if projection.ndim == 1:
        return centred * projection
    return jnp.matmul(centred, projection, precision=HIGHEST)


@dataclasses.dataclass(frozen=True)
class Trainer:
    """Everything that shapes the step's program."""

    objective: Objective
    backbone: Backbone | None  # None when it is frozen.
    augmentation: Augmentation
    image_size: int
    dropout: float
    optimizer: str
    schedule: str
    average_decay: float
    devices: Devices
    shard_parameters: bool

    def initial_state(self, variables: dict[str, Any], head: dict[str, Any]) -> State:
        params = {"backbone": variables["params"] if self.backbone else {}, "head": head}
        moments = self._optimizer(params, Rates(*jnp.ones(len(Rates._fields)))).init(params)
        batch_stats = variables["batch_stats"] if self.backbone else {}
        state = State(jnp.int32(0), params, batch_stats, moments, None, jnp.int32(0))
        return state._replace(average=weights_of(state)) if self.average_decay else state

    def shardings(self, state: State) -> State:
        if self.shard_parameters:
            return jax.tree.map(self.devices.spread, state)
        return jax.tree.map(lambda _: self.devices.replicated, state)

    def jit(self, state: State, *, resident: bool) -> Any:
        """`step` for the mesh. `resident` says that the whole source lies on every device."""
        replicated, by_row = self.devices.replicated, self.devices.by_row
        batch = Batch(replicated, by_row, by_row) if resident else Batch(by_row, None, by_row)
        return jax.jit(
            self.step,
            in_shardings=(self.shardings(state), replicated, batch),
            out_shardings=(self.shardings(state), replicated),
            donate_argnums=0,
            compiler_options=compiler_options(),
        )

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
        augment_key, dropout_key = jax.random.split(key)
        inputs = batch.source if batch.rows is None else batch.source[batch.rows]
        labels, batch_stats = batch.labels, state.batch_stats
        if self.backbone:
            views, labels = augment(
                augment_key, inputs, labels, self.image_size, self.augmentation, self.backbone.dtype
            )
            parts, changed = self.backbone.apply(
                {"params": params["backbone"], "batch_stats": batch_stats},
                jax.lax.with_sharding_constraint(views, self.devices.by_row),
                train=True,
                mutable=["batch_stats"],
            )
            batch_stats = changed.get("batch_stats", batch_stats)
            inputs = map_features(jnp.concatenate(parts, -1), constants.mean, constants.projection)
        if self.dropout:
            kept = jax.random.bernoulli(dropout_key, 1 - self.dropout, inputs.shape)
            inputs = inputs * kept / (1 - self.dropout)
        inputs = jax.lax.with_sharding_constraint(inputs, self.devices.by_row)
        loss, terms = self.objective(params["head"], inputs, labels, constants.lambda_div)
        return loss, (terms, batch_stats)

    def _optimizer(self, params: dict[str, Any], rates: Rates) -> optax.GradientTransformation:
        tuned = trainable(self.backbone, params["backbone"]) if self.backbone else {}
        parts = {
            "backbone": jax.tree.map(lambda is_tuned: "backbone" if is_tuned else "frozen", tuned),
            "head": {name: name if name == "proxies" else "head" for name in params["head"]},
        }
        return make_optimizer(self.optimizer, self.schedule, rates, parts)
