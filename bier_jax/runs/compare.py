"""Fair comparisons: the same tuning budget, the same seeds, and the test classes scored once."""

import functools
import json
import logging
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from etils import epath
from ml_collections import ConfigDict

from bier_jax import __version__, files, mesh
from bier_jax.config import SETTINGS, open_keys, settings_of, validated, with_changes
from bier_jax.errors import Diverged, UserError
from bier_jax.metrics.intervals import estimate
from bier_jax.metrics.scoring import Metrics
from bier_jax.model.model import digest
from bier_jax.runs import lock
from bier_jax.runs.inputs import SplitRule
from bier_jax.runs.pipeline import refit_part
from bier_jax.runs.plan import CorpusPlan, Plan, make_plan
from bier_jax.runs.variants import Changes, combinations
from bier_jax.training.candidates import Journal, refit, select
from bier_jax.training.corpus import Corpus, Part
from bier_jax.training.fit import Fit
from bier_jax.training.judge import Judge

logger = logging.getLogger(__name__)

_COMPARED = ("recall@1", "map@r")


class _Trials:
    """Runs configs, and keeps each result in a file so that a comparison resumes."""

    def __init__(self, folder: epath.Path) -> None:
        self._folder, self._devices = folder / "trials", mesh.Devices.first()
        # Neighbouring trials mostly share their features, their split and its whitening.
        self._corpus = functools.lru_cache(maxsize=1)(CorpusPlan.open)
        self._parts = functools.lru_cache(maxsize=1)(_parts)

    def plan(self, config: ConfigDict) -> Plan:
        plan = make_plan(validated(config), self._devices)
        if config.effort != "none" and "effort" not in open_keys(config):
            raise UserError("A comparison runs its variants as they are written: leave effort out.")
        if plan.refit == "all":
            raise UserError("A comparison cannot fit on the test classes: unset train.refit=all.")
        return plan

    def result(self, config: ConfigDict, part: str) -> Metrics:
        """The metrics on `part`, which is "validation" or "test"."""
        plan = self.plan(config)
        corpus = self._corpus(plan.corpus)
        judge, training, larger = self._parts(corpus, plan.split, plan.refit)
        settings = {key: value for key, value in config.to_dict().items() if key != "cpu_advice"}
        inputs = [settings, corpus.survey.content_id, corpus.identity, __version__]
        path = self._folder / f"{digest((), json.dumps(inputs, sort_keys=True))}.json"
        stored = files.read_json(path) if path.exists() else {"config": settings}
        if part not in stored:
            if part == "validation" and judge.splits.validation is None:
                raise UserError("Tuning needs validation classes: raise data.validation_share.")
            fit = Fit(plan.recipe, training, plan.run_length(len(training.rows)))
            chosen = select(fit, judge, Journal())
            if chosen.validation:
                stored["validation"] = chosen.validation | {"best_step": chosen.step}
            if part == "test":
                stored["test"], _ = judge.test(refit(chosen, plan.recipe, larger, Journal()))
            files.write_json(path, stored)
        return stored[part]


def _parts(corpus: Corpus, rule: SplitRule, scope: str) -> tuple[Judge, Part, Part | None]:
    judge = Judge(corpus, rule.apply(corpus.dataset, corpus.survey))
    return judge, Part(corpus, judge.training_rows), refit_part(scope, judge)


def compare(
    base: ConfigDict,
    variants: Mapping[str, Changes],
    folder: epath.Path,
    *,
    tuning: Mapping[str, Sequence[Any]],
    seeds: int,
    folds: int,
    score_test: bool,
) -> list[dict[str, Any]]:
    """One row for each variant. Differences are from the first, paired by seed."""
    if min(seeds, folds) < 1:
        raise UserError("A comparison needs at least one seed and one fold.")
    trials, points = _Trials(folder), combinations(tuning)
    # A variant's own settings come last, so that it can pin a key that the others tune.
    candidates = {
        name: [with_changes(base, point | changes) for point in points]
        for name, changes in variants.items()
    }
    every = [config for configs in candidates.values() for config in configs]
    for name, configs in candidates.items():
        configs[:] = [with_changes(c, _for_others_only(c, every) | variants[name]) for c in configs]
        for config in configs:
            trials.plan(config)
    rows: list[dict[str, Any]] = []
    with lock.exclusive(folder):
        for name, configs in candidates.items():
            logger.info("Variant %d of %d: %s", len(rows) + 1, len(candidates), name)
            scores = [_tuning_score(trials, c, folds) for c in configs] if len(configs) > 1 else [0]
            best = int(np.argmax(scores))
            results = [
                trials.result(
                    with_changes(configs[best], {"seed": base.seed + seed}),
                    "test" if score_test else "validation",
                )
                for seed in range(seeds)
            ]
            tuned = {key: value for key, value in points[best].items() if key not in variants[name]}
            row = summarise(results, rows[0] if rows else None)
            tried = [point | {"map@r": score} for point, score in zip(points, scores, strict=True)]
            rows.append({"name": name, **row, "tuned": tuned, "tuning": tried if tuning else []})
        files.write_json(folder / "comparison.json", rows)
    return rows


def _for_others_only(config: ConfigDict, every: Sequence[ConfigDict]) -> Changes:
    """Unsets the shared settings that apply to some of the variants, and not to this one."""
    own = settings_of(config)
    return {
        key: setting.idle
        for key, setting in SETTINGS.items()
        if setting.unmet(own) and not all(setting.unmet(settings_of(other)) for other in every)
    }


def _tuning_score(trials: _Trials, config: ConfigDict, folds: int) -> float:
    draws = (config.data.split_seed + fold for fold in range(folds))
    try:
        results = [
            trials.result(with_changes(config, {"data.split_seed": draw}), "validation")
            for draw in draws
        ]
    except Diverged as error:
        logger.warning("A tuning trial is scored 0. %s", error)
        return 0.0
    return float(np.mean([result["map@r"] for result in results]))


def _over_seeds(values: Sequence[float]) -> dict[str, Any]:
    mean, interval = estimate(values)
    return {"mean": mean, "interval": interval if len(values) > 1 else None, "values": list(values)}


def differences(row: dict[str, Any], reference: dict[str, Any]) -> dict[str, Any]:
    """`row` less `reference`, paired by seed."""
    return {
        key: _over_seeds(np.subtract(row[key]["values"], reference[key]["values"]).tolist())
        for key in _COMPARED
    }


def summarise(results: Sequence[Metrics], reference: dict[str, Any] | None) -> dict[str, Any]:
    """One variant's row from its seeds' results, with their differences from a `reference` row."""
    row: dict[str, Any] = {
        key: _over_seeds([result[key] for result in results]) for key in _COMPARED
    }
    row["difference"] = differences(row, reference) if reference else {}
    # A seed that fell back to the backbone's own features has no learners.
    ensembles = [result for result in results if result.get("learner_correlation") is not None]
    for key, without in (("learner_recall@1", []), ("learner_correlation", None)):
        row[key] = np.mean([e[key] for e in ensembles], axis=0).tolist() if ensembles else without
    return row
