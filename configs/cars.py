"""Cars-196: trains on classes 1-98 and scores classes 99-196.

    bier train --config=configs/cars.py[:RECIPE] --config.data.root=DIR

The recipes are in `docs/configuration.md`; the default fine-tunes ResNet-50 on an accelerator.
"""

from ml_collections import ConfigDict

from bier_jax.recipes import benchmark_config

FINE_TUNED = {
    "cpu_advice": "configs/cars_cpu.py trains only the head, in minutes.",
    "data.validation_classes": "adjacent",  # The test classes are mostly other makes, too.
    "model.flip_average": True,
    "head.shrinkages": (0.8,),
    "head.whiten_again": True,
    "train.steps": 500,
    "train.refit": "training",
}
RESNET = {"augment.min_area": 0.7, "loss.name": "proxy_anchor"}


def get_config(recipe: str = "fine-tuned") -> ConfigDict:
    return benchmark_config("cars", recipe, FINE_TUNED | (RESNET if recipe == "fine-tuned" else {}))
