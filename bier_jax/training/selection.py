"""Where a fit stands, and which of its models is kept."""

import dataclasses
from typing import Any

from bier_jax.metrics.scoring import Metrics
from bier_jax.training.step import State


@dataclasses.dataclass
class Selection:
    """The weights with the best validation MAP@R, among those that are not below `floor`."""

    weights: Any
    floor: Metrics | None
    step: int | None = None
    metrics: Metrics | None = None
    schedule: int = 0  # The run's length at that step; extending the run does not change it.

    def prefers(self, metrics: Metrics) -> bool:
        if self.floor and any(metrics[key] < self.floor[key] for key in ("recall@1", "map@r")):
            return False
        return self.metrics is None or metrics["map@r"] > self.metrics["map@r"]

    def consider(self, step: int, schedule: int, weights: Any, metrics: Metrics) -> None:
        if self.prefers(metrics):
            self.step, self.schedule, self.weights, self.metrics = step, schedule, weights, metrics


@dataclasses.dataclass
class Progress:
    """Everything that a fit needs in order to go on."""

    step: int
    state: State
    selection: Selection
    shrinkage: float | None
