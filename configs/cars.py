"""Cars-196: trains on classes 1-98 and scores classes 99-196.

    bier train --config=configs/cars.py[:RECIPE] --config.data.root=DIR

The recipes are in `docs/configuration.md`; the default fine-tunes ResNet-50 on an accelerator.
"""

from ml_collections import ConfigDict

from bier_jax.recipes import benchmark_config


def get_config(recipe: str = "fine-tuned") -> ConfigDict:
    return benchmark_config(
        "cars",
        recipe,
        {
            "train.steps": 500,
            "cpu_advice": "configs/cars_cpu.py trains only the head, in minutes.",
        },
    )
