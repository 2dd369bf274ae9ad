"""Where the head starts: at random, or from shrunk within-class whitening."""

from typing import NamedTuple

import jax
import numpy as np
import scipy.linalg
import scipy.sparse

_AXES = 1024  # The whitened axes that the head may draw on, unless it is wider.
_WEAK_DIRECTIONS = 256


class Start(NamedTuple):
    """Outputs are `((features - mean) @ projection) @ kernel`, and only `kernel` is trained."""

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


def start_shapes(features: int, width: int, whitened: bool) -> Start:
    """Zeros in the shapes that the start will have."""
    inputs = min(features, max(_AXES, width)) if whitened else features
    shapes = (features,), (features, inputs) if whitened else (features,), (inputs, width)
    return Start(*(np.zeros(shape, np.float32) for shape in shapes))


def _eigh(symmetric: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    if jax.default_backend() == "gpu":
        return jax.device_get(tuple(jax.numpy.linalg.eigh(symmetric)))
    return scipy.linalg.eigh(symmetric, driver="evd")


class Whitening:
    """The within-class and total covariances of standardised features."""

    def __init__(self, features: np.ndarray, classes: np.ndarray) -> None:
        count = len(features)
        self._mean, variances = features.mean(0), features.var(0)
        # The floor keeps a feature that is silent in training from being amplified without bound.
        scale = 1 / np.sqrt(variances + 0.01 * variances.mean() + 1e-12)
        standard = (features - self._mean) * scale
        members = scipy.sparse.csr_array((np.ones(count, np.float32), (classes, np.arange(count))))
        between = members @ standard / np.sqrt(count * members.sum(1)[:, None])
        within = standard.T @ standard / count - between.T @ between
        variances, axes = _eigh(within)
        self._variances, axes = np.maximum(variances[::-1], 0), np.ascontiguousarray(axes[:, ::-1])
        self._basis, self._between = scale[:, None] * axes, between @ axes

    def start(self, shrinkage: float, group_sizes: tuple[int, ...]) -> Start:
        """Whitens, and starts each learner on as many of the leading principal axes as it is wide.

        `shrinkage` moves the within-class covariance from its estimate (0) to a multiple of the
        identity (1).
        """
        axes = len(start_shapes(len(self._mean), sum(group_sizes), True).kernel)
        chosen = np.concatenate([np.arange(size) % axes for size in group_sizes])
        kernel = np.eye(axes, dtype=np.float32)[:, chosen]
        return Start(self._mean, self._whitened_axes(shrinkage, axes), kernel)

    def _whitened_axes(self, shrinkage: float, count: int) -> np.ndarray:
        """The (D, count) map that whitens and then keeps the leading principal axes."""
        shrunk = (1 - shrinkage) * self._variances + shrinkage * (self._variances.mean() + 1e-6)
        basis, between = self._basis / np.sqrt(shrunk), self._between / np.sqrt(shrunk)
        within = self._variances / shrunk
        # Past the strongest `count` directions, only those in which classes differ can matter.
        weak = np.eye(len(within) - count, dtype=np.float32)
        if len(weak) > _WEAK_DIRECTIONS:
            weak = scipy.linalg.svd(between[:, count:], full_matrices=False)[2][:_WEAK_DIRECTIONS].T
        basis, between = (np.hstack([m[:, :count], m[:, count:] @ weak]) for m in (basis, between))
        total = scipy.linalg.block_diag(np.diag(within[:count]), weak.T * within[count:] @ weak)
        spreads, axes = _eigh(total + between.T @ between)
        # The leading axes get a mean square of 1, so that one learning rate suits any features.
        leading = np.ascontiguousarray(axes[:, ::-1][:, :count])
        return basis @ leading / np.sqrt(spreads[::-1][:512].mean() + 1e-12)
