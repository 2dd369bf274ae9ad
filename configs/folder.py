"""Your own photos, in class folders or a CSV manifest: a head on frozen DINOv2-S.

    bier train --config=configs/folder.py --config.data.root=PHOTOS

To fit a final model on every class, add `--config.train.refit=all` and a new `--workdir`.
"""

from ml_collections import ConfigDict

from bier_jax import default_config
from bier_jax.recipes import FROZEN_DINOV2


def get_config() -> ConfigDict:
    # A refit could not be validated, and this model must never validate below the backbone.
    return default_config({**FROZEN_DINOV2, "train.steps": -1, "train.refit": "none"})
