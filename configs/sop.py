"""Stanford Online Products.

    bier train --config=configs/sop.py[:RECIPE] --config.data.root=DIR

The recipes are in `docs/configuration.md`; the default fine-tunes ResNet-50 on an accelerator.
"""

from ml_collections import ConfigDict

from bier_jax.recipes import benchmark_config


def get_config(recipe: str = "fine-tuned") -> ConfigDict:
    return benchmark_config("sop", recipe, {"train.steps": 20_000, "data.validation_share": 0.1})
