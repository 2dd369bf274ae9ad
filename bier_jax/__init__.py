"""Image embeddings for retrieval: Boosting Independent Embeddings Robustly, in JAX."""

import importlib
from typing import TYPE_CHECKING, Any

from bier_jax.errors import UserError

if TYPE_CHECKING:
    from bier_jax.api import index as index
    from bier_jax.api import load as load
    from bier_jax.api import open_gallery as open_gallery
    from bier_jax.api import serve as serve
    from bier_jax.api import train as train
    from bier_jax.backbones.backbone import register_backbone as register_backbone
    from bier_jax.config import default_config as default_config
    from bier_jax.config_file import load_config as load_config
    from bier_jax.core.losses import register_loss as register_loss
    from bier_jax.data.sampler import BalancedSampler as BalancedSampler
    from bier_jax.metrics.retrieval import retrieval_metrics as retrieval_metrics

__version__ = "0.4.0"

# Imported on first use, so that `bier --help` and scoring do not wait for JAX.
_HOMES = {
    "BalancedSampler": "data.sampler",
    "default_config": "config",
    "index": "api",
    "load": "api",
    "load_config": "config_file",
    "open_gallery": "api",
    "register_backbone": "backbones.backbone",
    "register_loss": "core.losses",
    "retrieval_metrics": "metrics.retrieval",
    "serve": "api",
    "train": "api",
}
__all__ = ["UserError", *_HOMES]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'bier_jax' has no attribute '{name}'")
    return getattr(importlib.import_module(f"bier_jax.{_HOMES[name]}"), name)
