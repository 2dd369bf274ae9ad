"""Class-balanced batches, as a pure function of the seed and the step."""

import functools
import logging
import operator
import threading
from numbers import Integral

import numpy as np
from numpy.typing import ArrayLike

from bier_jax.errors import UserError

logger = logging.getLogger(__name__)


class BalancedSampler:
    """Batches of `per_class` images from each of many classes, with no image twice in a batch.

    A round visits every class once, in a new order, and takes its next `per_class` images, or
    all that it has. So every class and every image is visited, and no state needs saving:
    `sampler(step)` gives the same positions in `labels` whenever it is called.

    `labels` are N numbers or names. With too few classes to fill a batch `per_class` grows, and
    with too few images `batch_size` shrinks to a multiple of `devices`: read both as attributes.
    """

    def __init__(
        self,
        labels: ArrayLike,
        batch_size: int,
        per_class: int = 4,
        seed: int = 0,
        devices: int = 1,
    ) -> None:
        labels = np.asarray(labels)
        if labels.ndim != 1 or (labels != labels).any() or (labels == np.array(None)).any():
            raise UserError("labels must be a flat list with a class for each image, none missing.")
        _check_whole(1, batch_size=batch_size, per_class=per_class, devices=devices)
        _check_whole(0, seed=seed)
        self._seed = int(seed)
        self._members = np.argsort(labels, kind="stable").astype(np.int32)
        self._sizes = np.unique(labels, return_counts=True)[1]
        self._starts = np.cumsum(self._sizes) - self._sizes
        if len(self._sizes) < 2 or self._sizes.max() < 2:
            raise UserError(
                "Training needs two classes or more, and two images or more in one of them. "
                "Add images, or in a config lower data.validation_share."
            )
        self.batch_size = min(batch_size, len(labels) // devices * devices)
        if not self.batch_size:
            raise UserError(f"{len(labels)} training images cannot fill {devices} devices.")
        self.per_class = per_class
        while np.minimum(self._sizes, self.per_class).sum() < self.batch_size:
            self.per_class += 1
        self._taken = np.minimum(self._sizes, self.per_class)
        self._steps_per_round = -(-int(self._taken.sum()) // self.batch_size)
        self._round = functools.lru_cache(maxsize=8)(self._plan_round)
        self._shuffled_for = np.full(len(self._sizes), -1)
        self._lock = threading.Lock()
        self._asked = batch_size, per_class

    def log_adaptation(self) -> None:
        if (self.batch_size, self.per_class) != self._asked:
            logger.info(
                "With %d classes and %d images, a batch is %d images, up to %d of a class "
                "(%d and %d were asked for).",
                len(self._sizes),
                len(self._members),
                self.batch_size,
                self.per_class,
                *self._asked,
            )

    def __call__(self, step: int) -> np.ndarray:
        """The positions in `labels` that make up the batch of `step`."""
        round_number, within = divmod(operator.index(step), self._steps_per_round)
        slots = within * self.batch_size + np.arange(self.batch_size)
        with self._lock:
            return self._round(round_number).take(slots, mode="wrap")

    def _plan_round(self, number: int) -> np.ndarray:
        passes, turns = np.divmod(number, -(-self._sizes // self._taken))
        self._shuffle(np.flatnonzero(passes != self._shuffled_for), passes)
        order = np.random.default_rng([self._seed, number]).permutation(len(self._sizes))
        classes, slots = _expand(order, self._taken)
        positions = (turns[classes] * self._taken[classes] + slots) % self._sizes[classes]
        return self._members[self._starts[classes] + positions]

    def _shuffle(self, stale: np.ndarray, passes: np.ndarray) -> None:
        """Gives each class a new order for each pass through it, so that new images meet."""
        classes, slots = _expand(stale, self._sizes)
        at = self._starts[classes] + slots
        members = self._members[at]
        keys = _hash(_hash(passes[classes] + (self._seed << 32)) + members.astype(np.uint64))
        self._members[at] = members[np.lexsort((keys, classes))]
        self._shuffled_for = passes


def _check_whole(low: int, **numbers: object) -> None:
    for name, number in numbers.items():
        if not isinstance(number, Integral) or not low <= int(number) < 2**31:
            span = f"from {low} to {2**31 - 1}"
            raise UserError(f"{name} must be a whole number {span}, not {number!r}.")


def _expand(classes: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each class `counts[class]` times, and the numbers 0, 1, 2... beside its copies."""
    repeats = counts[classes]
    firsts = np.repeat(np.cumsum(repeats) - repeats, repeats)
    return np.repeat(classes, repeats), np.arange(len(firsts)) - firsts


def _hash(numbers: np.ndarray) -> np.ndarray:
    """SplitMix64's mixer: a random key for each number, with no generator to keep in step."""
    keys = numbers.astype(np.uint64)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        keys = (keys ^ (keys >> shift)) * np.uint64(factor)
    return keys ^ (keys >> 31)
