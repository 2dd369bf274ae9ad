"""What training minimises: the boosted metric loss, plus a diversity loss if one is asked for."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from bier_jax import core


def diversity_loss(
    name: str, head: dict[str, Any], inputs: Array, group_sizes: Sequence[int], lambda_w: float
) -> Array:
    """The activation or adversarial loss of `head`, with means in place of the formulas' sums."""
    options: dict[str, Any] = {"group_sizes": group_sizes, "lambda_w": lambda_w, "average": True}
    if name == "activation":
        return core.activation_loss(inputs, head["kernel"], **options)
    return core.adversarial_loss(inputs, head["kernel"], head["regressors"], **options)


@dataclasses.dataclass(frozen=True)
class Objective:
    group_sizes: tuple[int, ...]
    loss: core.Loss
    rule: str
    auxiliary: str
    lambda_w: float

    def __call__(
        self, head: dict[str, Any], inputs: Array, labels: Array, lambda_div: Array
    ) -> tuple[Array, dict[str, Array]]:
        """The loss of `head` on `inputs` (N, K), and its terms for the log."""
        outputs = jnp.matmul(inputs, head["kernel"], precision=jax.lax.Precision.HIGHEST)
        metric = core.boosted_loss(
            outputs,
            labels,
            head.get("proxies"),
            group_sizes=self.group_sizes,
            loss=self.loss,
            rule=self.rule,
        )
        if self.auxiliary == "none":
            return metric, {"loss": metric}
        diversity = diversity_loss(self.auxiliary, head, inputs, self.group_sizes, self.lambda_w)
        total = metric + lambda_div * diversity
        return total, {"loss": total, "metric_loss": metric, "diversity_loss": diversity}
