"""Class-balanced batches, as a pure function of the seed and the step."""

import functools
import logging

import numpy as np

from bier_jax.errors import UserError

logger = logging.getLogger(__name__)

# Any class size below these primes is coprime to them, so a stride walks the whole class.
_STRIDES = np.array([2147483647, 2147483629, 1073741789, 1000000007, 998244353, 805306457])


class BalancedSampler:
    """Batches of `per_class` images from each of many classes, with no image twice in a batch.

    A round visits every class once, in a new order, and takes its next `per_class` images, or
    all that it has. So every class and every image is visited, and no state needs saving.
    """

    def __init__(
        self, labels: np.ndarray, batch_size: int, per_class: int, seed: int, devices: int = 1
    ) -> None:
        self._seed = seed
        shuffled = np.random.default_rng(seed).permutation(len(labels))
        self._members = shuffled[np.argsort(labels[shuffled], kind="stable")]
        self._sizes = np.unique(labels, return_counts=True)[1]
        self._starts = np.cumsum(self._sizes) - self._sizes
        if len(self._sizes) < 2 or self._sizes.max() < 2:
            raise UserError(
                "Training needs two classes or more, and two images or more in one of them. "
                "Add images, or lower data.validation_share."
            )
        self.batch_size = min(batch_size, len(labels) // devices * devices)
        if not self.batch_size:
            raise UserError(f"{len(labels)} training images cannot fill {devices} devices.")
        self.per_class = per_class
        while np.minimum(self._sizes, self.per_class).sum() < self.batch_size:
            self.per_class += 1
        self._taken = np.minimum(self._sizes, self.per_class)
        self._steps_per_round = -(-int(self._taken.sum()) // self.batch_size)
        self._round = functools.lru_cache(maxsize=2)(self._plan_round)
        if (self.batch_size, self.per_class) != (batch_size, per_class):
            logger.info(
                "With %d classes and %d images, a batch is %d images, up to %d of a class "
                "(%d and %d were asked for).",
                *(len(self._sizes), len(labels), self.batch_size, self.per_class),
                *(batch_size, per_class),
            )

    def __call__(self, step: int) -> np.ndarray:
        """The positions in `labels` that make up the batch of `step`."""
        round_number, within = divmod(step, self._steps_per_round)
        slots = within * self.batch_size + np.arange(self.batch_size)
        return self._round(round_number).take(slots, mode="wrap")

    def _plan_round(self, number: int) -> np.ndarray:
        order = np.random.default_rng([self._seed, number]).permutation(len(self._sizes))
        taken = self._taken[order]
        classes = np.repeat(order, taken)
        slot = np.arange(len(classes)) - np.repeat(np.cumsum(taken) - taken, taken)
        sizes, taken = self._sizes[classes], self._taken[classes]
        # Each pass through a class walks it with another stride, so that new images meet.
        passes, turn = np.divmod(number, -(-sizes // taken))
        mixed = (passes * 7919 + classes * 104729 + self._seed) % 1000003
        stride = _STRIDES[mixed % len(_STRIDES)] % sizes
        position = ((turn * taken + slot) * stride + mixed) % sizes
        return self._members[self._starts[classes] + position].astype(np.int32)
