"""Where the head starts: at random, or from whitening that is boosted in closed form."""

from typing import NamedTuple

import numpy as np
import scipy.linalg
import scipy.sparse

from bier_jax.core.similarity import learner_weights

_AXES = 1024  # The whitened axes that the head may draw on, unless it is wider.
_WEAK_DIRECTIONS = 256
_MINING_SAMPLE = 4096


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


class Whitening:
    """The within-class and total covariances of standardised features."""

    def __init__(self, features: np.ndarray, classes: np.ndarray, seed: int) -> None:
        count = len(features)
        self._mean, variances = features.mean(0), features.var(0)
        # The floor keeps a feature that is silent in training from being amplified without bound.
        scale = 1 / np.sqrt(variances + 0.01 * variances.mean() + 1e-12)
        standard = (features - self._mean) * scale
        members = scipy.sparse.csr_array((np.ones(count, np.float32), (classes, np.arange(count))))
        between = members @ standard / np.sqrt(count * members.sum(1)[:, None])
        within = standard.T @ standard / count - between.T @ between
        variances, axes = scipy.linalg.eigh(within, driver="evd")
        self._variances, axes = np.maximum(variances[::-1], 0), _leading(axes, len(axes))
        self._basis, self._between = scale[:, None] * axes, between @ axes
        sample = np.random.default_rng(seed).permutation(count)[:_MINING_SAMPLE]
        self._sample, self._classes = features[sample] - self._mean, classes[sample]

    def start(self, shrinkage: float, group_sizes: tuple[int, ...], hard_negatives: int) -> Start:
        """Whitens, and gives the first learner the leading principal axes of the result.

        Each later learner gets the axes that best part images from their `hard_negatives` nearest
        images of other classes, as the learners before it see them. `shrinkage` moves the
        within-class covariance from its estimate (0) to a multiple of the identity (1).
        """
        kept = len(start_shapes(len(self._mean), sum(group_sizes), True).kernel)
        projection = self._whitened_axes(shrinkage, kept)
        groups = [_leading(np.eye(kept, dtype=np.float32)[:, ::-1], size) for size in group_sizes]
        if hard_negatives and len(groups) > 1:
            whitened = self._sample @ projection
            for m in range(1, len(groups)):
                scores = _ensemble_scores(whitened, groups[:m])
                scatter = _negative_scatter(whitened, self._classes, scores, hard_negatives)
                groups[m] = _leading(scipy.linalg.eigh(scatter, driver="evd")[1], group_sizes[m])
        return Start(self._mean, projection, np.hstack(groups))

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
        spreads, axes = scipy.linalg.eigh(total + between.T @ between, driver="evd")
        # The leading axes get a mean square of 1, so that one learning rate suits any features.
        return basis @ _leading(axes, count) / np.sqrt(spreads[::-1][:512].mean() + 1e-12)


def _leading(ascending: np.ndarray, count: int) -> np.ndarray:
    """The last `count` columns, last first. If there are too few they repeat."""
    return ascending[:, ::-1].take(np.arange(count), axis=1, mode="wrap")


def _ensemble_scores(inputs: np.ndarray, groups: list[np.ndarray]) -> np.ndarray:
    outputs = [inputs @ group for group in groups]
    vectors = np.hstack(
        [
            alpha**0.5 * output / (np.linalg.norm(output, axis=1, keepdims=True) + 1e-12)
            for alpha, output in zip(learner_weights(len(groups)), outputs, strict=True)
        ]
    )
    return vectors @ vectors.T


def _negative_scatter(
    inputs: np.ndarray, classes: np.ndarray, scores: np.ndarray, count: int
) -> np.ndarray:
    """The sum of `(x - x')(x - x')^T` over each image and its `count` best-scoring negatives."""
    negative = classes[:, None] != classes
    count = min(count, len(inputs) - 1)
    hardest = np.argpartition(np.where(negative, -scores, np.inf), count - 1, axis=1)[:, :count]
    pairs = np.arange(len(inputs)).repeat(count), hardest.ravel()
    graph = scipy.sparse.csr_array((negative[pairs].astype(np.float32), pairs), scores.shape)
    graph = graph + graph.T
    return inputs.T @ (graph.sum(1)[:, None] * inputs - graph @ inputs)
