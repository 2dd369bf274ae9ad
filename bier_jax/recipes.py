"""Settings that several shipped configs share. A config file cannot import another."""

from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict

from bier_jax.config import default_config
from bier_jax.errors import look_up

FINE_TUNED: dict[str, Any] = {
    "cpu_advice": "Add :frozen to the config's name to train only the head, far sooner.",
    "augment.min_area": 0.35,
    "model.pooling": ("max+avg",),
    "model.learners": 2,
    "model.group_sizes": (64, 448),
    "head.shrinkages": (0.3,),
    "optimizer.learning_rate": 2e-4,
}

FINE_TUNED_DINOV2 = FINE_TUNED | {
    "model.backbone": "facebook/dinov2-small",
    "model.pooling": ("cls",),
    "head.shrinkages": (0.5,),
    "optimizer.learning_rate": 3e-5,
}

FROZEN_RESNET: dict[str, Any] = {
    "model.frozen": True,
    "model.pooling": ("avg", "gem@3", "gem@2"),
    "model.learners": 2,
    "model.group_sizes": (64, 448),
    "head.shrinkages": (0.05, 0.1, 0.2, 0.4),
    "optimizer.head_learning_rate": 3e-4,
    "train.steps": 200,
    "train.refit": "training",
}

FROZEN_DINOV2 = FROZEN_RESNET | {
    "model.backbone": "facebook/dinov2-small",
    "model.pooling": ("cls", "avg"),
    "head.shrinkages": (0.01, 0.03, 0.1, 0.5),
    "head.dropout": 0.3,
    "train.steps": 300,
}

FROZEN_SIGLIP2 = FROZEN_DINOV2 | {
    "model.backbone": "google/siglip2-base-patch16-224",
    "model.pooling": ("auto",),
    "model.group_sizes": (32, 480),
    "head.shrinkages": (0.8,),
}

# The paper's architecture, losses and preprocessing, and the optimiser of its authors' program.
BIER: dict[str, Any] = {
    "image.fit": "pad",
    "model.backbone": "googlenet",
    "model.group_sizes": (96, 160, 256),
    "model.weighting": "paper",
    "loss.name": "binomial",
    "loss.rule": "released",
    "diversity.init": "activation",
    "optimizer.name": "adam",
    "optimizer.learning_rate": 1e-5,
    "optimizer.head_learning_rate": 1e-4,
    "optimizer.weight_decay": 2e-4,
    "optimizer.warmup_share": 0.0,
    "optimizer.schedule": "halving",
    "train.steps": 100_000,
    "train.per_class": 2,
    "train.validate_every": 1000,
}
A_BIER = BIER | {
    "diversity.auxiliary": "adversarial",
    "diversity.lambda_div": 5e-5,
    "diversity.lambda_w": 1e5,
}

RECIPES = {
    "fine-tuned": FINE_TUNED,
    "fine-tuned-dinov2": FINE_TUNED_DINOV2,
    "frozen": FROZEN_RESNET,
    "frozen-dinov2": FROZEN_DINOV2,
    "frozen-siglip2": FROZEN_SIGLIP2,
    "bier": BIER,
    "a-bier": A_BIER,
}


def benchmark_config(layout: str, recipe: str, fine_tuned: Mapping[str, Any]) -> ConfigDict:
    """A recipe on a benchmark. `fine_tuned` adapts those two recipes to the benchmark's size."""
    settings = look_up("recipe", recipe, RECIPES)
    adapted = fine_tuned if recipe.startswith("fine-tuned") else {}
    return default_config({"data.layout": layout, **settings, **adapted})
