"""CUB-200-2011: trains on classes 1-100 and scores classes 101-200.

    bier train --config=configs/cub.py[:RECIPE] --config.data.root=DIR

The recipes are in `docs/configuration.md`; the default fine-tunes ResNet-50 on an accelerator.
"""

from ml_collections import ConfigDict

from bier_jax.recipes import benchmark_config


def get_config(recipe: str = "fine-tuned") -> ConfigDict:
    return benchmark_config("cub", recipe, {"train.steps": 1000, "optimizer.learning_rate": 3e-5})
