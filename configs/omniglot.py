"""Omniglot from scratch on a CPU: trains on 30 alphabets and scores 20 others.

bier train --config=configs/omniglot.py [--config.data.root=DIR]
"""

from ml_collections import ConfigDict

from bier_jax import default_config


def get_config() -> ConfigDict:
    return default_config(
        {
            "data.layout": "omniglot",
            "data.validation_share": 0.05,
            "image.resize": 48,
            "image.size": 48,
            "augment.flip": False,
            "augment.distortion": 0.15,
            "augment.turned_classes": True,
            "model.backbone": "drawings",
            "model.pooling": ("flat",),
            "model.train_statistics": True,
            "model.turn_per_learner": True,
            "loss.options.base": 0.7,
            "optimizer.learning_rate": 1e-2,
            "optimizer.head_learning_rate": 3e-3,
            "optimizer.weight_decay": 0.1,
            "train.steps": 9000,
        }
    )
