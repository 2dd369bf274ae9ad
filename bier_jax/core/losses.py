"""Metric losses. Each function takes the loss's constants and returns a `Loss`."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from bier_jax.core.pairs import Pairs, count, masked_mean


class Loss(NamedTuple):
    """`value(scores, pairs)` is one learner's loss, with `pairs.weights` on each pair's term."""

    value: Callable[[Array, Pairs], Array]
    on_triplets: bool = False
    on_proxies: bool = False


def pairwise(term: Callable[[Array, Array], Array]) -> Loss:
    """The mean of `term(scores, same_class)` over positive pairs plus its mean over negatives.

    `term` works element by element. Every boosting rule then applies, with no more code.
    """

    def value(scores: Array, pairs: Pairs) -> Array:
        share = pairs.positive / count(pairs.positive) + pairs.negative / count(pairs.negative)
        return jnp.sum(share * pairs.weights * term(scores, pairs.positive))

    return Loss(value)


def binomial_margin(
    scores: Array, same: Array, *, beta1: float = 2.0, beta2: float = 0.5, cost: float = 25.0
) -> Array:
    """`z = (2y - 1) beta1 (s - beta2) C_y`, with `C_1 = 1` and `C_0 = cost`."""
    return jnp.where(same, beta1, -beta1 * cost) * (scores - beta2)


def binomial_deviance(*, beta1: float = 2.0, beta2: float = 0.5, cost: float = 25.0) -> Loss:
    """`log(1 + exp(-z))` for each pair, with `z` from `binomial_margin`."""
    return pairwise(
        lambda s, y: jax.nn.softplus(-binomial_margin(s, y, beta1=beta1, beta2=beta2, cost=cost))
    )


def contrastive(*, margin: float = 0.5) -> Loss:
    """`y (s - 1)^2 + (1 - y) max(0, s - margin)` for each pair."""
    return pairwise(lambda s, y: jnp.where(y, (s - 1) ** 2, jax.nn.relu(s - margin)))


def triplet(*, margin: float = 0.01) -> Loss:
    """The mean of `max(0, s_negative - s_positive + margin)` over all valid triplets.

    The loss is linear in the scores once the active triplets are known. So a loop over each
    anchor's positives counts how often each pair is active, and no batch-cubed array is built.
    """

    def value(scores: Array, pairs: Pairs) -> Array:
        fixed = jax.lax.stop_gradient(scores)
        weights = jnp.broadcast_to(pairs.weights, scores.shape)
        columns = jnp.arange(scores.shape[1])

        def add_next_positive(state: tuple[Array, Array]) -> tuple[Array, Array]:
            last, pull = state
            chosen = jnp.min(
                jnp.where(pairs.positive & (columns > last), columns, len(columns)),
                axis=1,
                keepdims=True,
            )

            def of_positive(matrix: Array) -> Array:
                return jnp.take_along_axis(matrix, chosen, axis=1, mode="clip")

            active = pairs.negative & (chosen < len(columns))
            for judge in (fixed,) if pairs.running is None else (fixed, pairs.running):
                active &= judge - of_positive(judge) + margin > 0
            push = jnp.where(active, weights * of_positive(weights), 0.0)
            return chosen, pull + jnp.where(columns == chosen, -push.sum(1, keepdims=True), push)

        positives = pairs.positive.sum(1)
        start = jnp.full((len(scores), 1), -1), jnp.zeros_like(fixed)
        _, pull = jax.lax.fori_loop(0, positives.max(), lambda _, s: add_next_positive(s), start)
        triplets = jnp.sum(positives * pairs.negative.sum(1, dtype=jnp.float32))
        return jnp.sum(pull * (scores + margin * pairs.negative)) / jnp.maximum(triplets, 1.0)

    return Loss(value, on_triplets=True)


def _log_sum_exp(logits: Array, weights: Array, axis: int, *, plus_one: bool) -> Array:
    """`log(plus_one + sum weights exp(logits))`. Entries of weight 0 cannot overflow."""
    logits = jnp.where(weights > 0, logits, -1e4)
    peak = jax.lax.stop_gradient(logits.max(axis, initial=0.0 if plus_one else -1e3))
    total = jnp.sum(weights * jnp.exp(logits - jnp.expand_dims(peak, axis)), axis)
    if plus_one:
        total += jnp.exp(-peak)
    return peak + jnp.log(jnp.maximum(total, 1e-30))


def multi_similarity(*, alpha: float = 2.0, beta: float = 50.0, base: float = 0.5) -> Loss:
    """Multi-similarity without mining (Wang and others, 2019), averaged over the batch.

    `log(1 + sum_pos w exp(-alpha (s - base))) / alpha + log(1 + sum_neg w exp(beta (s - base)))
    / beta` for each image.
    """

    def value(scores: Array, pairs: Pairs) -> Array:
        shifted = scores - base
        pull = _log_sum_exp(-alpha * shifted, pairs.positive * pairs.weights, 1, plus_one=True)
        push = _log_sum_exp(beta * shifted, pairs.negative * pairs.weights, 1, plus_one=True)
        return jnp.mean(pull / alpha + push / beta)

    return Loss(value)


def supervised_contrastive(*, temperature: float = 0.1) -> Loss:
    """Supervised contrastive loss (Khosla and others, 2020), over images that have a positive.

    `log(sum_others w exp(s / t)) - sum_pos w s / (t sum_pos w)` for each image.
    """

    def value(scores: Array, pairs: Pairs) -> Array:
        logits = scores / temperature
        others = (pairs.positive | pairs.negative) * pairs.weights
        positives = pairs.positive * pairs.weights
        total = positives.sum(1)
        pull = jnp.sum(positives * logits, 1) / jnp.maximum(total, 1e-12)
        return masked_mean(_log_sum_exp(logits, others, 1, plus_one=False) - pull, total > 1e-12)

    return Loss(value)


def proxy_anchor(*, alpha: float = 32.0, margin: float = 0.1) -> Loss:
    """Proxy-anchor loss (Kim and others, 2020), on the scores of images against class proxies.

    The mean of `log(1 + sum_pos w exp(-alpha (s - margin)))` over the proxies in the batch,
    plus the mean of `log(1 + sum_neg w exp(alpha (s + margin)))` over all proxies.
    """

    def value(scores: Array, pairs: Pairs) -> Array:
        positives, negatives = pairs.positive * pairs.weights, pairs.negative * pairs.weights
        pull = _log_sum_exp(-alpha * (scores - margin), positives, 0, plus_one=True)
        push = _log_sum_exp(alpha * (scores + margin), negatives, 0, plus_one=True)
        return masked_mean(pull, pairs.positive.any(0)) + jnp.mean(push)

    return Loss(value, on_proxies=True)


LOSSES: dict[str, Callable[..., Loss]] = {
    "binomial": binomial_deviance,
    "contrastive": contrastive,
    "triplet": triplet,
    "multi_similarity": multi_similarity,
    "supervised_contrastive": supervised_contrastive,
    "proxy_anchor": proxy_anchor,
}


def register_loss(name: str, make_loss: Callable[..., Loss]) -> None:
    """Lets a config name `make_loss`, which takes the config's `loss.options` as keywords."""
    LOSSES[name] = make_loss
