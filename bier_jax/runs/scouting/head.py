"""Chooses the closed-form head by cross-validation, and says whether it beats the backbone."""

import dataclasses
import functools
import statistics
from typing import NamedTuple

from bier_jax import mesh
from bier_jax.config import Settings
from bier_jax.metrics import open_set
from bier_jax.metrics.scoring import Metrics
from bier_jax.runs.scouting.trials import Trials
from bier_jax.training.cautious import CautiousJudge, gain, is_harmless
from bier_jax.training.corpus import Part
from bier_jax.training.heads import Head
from bier_jax.training.judge import Candidate

# From near the backbone to far from it.
_SHRINKAGES = (0.9, 0.6, 0.25, 0.03)
# Centring helps ranking, but where classes overlap it makes unknown ones look known.
_CENTRINGS = (0.7, 1.0, 0.0)
VALIDATED = 1024


class Whitening(NamedTuple):
    shrinkage: float
    centring: float

    @property
    def settings(self) -> Settings:
        return {"head.shrinkages": (self.shrinkage,), "head.centring": self.centring}

    def candidate(self, head: Head, part: Part) -> Candidate:
        head = dataclasses.replace(head, centring=self.centring)
        arrays = mesh.from_first_host(head.whitened(part.statistics, self.shrinkage).head())
        return Candidate(head.model(part, part.corpus.untrained.variables, arrays))


GENTLE = Whitening(_SHRINKAGES[1], _CENTRINGS[0])


def choose_head(trials: Trials, view: Settings) -> Settings:
    given, corpus = trials.config.head, trials.frozen(view)
    shrinkages = _SHRINKAGES if trials.may_choose("head.shrinkages") else given.shrinkages
    centrings = _CENTRINGS if trials.may_choose("head.centring") else (given.centring,)
    if not shrinkages:
        return {}
    head = trials.plan(view).recipe.starts.head
    judges = [trials.judge(corpus, floor=view, fold=fold) for fold in trials.folds(VALIDATED)]
    parts = {judge: Part(corpus, judge.training_rows) for judge in judges}

    @functools.cache
    def validated(option: Whitening | None) -> Metrics:
        def candidate(judge: CautiousJudge) -> Candidate:
            return option.candidate(head, parts[judge]) if option else Candidate(corpus.untrained)

        return open_set.summary([judge.scores(candidate(judge)) for judge in judges])

    def merit(option: Whitening) -> tuple[bool, float]:
        return is_harmless(validated(option), floor), statistics.fmean(validated(option)["merits"])

    floor, best = validated(None), Whitening(shrinkages[0], centrings[0])
    for shrinkage in shrinkages[1:]:
        if merit(further := best._replace(shrinkage=shrinkage)) < merit(best):
            break
        best = further
    others = [best._replace(centring=centring) for centring in centrings]
    best = max([*others, Whitening(shrinkages[0], centrings[-1])], key=merit)

    found = validated(best)
    figures = ", ".join(
        f"{name} {found[key]:.1%} against {floor[key]:.1%}"
        for key, name in open_set.NAMES.items()
        if key in floor
    )
    if is_harmless(found, floor) and gain(found, over=floor).low > 0:
        trials.tell(f"A head beats the backbone alone over {len(judges)} folds: {figures}.")
        # One fold must not overturn all of them.
        return best.settings | {"train.fall_back": False}
    flaw = "gains no more than the noise" if is_harmless(found, floor) else "loses on some figure"
    trials.tell(f"The backbone alone is kept, since the best head {flaw}: {figures}.")
    return best.settings | {"train.steps": 0}
