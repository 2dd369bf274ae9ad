"""Metric losses. Each function takes the loss's constants and returns a `Loss`."""

import math
from collections.abc import Callable
from numbers import Integral
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from bier_jax.core.pairs import Pairs, Pick, count, masked_mean, sum_over_positives


class Loss(NamedTuple):
    """`value(scores, pairs)` is one learner's loss, with `pairs.weights` on each pair's term."""

    value: Callable[[Array, Pairs], Array]
    on_triplets: bool = False
    on_proxies: bool = False
    sub_centres: int = 1  # Proxies for each class. An image's score is that of the nearest.

    def proxy_shape(self, classes: int, width: int) -> tuple[int, ...]:
        """The shape of the trainable vectors that a loss on proxies needs."""
        return (classes, width) if self.sub_centres == 1 else (classes, self.sub_centres, width)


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
    """The mean of `w_p w_n max(0, s_n - s_p + margin)` over all valid triplets."""

    def term(scores: Array, positive_score: Array, pairs: Pairs, pick: Pick) -> Array:
        excess = scores - positive_score + margin
        active = pairs.negative & (excess > 0)
        if pairs.running is not None:
            active &= pairs.running - pick(pairs.running) + margin > 0
        hinges = jnp.where(active, pairs.weights * excess, 0.0)
        return pick(pairs.weights) * hinges.sum(1, keepdims=True)

    def value(scores: Array, pairs: Pairs) -> Array:
        triplets = jnp.sum(pairs.positive.sum(1) * pairs.negative.sum(1, dtype=jnp.float32))
        return sum_over_positives(term, scores, pairs) / jnp.maximum(triplets, 1.0)

    return Loss(value, on_triplets=True)


def smooth_ap(*, temperature: float = 0.01) -> Loss:
    """Smooth-AP (Brown and others, 2020): one minus the average precision, with soft ranks.

    With `G(s) = sigmoid((s - s_p) / temperature)`, a positive `p` has `B = sum_neg w G(s)`
    negatives before it, and the rank `R = 1 + sum_(other pos) G(s)` among positives. The loss is
    the mean of `w_p B / (R + B)` over an image's positives, then over the images that have one.
    """
    if not temperature > 0:
        raise ValueError(f"temperature must be above 0, not {temperature}.")

    def term(scores: Array, positive_score: Array, pairs: Pairs, pick: Pick) -> Array:
        before = jax.nn.sigmoid((scores - positive_score) / temperature)
        wrong = jnp.sum(pairs.negative * pairs.weights * before, 1, keepdims=True)
        # The sum takes in `p` itself, as a half.
        rank = 0.5 + jnp.sum(pairs.positive * before, 1, keepdims=True)
        return pick(pairs.weights) * wrong / (rank + wrong) / count(pairs.positive, axis=1)[:, None]

    def value(scores: Array, pairs: Pairs) -> Array:
        return sum_over_positives(term, scores, pairs) / count(pairs.positive.any(1))

    return Loss(value)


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


def arcface(*, margin: float = 0.5, scale: float = 64.0, sub_centres: int = 3) -> Loss:
    """ArcFace with sub-centres (Deng and others, 2019 and 2020), on images against class proxies.

    The mean over images of `w_p log(1 + sum_neg w exp(scale (s - cos(theta + margin))))`, where
    `theta` is the angle to the image's own class, in radians. Past `theta = pi - margin` that
    cosine would rise again, so `cos(theta) - margin sin(margin)` takes its place.
    """
    if not 0 <= margin <= math.pi / 2:
        raise ValueError(f"margin is in radians, from 0 to 1.57 (28.6° is 0.5), not {margin}.")
    if not scale > 0:
        raise ValueError(f"scale must be above 0, not {scale}.")
    if not isinstance(sub_centres, Integral) or sub_centres < 1:
        raise ValueError(f"sub_centres must be a whole number of 1 or more, not {sub_centres!r}.")

    def value(scores: Array, pairs: Pairs) -> Array:
        cosine = jnp.sum(pairs.positive * scores, 1, keepdims=True)
        # The floor keeps the root's slope finite at a cosine of 1.
        sine = jnp.sqrt(jnp.maximum((1 - cosine) * (1 + cosine), 1e-12))
        target = jnp.where(
            cosine >= -math.cos(margin),
            cosine * math.cos(margin) - sine * math.sin(margin),
            cosine - margin * math.sin(margin),
        )
        # Logits span more than float32's exponents, so a tiny weight can offset a huge one.
        logits = scale * (scores - target) + jnp.log(pairs.weights)
        terms = _log_sum_exp(logits, pairs.negative, 1, plus_one=True)
        return jnp.mean(jnp.sum(pairs.positive * pairs.weights, 1) * terms)

    return Loss(value, on_proxies=True, sub_centres=int(sub_centres))


LOSSES: dict[str, Callable[..., Loss]] = {
    "binomial": binomial_deviance,
    "contrastive": contrastive,
    "triplet": triplet,
    "multi_similarity": multi_similarity,
    "supervised_contrastive": supervised_contrastive,
    "smooth_ap": smooth_ap,
    "proxy_anchor": proxy_anchor,
    "arcface": arcface,
}


def register_loss(name: str, make_loss: Callable[..., Loss]) -> None:
    """Lets a config name `make_loss`, which takes the config's `loss.options` as keywords."""
    LOSSES[name] = make_loss
