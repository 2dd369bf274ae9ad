"""Each image's class as the other images tell it, and the chance that its label is wrong."""

from typing import NamedTuple

import numpy as np
import scipy.linalg
import scipy.sparse
import scipy.special

from bier_jax.metrics.inputs import normalised
from bier_jax.metrics.neighbours import nearest

_FOLDS = 10
_SHRINKAGE = 0.5
_RIVALS = 20  # Classes further away add next to nothing to a softmax.
_LEAST_EXAMPLES = 2  # Of two images that disagree, either may be the wrong one.
_WRONG_SHARES = np.array([0.02, 0.05, 0.1, 0.2])
_SHARPNESSES = np.geomspace(1, 100, 41)


class Opinions(NamedTuple):
    """One entry for each image whose class has enough other images to judge it by."""

    rows: np.ndarray
    rivals: np.ndarray  # The likeliest class other than its own.
    agrees: np.ndarray  # Whether its own class is likelier still.
    doubts: np.ndarray  # The chance that its label is wrong.


def judge_labels(features: np.ndarray, classes: np.ndarray, units: np.ndarray) -> Opinions:
    """Cross-validates a nearest-mean classifier on whitened features.

    Args:
        features: (N, D).
        classes: (N,) numbers from 0.
        units: (N,) numbers that near copies share. They never vouch for each other.
    """
    count = len(np.unique(classes))
    features = normalised(features, "features")
    features -= features.mean(axis=0)
    # Dealt out in order of class, so that a fold takes as few of a class as it can.
    _, first, unit_of = np.unique(units, return_index=True, return_inverse=True)
    folds = np.argsort(np.argsort(classes[first], kind="stable"))[unit_of] % _FOLDS
    own = np.full(len(classes), np.nan)
    others = np.full((len(classes), _RIVALS), -np.inf)
    rivals = np.zeros(len(classes), int)
    for fold in range(_FOLDS):
        held, known = np.flatnonzero(folds == fold), np.flatnonzero(folds != fold)
        sizes = np.bincount(classes[known], minlength=count)
        held, present = held[sizes[classes[held]] >= _LEAST_EXAMPLES], np.flatnonzero(sizes)
        if not len(held) or len(present) < 2:
            continue
        means, queries = _whitened(features[known], classes[known], features[held])
        own[held] = np.vecdot(queries, means[np.searchsorted(present, classes[held])])
        cosines, found = nearest(queries, means, _RIVALS)
        cosines[present[found] == classes[held, None]] = -np.inf
        others[held, : cosines.shape[1]] = cosines
        rivals[held] = present[found[np.arange(len(held)), cosines.argmax(axis=1)]]
    rows = np.flatnonzero(~np.isnan(own))
    leads = others[rows] - own[rows, None]
    return Opinions(rows, rivals[rows], leads.max(axis=1) < 0, _doubts(leads, count))


def _whitened(
    features: np.ndarray, classes: np.ndarray, queries: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The class means and the queries as unit vectors, with the spread within classes evened."""
    _, classes, sizes = np.unique(classes, return_inverse=True, return_counts=True)
    shares = (1 / sizes[classes]).astype(np.float32)
    means = scipy.sparse.csr_array((shares, (classes, np.arange(len(classes))))) @ features
    residuals = features - means[classes]
    within = residuals.T @ residuals
    floor = _SHRINKAGE / (1 - _SHRINKAGE) * within.diagonal().mean() + 1e-12
    within[np.diag_indices_from(within)] += floor
    root = scipy.linalg.cholesky(within, lower=True)
    both = scipy.linalg.solve_triangular(root, np.concatenate([means, queries]).T, lower=True).T
    both = normalised(both, "features")
    return both[: len(means)], both[len(means) :]


def _doubts(leads: np.ndarray, classes: int) -> np.ndarray:
    """Bayes' rule, where a label is drawn from a softmax of the cosines or else at random.

    `leads` are the other classes' cosines less the label's. The softmax's sharpness and the share
    of random labels are those that explain the labels best, so weak features make for few doubts.
    """
    if not len(leads):
        return np.zeros(0)
    log_odds = [scipy.special.logsumexp(sharpness * leads, axis=1) for sharpness in _SHARPNESSES]
    own, shares = scipy.special.expit(np.negative(log_odds)), _WRONG_SHARES[:, None, None]
    wrong = shares * (1 - own) / (classes - 1)  # (shares, sharpnesses, images)
    either = wrong + (1 - shares) * own
    likelihoods = np.log(either).sum(axis=-1)
    best = np.unravel_index(likelihoods.argmax(), likelihoods.shape)
    return wrong[best] / either[best]
