"""Cars-196 on a CPU: ResNet-50 stays frozen, and its features are computed once.

bier train --config=configs/cars_cpu.py --config.data.root=DIR
"""

from ml_collections import ConfigDict

from bier_jax import default_config
from bier_jax.recipes import FROZEN_RESNET


def get_config() -> ConfigDict:
    return default_config({"data.layout": "cars", **FROZEN_RESNET})
