"""Means with their noise."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike


class Estimate(NamedTuple):
    mean: float
    interval: float  # The half-width at 95%. One value alone has an infinite one.

    @property
    def low(self) -> float:
        return self.mean - self.interval

    @property
    def high(self) -> float:
        return self.mean + self.interval


def estimate(values: ArrayLike) -> Estimate:
    """By Student's t, over the values that are not NaN.

    >>> round(estimate([1, 2, 3]).interval, 2)  # 4.303 / sqrt(3)
    2.48
    """
    from scipy.special import stdtrit  # Slow to import.

    known = np.asarray(values, float)
    known = known[~np.isnan(known)]
    if len(known) < 2:
        return Estimate(float(known.sum()), np.inf)
    error = known.std(ddof=1) / np.sqrt(len(known))
    return Estimate(float(known.mean()), float(stdtrit(len(known) - 1, 0.975) * error))
