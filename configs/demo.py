"""Characters rendered in matplotlib's fonts: no download, and a minute or two on a laptop.

bier train --config=configs/demo.py
"""

from ml_collections import ConfigDict

from bier_jax import default_config


def get_config() -> ConfigDict:
    return default_config(
        {
            "data.layout": "demo",
            "data.validation_share": 0.1,
            "image.resize": 32,
            "image.size": 32,
            "augment.flip": False,
            "augment.distortion": 0.1,
            "model.backbone": "small",
            "model.train_statistics": True,
            "model.width": 128,
            "optimizer.learning_rate": 5e-3,
            "optimizer.head_learning_rate": 5e-3,
            "train.steps": 400,
            "train.batch_size": 64,
        }
    )
