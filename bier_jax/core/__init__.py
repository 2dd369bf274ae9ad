"""BIER's mathematics as pure functions on arrays, for use in any training loop."""

from bier_jax.core.boosting import boosted_loss, plain_loss
from bier_jax.core.diversity import (
    activation_loss,
    activation_suppression,
    adversarial_loss,
    adversarial_similarity,
    init_regressors,
    regressor_penalty,
    unit_norm_penalty,
)
from bier_jax.core.losses import (
    Loss,
    arcface,
    binomial_deviance,
    contrastive,
    multi_similarity,
    pairwise,
    proxy_anchor,
    register_loss,
    smooth_ap,
    supervised_contrastive,
    triplet,
)
from bier_jax.core.memory import References, empty_memory, remember
from bier_jax.core.reversal import reverse_gradient
from bier_jax.core.similarity import (
    cosine_similarity,
    derive_group_sizes,
    ensemble_embedding,
    ensemble_score,
    learner_weights,
)
from bier_jax.core.whitening import class_statistics, whitened_start

__all__ = [
    "Loss",
    "References",
    "activation_loss",
    "activation_suppression",
    "adversarial_loss",
    "adversarial_similarity",
    "arcface",
    "binomial_deviance",
    "boosted_loss",
    "class_statistics",
    "contrastive",
    "cosine_similarity",
    "derive_group_sizes",
    "empty_memory",
    "ensemble_embedding",
    "ensemble_score",
    "init_regressors",
    "learner_weights",
    "multi_similarity",
    "pairwise",
    "plain_loss",
    "proxy_anchor",
    "register_loss",
    "regressor_penalty",
    "remember",
    "reverse_gradient",
    "smooth_ap",
    "supervised_contrastive",
    "triplet",
    "unit_norm_penalty",
    "whitened_start",
]
