"""Scores models on a split's validation and test parts, and chooses among them."""

import dataclasses
import functools
from collections.abc import Iterable
from typing import Any

import numpy as np

from bier_jax import mesh
from bier_jax.core.whitening import Start
from bier_jax.data.splits import Splits
from bier_jax.errors import Diverged
from bier_jax.metrics import scoring
from bier_jax.metrics.embeddings import Embeddings
from bier_jax.metrics.scoring import Metrics
from bier_jax.model.model import Model
from bier_jax.training.corpus import Corpus


@dataclasses.dataclass(frozen=True, eq=False)
class Candidate:
    """A model, and how it was made, so that a refit can do the same."""

    model: Model
    step: int | None = None  # None for the untrained backbone.
    schedule: int = 0  # The run's length at that step; extending the run does not change it.
    shrinkage: float | None = None
    whitened_again: bool = False
    validation: Metrics | None = None
    weights: Any = None  # Of a trained model, in the form that a checkpoint holds.
    start: Start | None = None  # What those weights' kernel is applied to.


def choose(candidates: Iterable[Candidate], floor: Metrics | None = None) -> Candidate:
    """The best validation MAP@R, of those that are nowhere below `floor` if there are any.

    Candidates come simplest first, since a tie goes to the earlier. Unvalidated, the last wins.
    """

    def merit(place_and_candidate: tuple[int, Candidate]) -> tuple[bool, float, int]:
        place, candidate = place_and_candidate
        if (metrics := candidate.validation) is None:
            return False, -1, place
        clears = not floor or all(metrics[key] >= floor[key] for key in ("recall@1", "map@r"))
        return clears, metrics["map@r"], -place

    return max(enumerate(candidates), key=merit)[1]


def diverged(step: int) -> Diverged:
    return Diverged(
        f"The loss, the weights or the vectors stopped being finite at step {step}. Any earlier "
        "checkpoint is kept. Lower the learning rates, in a new --workdir."
    )


@dataclasses.dataclass(frozen=True, eq=False)
class Judge:
    corpus: Corpus
    splits: Splits

    @property
    def can_train(self) -> bool:
        return True

    @property
    def training_rows(self) -> np.ndarray:
        return self.splits.train

    @functools.cached_property
    def backbone(self) -> Candidate:
        return self.validated(Candidate(self.corpus.untrained), per_learner=False)

    def fallback(self) -> Candidate:
        """The backbone, as it is handed back."""
        return self.backbone

    def choose(self, candidates: Iterable[Candidate], floor: Metrics | None) -> Candidate:
        return choose(candidates, floor)

    def corpus_of(self, candidate: Candidate) -> Corpus:
        return self.corpus

    def validated(self, candidate: Candidate, *, per_learner: bool = True) -> Candidate:
        """The candidate with its validation metrics, if there is a validation part."""
        if (task := self.splits.validation) is None:
            return candidate
        sides = scoring.sides(task, task.rows, self.embed(candidate, task.rows))
        metrics = scoring.score(*sides, per_learner=per_learner, **self._options)
        return dataclasses.replace(candidate, validation=metrics)

    def test(
        self, candidate: Candidate, *, per_learner: bool = True
    ) -> tuple[Metrics, tuple[Embeddings, Embeddings | None]]:
        """The test metrics, and the headline protocol's queries and gallery."""
        tests, rows = self.splits.tests, self.splits.test_rows
        found = self.embed(candidate, rows)
        metrics = scoring.score_tests(tests, rows, found, per_learner=per_learner, **self._options)
        return metrics, scoring.sides(next(iter(tests.values()))[0], rows, found)

    def embed(self, candidate: Candidate, rows: np.ndarray) -> Embeddings:
        model = candidate.model
        features = self.corpus_of(candidate).features(model, rows)
        vectors = model.vectors(features)
        if candidate.step and not (np.isfinite(features).all() and np.isfinite(vectors).all()):
            raise diverged(candidate.step)
        records = self.splits.records.take(rows)
        return Embeddings.of(records, vectors, group_sizes=model.group_sizes)

    @property
    def _options(self) -> dict[str, Any]:
        return {"ks": self.corpus.dataset.ks, "share": mesh.host_share(), "gather": mesh.gather}
