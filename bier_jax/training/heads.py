"""Heads in closed form, and how any head and backbone become a model."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.linalg

from bier_jax import mesh
from bier_jax.core import whitening
from bier_jax.core.whitening import Start
from bier_jax.model.model import Model
from bier_jax.training.corpus import Corpus, Part


@dataclasses.dataclass(frozen=True)
class Head:
    """The shape of a head, and the features that it takes."""

    group_sizes: tuple[int, ...]
    weighting: str
    turn_per_learner: bool
    own_axes: bool = False  # Whether whitening gives each learner axes that no other has.
    more_pooling: tuple[str, ...] = ()  # Besides the corpus's own.
    centring: float = 1.0

    def extractor(self, corpus: Corpus) -> Any:
        usual: Any = corpus.untrained.extractor
        if not self.more_pooling:
            return usual
        pooling = dict.fromkeys((*usual.pooling, *self.more_pooling))
        return dataclasses.replace(usual, pooling=tuple(pooling))

    def model(self, part: Part, variables: dict[str, Any], arrays: dict[str, Any]) -> Model:
        """The model with these `arrays` as its head, fitted on `part`."""
        extractor = self.extractor(part.corpus)
        if self.turn_per_learner:
            extractor = dataclasses.replace(extractor, turns=len(self.group_sizes))
            learners = np.split(arrays["kernel"], np.cumsum(self.group_sizes)[:-1], axis=1)
            mean = np.tile(arrays["mean"], len(learners))
            arrays = {"mean": mean, "kernel": scipy.linalg.block_diag(*learners)}
        return Model(
            extractor,
            variables,
            head=arrays,
            group_sizes=self.group_sizes,
            weighting=self.weighting,
            trained_on=part.keys,
        )

    def whitened(self, statistics: whitening.ClassStatistics, shrinkage: float) -> Start:
        # One run of axes, which the learners then cut up, gives each axes of its own.
        runs = (sum(self.group_sizes),) if self.own_axes else self.group_sizes
        return whitening.whitened_start(
            statistics, shrinkage=shrinkage, group_sizes=runs, centring=self.centring
        )


@dataclasses.dataclass(frozen=True)
class Starts:
    """Where a head's training starts: whitened at one of `shrinkages`, or else at random."""

    head: Head
    shrinkages: tuple[float, ...]
    seed: int
    decorrelate: Callable[[Part, Start], Start] | None

    def like(self, part: Part) -> Start:
        """Zeros in the shapes that the start will have."""
        (features,), width = part.corpus.untrained.group_sizes, sum(self.head.group_sizes)
        inputs = whitening.whitened_axes(features, width) if self.shrinkages else features
        projection = (features, inputs) if self.shrinkages else (features,)
        shapes = (features,), projection, (inputs, width)
        return Start(*(np.zeros(shape, np.float32) for shape in shapes))

    def at(self, part: Part, shrinkage: float | None) -> Start:
        if shrinkage is not None:
            return self.head.whitened(part.statistics, shrinkage)
        width = sum(self.head.group_sizes)
        return whitening.plain_start(part.features, width=width, seed=self.seed)


def whitened_again(tuned: Model, head: Head, part: Part, *, shrinkage: float) -> Model:
    """A tuned backbone, under a closed-form head like the whitened start."""
    widened = dataclasses.replace(tuned, extractor=head.extractor(part.corpus))
    features = part.corpus.features(widened, part.rows)
    start = head.whitened(whitening.class_statistics(features, part.classes), shrinkage)
    return head.model(part, tuned.variables, mesh.from_first_host(start.head()))


def at_width(backbone: Model, features: np.ndarray, width: int) -> Model:
    """A model that ranks as `backbone` does, with vectors of `width`. It uses no labels."""
    kernel = whitening.cosine_keeping_kernel(features, width)
    head = {"mean": np.zeros(len(kernel), np.float32), "kernel": kernel}
    return dataclasses.replace(backbone, head=mesh.from_first_host(head), group_sizes=(width,))
