"""Your own photos, in class folders or a CSV manifest. The run chooses whatever is not given.

    bier train --config=configs/folder.py --config.data.root=PHOTOS

`--config.effort=quick` is sooner done, and `thorough` tries more.
"""

from ml_collections import ConfigDict

from bier_jax import default_config
from bier_jax.recipes import FROZEN_DINOV2


def get_config() -> ConfigDict:
    # Where the choices start. Settings of your own go in the first argument, and are kept.
    start = {**FROZEN_DINOV2, "train.steps": -1, "train.refit": "none", "effort": "normal"}
    return default_config({}, suggested=start)
