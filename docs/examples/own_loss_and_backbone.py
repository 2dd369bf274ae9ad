"""A config file that registers a loss and a backbone.

bier train --config=docs/examples/own_loss_and_backbone.py --config.data.root=photos
"""

import flax.linen as nn
import jax.numpy as jnp

import bier_jax
from bier_jax import core


def squared_hinge(margin=0.3):
    return core.pairwise(lambda s, same: jnp.where(same, 1 - s, nn.relu(s - margin)) ** 2)


class Patches(nn.Module):
    @nn.compact
    def __call__(self, images):
        return nn.relu(nn.Conv(32, (4, 4), strides=4)(images))


bier_jax.register_loss("squared_hinge", squared_hinge)
bier_jax.register_backbone("patches", Patches, mean=0.5, std=0.25)


def get_config():
    config = bier_jax.default_config()
    config.model.backbone, config.model.pooling, config.model.width = "patches", ("flat",), 48
    config.image.resize = config.image.size = 8
    config.loss.name, config.loss.rule = "squared_hinge", "gradient"
    config.loss.options.margin = 0.2
    config.train.steps = 50
    return config
