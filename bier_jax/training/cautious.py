"""A judge that does no harm: it validates what users do, and takes no gain that may be noise."""

import dataclasses
import functools
from collections.abc import Iterable

import numpy as np

from bier_jax.data.folds import Fold, sample
from bier_jax.metrics import open_set, scoring
from bier_jax.metrics.embeddings import Embeddings
from bier_jax.metrics.intervals import Estimate, estimate
from bier_jax.metrics.scoring import Metrics
from bier_jax.training import heads
from bier_jax.training.corpus import Corpus
from bier_jax.training.judge import Candidate, Judge

_TOLERATED_LOSS = 0.005
_IMAGES_THAT_SHOW_THE_AXES = 256


def gain(metrics: Metrics, over: Metrics) -> Estimate:
    """Paired by class, since the queries of one class rise and fall together."""
    return estimate(np.subtract(metrics["merits"], over["merits"]))


def is_harmless(metrics: Metrics, floor: Metrics) -> bool:
    guarded = open_set.NAMES.keys() & floor.keys()
    return all(metrics[key] >= floor[key] - _TOLERATED_LOSS for key in guarded)


@dataclasses.dataclass(frozen=True, eq=False)
class CautiousJudge(Judge):
    floor: Corpus  # Under the backbone that a model must beat, which need not be the model's own.
    fold: Fold | None  # None if there is too little data to validate on.
    width: int

    @property
    def can_train(self) -> bool:
        return self.fold is not None

    @property
    def training_rows(self) -> np.ndarray:
        return self.fold.fitted if self.fold else self.splits.train

    @functools.cached_property
    def backbone(self) -> Candidate:
        return self.validated(Candidate(self.floor.untrained), per_learner=False)

    def fallback(self) -> Candidate:
        rows = sample(self.splits.records, self.splits.before_test, _IMAGES_THAT_SHOW_THE_AXES)
        model = self.floor.untrained
        model = heads.at_width(model, self.floor.features(model, rows), self.width)
        return dataclasses.replace(self.backbone, model=model)

    def scores(self, candidate: Candidate) -> open_set.OpenSetScores:
        return open_set.open_set_scores(*self._sides(candidate))

    def validated(self, candidate: Candidate, *, per_learner: bool = True) -> Candidate:
        if self.fold is None:
            return candidate
        queries, gallery = self._sides(candidate)
        metrics = scoring.score(queries, None, per_learner=per_learner, **self._options)
        metrics |= open_set.summary([open_set.open_set_scores(queries, gallery)])
        return dataclasses.replace(candidate, validation=metrics)

    def choose(self, candidates: Iterable[Candidate], floor: Metrics | None) -> Candidate:
        """Training must beat the lack of it by more than the noise. After that, any gain counts."""
        best, *others = candidates
        for other in others:
            assert best.validation and other.validation
            found = gain(other.validation, over=best.validation)
            is_better = (found.mean if best.step else found.low) > 0
            if is_better and is_harmless(other.validation, floor or best.validation):
                best = other
        return best

    def corpus_of(self, candidate: Candidate) -> Corpus:
        is_floor = candidate.model.variables is self.floor.untrained.variables
        return self.floor if is_floor else self.corpus

    def _sides(self, candidate: Candidate) -> tuple[Embeddings, Embeddings]:
        assert self.fold
        rows = self.fold.rows
        queries, gallery = scoring.sides(self.fold, rows, self.embed(candidate, rows))
        assert gallery
        return queries, gallery
