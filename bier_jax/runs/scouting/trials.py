"""What all trials share: a config's open keys, its data, and the reasons found so far."""

import contextlib
import dataclasses
import functools
import logging
from typing import NamedTuple

import numpy as np
from ml_collections import ConfigDict

from bier_jax import mesh
from bier_jax.config import Settings, open_keys, with_changes, with_suggestions
from bier_jax.data.decode import upright_size
from bier_jax.data.folds import Fold, make_folds, sample
from bier_jax.metrics.embeddings import Embeddings
from bier_jax.metrics.retrieval import each_query
from bier_jax.runs.data import RunData
from bier_jax.runs.plan import Plan, make_plan
from bier_jax.runs.scouting.effort import Effort
from bier_jax.training.cautious import CautiousJudge
from bier_jax.training.corpus import Corpus

logger = logging.getLogger(__name__)


class Shape(NamedTuple):
    """Medians over some photos."""

    aspect: float  # Height over width.
    elongation: float  # The longer side over the shorter.
    side: float  # Of a square of the same area.


@dataclasses.dataclass(frozen=True, eq=False)
class Trials:
    """A *view* is the settings that decide what a frozen backbone makes of a photo."""

    config: ConfigDict
    data: RunData
    effort: Effort
    reasons: list[str] = dataclasses.field(default_factory=list)

    def may_choose(self, *keys: str) -> bool:
        return open_keys(self.config).issuperset(keys)

    def tell(self, reason: str) -> None:
        logger.info("%s", reason)
        self.reasons.append(reason)

    def plan(self, settings: Settings) -> Plan:
        return make_plan(with_suggestions(self.config, settings), mesh.Devices.first())

    def frozen(self, view: Settings) -> Corpus:
        config = with_changes(with_suggestions(self.config, view), {"model.frozen": True})
        return self.data.corpus(make_plan(config, mesh.Devices.first()))

    def sample(self, count: int) -> np.ndarray:
        return sample(self.data.splits.records, self.data.splits.before_test, count)

    def features(self, view: Settings, count: int) -> np.ndarray:
        corpus = self.frozen(view)
        return corpus.features(corpus.untrained, self.sample(count))

    def ranking(self, view: Settings, count: int) -> np.ndarray:
        """The AP@R of each photo of a sample among the others, under the backbone alone."""
        records = self.data.splits.records.take(self.sample(count))
        return each_query(Embeddings.of(records, self.features(view, count)))["map@r"]

    def folds(self, most: int) -> list[Fold]:
        return make_folds(self.data.splits, most=most, seed=self.config.data.split_seed)

    def judge(self, corpus: Corpus, *, floor: Settings, fold: Fold | None) -> CautiousJudge:
        width = self.config.model.width
        return CautiousJudge(corpus, self.data.splits, self.frozen(floor), fold=fold, width=width)

    @functools.cached_property
    def shape(self) -> Shape:
        records, sizes = self.data.dataset.records, []
        for row in self.sample(self.effort.samples[0]).tolist():
            with contextlib.suppress(Exception):  # A header that only decoding can mend.
                sizes.append(upright_size(records.read(row), records.box(row)))
        heights, widths = np.log(sizes or [(1, 1)]).T
        logs = [heights - widths, abs(heights - widths), (heights + widths) / 2]
        return Shape(*np.exp(np.median(logs, axis=1)).tolist())

    @property
    def photos(self) -> int:
        return len(self.data.splits.everything)
