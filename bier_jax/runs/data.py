"""A run's data: read and split once, and opened under each backbone that the run tries."""

import functools

from bier_jax.data.records import Dataset
from bier_jax.data.splits import Splits, unsplit
from bier_jax.errors import TooLittleData
from bier_jax.runs.plan import CorpusPlan, Plan
from bier_jax.training.corpus import Corpus


class RunData:
    """With `may_be_tiny`, data that is too small to split is taken whole, with no test."""

    def __init__(self, plan: Plan, *, may_be_tiny: bool) -> None:
        self._plan, self._may_be_tiny = plan, may_be_tiny
        self._corpora: dict[CorpusPlan, Corpus] = {}

    @functools.cached_property
    def dataset(self) -> Dataset:
        return self._plan.corpus.data.read()

    def corpus(self, plan: Plan) -> Corpus:
        if plan.corpus not in self._corpora:
            self._corpora[plan.corpus] = plan.corpus.open(self.dataset)
        return self._corpora[plan.corpus]

    @functools.cached_property
    def splits(self) -> Splits:
        survey = (next(iter(self._corpora.values()), None) or self.corpus(self._plan)).survey
        try:
            return self._plan.split.apply(self.dataset, survey)
        except TooLittleData:
            if not self._may_be_tiny:
                raise
            return unsplit(self.dataset, survey)
