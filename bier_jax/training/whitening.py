"""The head's closed-form start: shrunk within-class whitening, then the principal axes."""

from typing import NamedTuple

import numpy as np
import scipy.linalg


class Start(NamedTuple):
    """Outputs start as `((features - mean) @ projection) @ kernel`, and only `kernel` is trained."""

    mean: np.ndarray
    projection: np.ndarray  # (D, K); or (D,), a scale for each feature.
    kernel: np.ndarray  # (K, width), with unit columns.

    def head(self, kernel: np.ndarray) -> dict[str, np.ndarray]:
        """A model's head: the fixed map and `kernel` as one matrix."""
        projection = self.projection
        joined = projection[:, None] * kernel if projection.ndim == 1 else projection @ kernel
        return {"mean": self.mean, "kernel": joined}


def random_kernel(inputs: int, width: int, seed: int) -> np.ndarray:
    kernel = np.random.default_rng(seed).standard_normal((inputs, width), np.float32)
    return kernel / np.linalg.norm(kernel, axis=0)


def plain_start(features: np.ndarray, width: int, seed: int) -> Start:
    """A random head on centred features with a mean square of 1."""
    mean = features.mean(0)
    scale = 1 / np.sqrt(features.var(0).mean() + 1e-12)
    return Start(mean, np.full_like(mean, scale), random_kernel(len(mean), width, seed))


class Whitening:
    """The covariances of labelled features, in the within-class covariance's eigenbasis."""

    def __init__(self, features: np.ndarray, classes: np.ndarray) -> None:
        self._mean = features.mean(0)
        centred = features - self._mean
        order = np.argsort(classes, kind="stable")
        _, starts, sizes = np.unique(classes[order], return_index=True, return_counts=True)
        between = (
            np.add.reduceat(centred[order], starts) / np.sqrt(sizes, dtype=np.float32)[:, None]
        )
        within = (centred.T @ centred - between.T @ between) / len(features)
        variances, self._axes = scipy.linalg.eigh(within, driver="evd")
        self._variances = np.maximum(variances, 0)
        between = between @ self._axes
        self._total = np.diag(self._variances) + between.T @ between / len(features)

    def start(self, shrinkage: float, group_sizes: tuple[int, ...], seed: int) -> Start:
        """`shrinkage` moves the covariance from its estimate (0) to a multiple of identity (1)."""
        floor = shrinkage * self._variances.mean() + 1e-12
        scale = 1 / np.sqrt((1 - shrinkage) * self._variances + floor)
        spreads, principal = scipy.linalg.eigh(scale[:, None] * self._total * scale, driver="evd")
        projection = (self._axes * scale) @ principal[:, ::-1] / np.sqrt(spreads.mean() + 1e-12)
        width, inputs = sum(group_sizes), len(scale)
        kernel = np.eye(inputs, dtype=np.float32)[:, np.arange(width) % inputs]
        return Start(self._mean, projection.astype(np.float32), kernel)
