"""Online gradient boosting: each learner stresses the pairs that those before it get wrong.

A rule takes the earlier learners' scores, the pairs and the loss, and returns the pairs with
the next learner's weights.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bier_jax.core.losses import Loss, binomial_margin
from bier_jax.core.memory import References, check_references, with_references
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
    references: References | None = None,
    ids: Array | None = None,
) -> Array:
    """BIER's metric loss: the mean of the learners' losses, each weighted by `rule`.

    Args:
        outputs: (N, D) outputs of the last layer, before normalisation.
        labels: (N,) integer classes, which count from 0 if there are proxies. Other values are an
            error, or under `jit` make the loss and its gradient NaN.
        proxies: trainable vectors of `loss.proxy_shape(classes, D)`, for a loss on proxies.
        group_sizes: the learners' widths, which sum to D.
        loss: one of `bier_jax.core.losses`, or your own from `pairwise`.
        rule: a key of `RULES`.
        references: K more images to pair the batch with, such as a memory of past batches. The
            scores are then (N, N + K). A loss on proxies takes none.
        ids: (N,) which image each output is, counting from 0, so that none is its own positive.
            Needed with `references`; by default the batch's images all differ.
    """
    if loss.on_proxies != (proxies is not None):
        raise ValueError("Pass `proxies` for a loss on proxies, and for no other.")
    if references is not None and loss.on_proxies:
        raise ValueError("A loss on proxies pairs no images, so it takes no `references`.")
    if references is not None and ids is None:
        raise ValueError("Pass `ids` with `references`, so that no image is its own positive.")
    if rule not in RULES:
        raise ValueError(f"Unknown rule '{rule}'. Choose from: {', '.join(RULES)}.")
    if proxies is None:
        scored = _against_images(outputs, labels, references, ids=ids, group_sizes=group_sizes)
    else:
        scored = _against_proxies(outputs, labels, proxies, loss=loss, group_sizes=group_sizes)
    scores, pairs, valid = scored
    fixed = jax.lax.stop_gradient(scores)
    total = loss.value(scores[0], pairs)
    for m in range(1, len(scores)):
        total += loss.value(scores[m], RULES[rule](fixed[:m], pairs, loss))
    return total * jnp.where(valid, 1.0, jnp.nan) / len(scores)


def plain_loss(
    outputs: Array,
    labels: Array,
    proxies: Array | None = None,
    *,
    loss: Loss,
    references: References | None = None,
    ids: Array | None = None,
) -> Array:
    """One learner's loss, with no groups and no boosting. The arguments are `boosted_loss`'s."""
    whole = outputs.shape[-1:]
    return boosted_loss(
        outputs, labels, proxies, group_sizes=whole, loss=loss, references=references, ids=ids
    )


class _Scored(NamedTuple):
    scores: list[Array]  # Each learner's.
    pairs: Pairs
    valid: Array  # Whether the labels and ids are; see `check_labels`.


def _against_images(
    outputs: Array,
    labels: Array,
    references: References | None,
    *,
    ids: Array | None,
    group_sizes: Sequence[int],
) -> _Scored:
    valid = check_labels(labels, len(outputs), None)
    if ids is None:
        ids = jnp.arange(len(outputs))
    else:
        valid &= check_labels(ids, len(outputs), 2**31, noun="id")
    scores, pairs = learner_scores(outputs, group_sizes=group_sizes), batch_pairs(labels, ids)
    if references is None:
        return _Scored(scores, pairs, valid)
    valid &= check_references(references, outputs.shape[1])
    beyond = learner_scores(outputs, references.vectors, group_sizes=group_sizes)
    scores = [jnp.hstack(both) for both in zip(scores, beyond, strict=True)]
    return _Scored(scores, with_references(pairs, labels, ids, references=references), valid)


def _against_proxies(
    outputs: Array, labels: Array, proxies: Array, *, loss: Loss, group_sizes: Sequence[int]
) -> _Scored:
    """Each learner scores a class by the sub-centre that is nearest in its own group."""
    (images, width), classes = outputs.shape, len(proxies)
    if (shape := np.shape(proxies)) != (wanted := loss.proxy_shape(classes, width)):
        raise ValueError(f"This loss needs proxies of shape {wanted}, not {shape}.")
    valid = check_labels(labels, images, classes)
    every = learner_scores(outputs, proxies.reshape(-1, width), group_sizes=group_sizes)
    nearest = [scores.reshape(images, classes, loss.sub_centres).max(2) for scores in every]
    return _Scored(nearest, proxy_pairs(labels, classes), valid)
