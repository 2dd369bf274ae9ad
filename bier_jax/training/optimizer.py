"""AdamW or SGD with momentum, with a schedule and a rate for each part of the model."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import optax
from jax import Array

_PROXY_SPEED_UP = 100  # As in the proxy-anchor paper: a proxy is pulled only now and then.


class Rates(NamedTuple):
    """The step takes these as arguments, so that runs that differ in them share its program."""

    backbone: Any
    head: Any
    weight_decay: Any
    steps: Any
    warmup_steps: Any


SCHEDULES: dict[str, Callable[[Array], Array]] = {
    "cosine": lambda progress: (1 + jnp.cos(jnp.pi * progress)) / 2,
    "halving": lambda progress: 0.5 ** jnp.floor(4 * progress),
    "constant": jnp.ones_like,
}

OPTIMIZERS: dict[str, Callable[[optax.Schedule, Array], optax.GradientTransformation]] = {
    "adamw": lambda rate, decay: optax.adamw(rate, weight_decay=decay),
    "adam": lambda rate, decay: optax.chain(optax.add_decayed_weights(decay), optax.adam(rate)),
    "sgd": lambda rate, decay: optax.chain(
        optax.add_decayed_weights(decay), optax.sgd(rate, momentum=0.9)
    ),
}


def rate_factor(step: Array, schedule: str, rates: Rates) -> Array:
    """The share of the peak rate at `step`, counted from 0: linear warm-up times the decay."""
    warmup = jnp.minimum((step + 1) / jnp.maximum(rates.warmup_steps, 1), 1)
    return warmup * SCHEDULES[schedule](step / rates.steps)


def make_optimizer(
    name: str, schedule: str, rates: Rates, parts: Mapping[str, Any]
) -> optax.GradientTransformation:
    """`parts` labels each parameter `backbone`, `head`, `proxies` or `frozen`."""

    def at(peak: Array) -> optax.GradientTransformation:
        return OPTIMIZERS[name](
            lambda step: peak * rate_factor(jnp.asarray(step), schedule, rates), rates.weight_decay
        )

    by_part = {
        "backbone": at(rates.backbone),
        "head": at(rates.head),
        "proxies": at(_PROXY_SPEED_UP * rates.head),
        "frozen": optax.set_to_zero(),
    }
    return optax.multi_transform(by_part, parts)
