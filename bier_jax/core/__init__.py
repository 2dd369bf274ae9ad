"""BIER's mathematics as pure functions on arrays, for use in any training loop."""

from bier_jax.core.boosting import boosted_loss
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
    binomial_deviance,
    contrastive,
    multi_similarity,
    pairwise,
    proxy_anchor,
    register_loss,
    supervised_contrastive,
    triplet,
)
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
    "activation_loss",
    "activation_suppression",
    "adversarial_loss",
    "adversarial_similarity",
    "binomial_deviance",
    "boosted_loss",
    "class_statistics",
    "contrastive",
    "cosine_similarity",
    "derive_group_sizes",
    "ensemble_embedding",
    "ensemble_score",
    "init_regressors",
    "learner_weights",
    "multi_similarity",
    "pairwise",
    "proxy_anchor",
    "register_loss",
    "regressor_penalty",
    "reverse_gradient",
    "supervised_contrastive",
    "triplet",
    "unit_norm_penalty",
    "whitened_start",
]
