"""What the built-in trunks share: numbered blocks, of which the first few may be frozen."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike


def inherit(parent: nn.Module, module: type[nn.Module], **options: Any) -> Any:
    """`module(**options)`, which takes from `parent` each other field that both have."""
    ours, theirs = ({f.name for f in dataclasses.fields(kind)} for kind in (parent, module))
    shared = {name: getattr(parent, name) for name in (ours & theirs) - {"name", "parent"}}
    return module(**shared | options)


class Trunk(nn.Module):
    """A chain of blocks that maps normalised NHWC images to the output of each block.

    A subclass makes its blocks in order with `block`, and returns `chain(blocks, ...)`. A block is
    a module with a `dtype` field and `__call__(x, update_statistics)`.

    Attributes:
      dtype: The type to compute in. Parameters are float32.
      remat: Recompute each block in the backward pass, to save memory.
      tune_from: The blocks before this one get no gradient and keep their statistics.
    """

    dtype: DTypeLike = jnp.float32
    remat: bool = False
    tune_from: int = 0

    @nn.nowrap
    def block(self, index: int, module: type[nn.Module], /, **options: Any) -> Any:
        """Block number `index`. It inherits the trunk's fields, apart from `options`."""
        make: Any = nn.remat(module, static_argnums=(2,)) if self.remat else module
        return inherit(self, make, **options, name=f"block{index}")

    @nn.nowrap
    def chain(
        self, blocks: Sequence[Any], x: Array, update_statistics: bool, first: int = 0
    ) -> list[Array]:
        """Feeds each block the output of the one before. They are numbered from `first`."""
        outputs = []
        for index, block in enumerate(blocks, first):
            tuned = index >= self.tune_from
            x = block(x, update_statistics and tuned)
            if not tuned:
                x = lax.stop_gradient(x)
            outputs.append(x)
        return outputs
