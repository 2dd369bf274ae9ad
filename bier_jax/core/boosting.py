"""Online gradient boosting: each learner stresses the pairs that those before it get wrong.

A rule takes the earlier learners' scores, the pairs and the loss, and returns the pairs with
the next learner's weights.
"""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array

from bier_jax.core.losses import Loss, binomial_margin
from bier_jax.core.pairs import Pairs, batch_pairs, check_labels, count, masked_mean, proxy_pairs
from bier_jax.core.similarity import learner_scores, running_score


def _none(earlier: Sequence[Array], pairs: Pairs, loss: Loss) -> Pairs:
    return pairs


def _gradient(earlier: Sequence[Array], pairs: Pairs, loss: Loss) -> Pairs:
    """`abs(dl/ds)` at the running score: the paper as printed."""
    running = running_score(earlier)
    if loss.on_triplets:
        return pairs._replace(running=running)
    slope = jnp.abs(jax.grad(loss.value)(running, pairs))
    # Undo the means, which leaves the derivative of each pair's own term.
    sizes = jnp.where(pairs.positive, count(pairs.positive), count(pairs.negative))
    return pairs._replace(weights=slope * sizes)


def _margin(earlier: Sequence[Array], pairs: Pairs, loss: Loss) -> Pairs:
    """`sigmoid(-z(S_m))`: binomial deviance's derivative by `z` instead of `s`."""
    margin = binomial_margin(running_score(earlier), pairs.positive)
    return pairs._replace(weights=jax.nn.sigmoid(-margin))


def _released(earlier: Sequence[Array], pairs: Pairs, loss: Loss) -> Pairs:
    """`sigmoid(-0.5 - 0.06 sum_k z(s_k))`, doubled for negatives: the authors' program."""
    margins = sum(binomial_margin(scores, pairs.positive) for scores in earlier)
    weights = jax.nn.sigmoid(-0.5 - 0.06 * margins) * jnp.where(pairs.positive, 1.0, 2.0)
    return pairs._replace(weights=weights)


def _relative(earlier: Sequence[Array], pairs: Pairs, loss: Loss) -> Pairs:
    """`2 sigmoid(h)`, where `h` is how many deviations worse than its kind a pair scores.

    An average pair weighs 1 and none more than 2, whatever the loss and its constants.
    """
    running = running_score(earlier)

    def standardised(kind: Array) -> Array:
        deviation = running - masked_mean(running, kind)
        return deviation * jax.lax.rsqrt(masked_mean(deviation**2, kind) + 1e-8)

    hardness = jnp.where(
        pairs.positive, -standardised(pairs.positive), standardised(pairs.negative)
    )
    return pairs._replace(weights=2 * jax.nn.sigmoid(hardness))


RULES: dict[str, Callable[[Sequence[Array], Pairs, Loss], Pairs]] = {
    "none": _none,
    "gradient": _gradient,
    "margin": _margin,
    "released": _released,
    "relative": _relative,
}


def boosted_loss(
    outputs: Array,
    labels: Array,
    proxies: Array | None = None,
    *,
    group_sizes: Sequence[int],
    loss: Loss,
    rule: str = "relative",
) -> Array:
    """BIER's metric loss: the mean of the learners' losses, each weighted by `rule`.

    Args:
        outputs: (N, D) outputs of the last layer, before normalisation.
        labels: (N,) integer classes, which count from 0 if there are proxies. Other values are an
            error, or under `jit` make the loss and its gradient NaN.
        proxies: (classes, D) trainable vectors, for a loss on proxies.
        group_sizes: the learners' widths, which sum to D. One group is the plain loss.
        loss: one of `bier_jax.core.losses`, or your own from `pairwise`.
        rule: a key of `RULES`.
    """
    if loss.on_proxies != (proxies is not None):
        raise ValueError("Pass `proxies` for a loss on proxies, and for no other.")
    if rule not in RULES:
        raise ValueError(f"Unknown rule '{rule}'. Choose from: {', '.join(RULES)}.")
    valid = check_labels(labels, len(outputs), None if proxies is None else len(proxies))
    pairs = batch_pairs(labels) if proxies is None else proxy_pairs(labels, len(proxies))
    scores = learner_scores(outputs, proxies, group_sizes=group_sizes)
    fixed = jax.lax.stop_gradient(scores)
    total = loss.value(scores[0], pairs)
    for m in range(1, len(scores)):
        total += loss.value(scores[m], RULES[rule](fixed[:m], pairs, loss))
    return total * jnp.where(valid, 1.0, jnp.nan) / len(scores)
