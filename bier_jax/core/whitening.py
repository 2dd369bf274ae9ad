"""Shrunk within-class whitening: a head in closed form, and where a trained one starts."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

_AXES = 1024  # The whitened axes that the head may draw on, unless it is wider.
_WEAK_DIRECTIONS = 256


class Start(NamedTuple):
    """Outputs are `((features - mean) @ projection) @ kernel`, and only `kernel` is trained."""

    mean: np.ndarray
    projection: np.ndarray  # (D, K); or (D,), a scale for each feature.
    kernel: np.ndarray  # (K, width), with unit columns.

    def head(self, kernel: np.ndarray | None = None) -> dict[str, np.ndarray]:
        """The `mean`, and the projection and a kernel (by default, this one) as one matrix."""
        projection, kernel = self.projection, self.kernel if kernel is None else kernel
        joined = projection[:, None] * kernel if projection.ndim == 1 else projection @ kernel
        return {"mean": self.mean, "kernel": joined}


class ClassStatistics(NamedTuple):
    """The covariances of standardised features, along the axes of the one within classes."""

    mean: np.ndarray  # (D,)
    basis: np.ndarray  # (D, D): from centred features to those axes, the strongest first.
    variances: np.ndarray  # (D,): within classes.
    between: np.ndarray  # (classes, D): its Gram matrix is the covariance between classes.


def map_features(features: Array | np.ndarray, mean: np.ndarray, projection: np.ndarray) -> Array:
    """The fixed map of a `Start`, which comes before its kernel."""
    centred = features - mean
    if projection.ndim == 1:
        return jnp.multiply(centred, projection)
    return jnp.matmul(centred, projection, precision=jax.lax.Precision.HIGHEST)


def random_kernel(inputs: int, width: int, seed: int) -> np.ndarray:
    kernel = np.random.default_rng(seed).standard_normal((inputs, width), np.float32)
    return kernel / np.linalg.norm(kernel, axis=0)


def plain_start(features: np.ndarray, *, width: int, seed: int) -> Start:
    """A random head on centred features with a mean square of 1."""
    mean = features.mean(0)
    scale = 1 / np.sqrt(features.var(0).mean() + 1e-12)
    return Start(mean, np.full_like(mean, scale), random_kernel(len(mean), width, seed))


def whitened_axes(features: int, width: int) -> int:
    """K, the number of axes that a whitened start keeps."""
    return min(features, max(_AXES, width))


def class_statistics(features: np.ndarray, labels: np.ndarray) -> ClassStatistics:
    """The slow part of whitening, which every shrinkage shares. `features` are (N, D)."""
    import scipy.sparse  # Slow to import, and only training needs it.

    features, count = np.asarray(features, np.float32), len(features)
    classes = np.unique(labels, return_inverse=True)[1]
    mean, variances = features.mean(0), features.var(0)
    # The floor keeps a feature that is silent in training from being amplified without bound.
    scale = 1 / np.sqrt(variances + 0.01 * variances.mean() + 1e-12)
    standard = (features - mean) * scale
    members = scipy.sparse.csr_array((np.ones(count, np.float32), (classes, np.arange(count))))
    between = members @ standard / np.sqrt(count * members.sum(1)[:, None])
    variances, axes = _eigh(standard.T @ standard / count - between.T @ between)
    return ClassStatistics(mean, scale[:, None] * axes, np.maximum(variances, 0), between @ axes)


def whitened_start(
    statistics: ClassStatistics,
    *,
    shrinkage: float,
    group_sizes: Sequence[int],
    centring: float = 1.0,
) -> Start:
    """Whitens, and starts each learner on as many of the leading principal axes as it is wide.

    `shrinkage` moves the within-class covariance from its estimate (0) to a multiple of the
    identity (1). `centring` is the share of the features' mean that is subtracted.

    >>> features = np.array([[0, -9], [0, 9], [1, -9], [1, 9]])  # Only the first tells classes.
    >>> statistics = class_statistics(features, ["a", "a", "b", "b"])
    >>> head = whitened_start(statistics, shrinkage=0.1, group_sizes=[1]).head()
    >>> (abs(head["kernel"].ravel()) > 1e-3).tolist()
    [True, False]
    """
    import scipy.linalg

    mean, basis, variances, between = statistics
    count = whitened_axes(len(mean), sum(group_sizes))
    if centring != 1:  # What is left of the mean spreads the outputs as one more class would.
        mean, between = centring * mean, np.vstack([between, (1 - centring) * mean @ basis])
    shrunk = (1 - shrinkage) * variances + shrinkage * (variances.mean() + 1e-6)
    basis, between, within = basis / np.sqrt(shrunk), between / np.sqrt(shrunk), variances / shrunk
    # Past the strongest `count` directions, only those in which classes differ can matter.
    weak = np.eye(len(within) - count, dtype=np.float32)
    if len(weak) > _WEAK_DIRECTIONS:
        weak = scipy.linalg.svd(between[:, count:], full_matrices=False)[2][:_WEAK_DIRECTIONS].T
    basis, between = (np.hstack([m[:, :count], m[:, count:] @ weak]) for m in (basis, between))
    total = scipy.linalg.block_diag(np.diag(within[:count]), weak.T * within[count:] @ weak)
    spreads, axes = _eigh(total + between.T @ between)
    # The leading axes get a mean square of 1, so that one learning rate suits any features.
    projection = basis @ axes[:, :count] / np.sqrt(spreads[:512].mean() + 1e-12)
    chosen = np.concatenate([np.arange(size) % count for size in group_sizes])
    return Start(mean, projection, np.eye(count, dtype=np.float32)[:, chosen])


def cosine_keeping_kernel(features: np.ndarray, width: int) -> np.ndarray:
    """A (D, width) map that changes the cosines of such features as little as it can.

    It keeps them exactly if `width` is D or more. Otherwise it keeps the strongest axes, and a
    random share of the rest, which is scaled up to stand for all of them: new classes lie there.
    """
    count, inputs = features.shape
    if width >= inputs:
        return np.eye(inputs, width, dtype=np.float32)
    strong = min(width // 2, count)
    axes = _eigh(features.T @ features)[1]
    rotation = np.linalg.qr(random_kernel(inputs - strong, width - strong, seed=0))[0]
    weak = axes[:, strong:] @ rotation * np.sqrt((inputs - strong) / (width - strong))
    return np.hstack([axes[:, :strong], weak]).astype(np.float32)


def _eigh(symmetric: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Eigenvalues and eigenvectors, the largest first."""
    import scipy.linalg

    if jax.default_backend() == "gpu":
        values, vectors = jax.device_get(tuple(jnp.linalg.eigh(symmetric)))
    else:
        values, vectors = scipy.linalg.eigh(symmetric, driver="evd")
    return values[::-1], np.ascontiguousarray(vectors[:, ::-1])
