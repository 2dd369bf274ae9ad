"""Which platform a computation is being traced for."""

import jax
from jax import Array


def target_platform(batch: Array) -> str:
    """The default device's platform, or "any" while exporting with a free batch size.

    `lax.platform_dependent` would trace every form of every layer, which multiplies the time to
    compile, and cuDNN's attention cannot be traced at all on a machine without cuDNN.
    """
    if jax.export.is_symbolic_dim(batch.shape[0]):
        return "any"
    device = jax.default_device.value or jax.default_backend()
    return getattr(device, "platform", str(device))
