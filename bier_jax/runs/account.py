"""What a run says of its model and its data, besides the test's figures."""

from typing import Any

import numpy as np

from bier_jax.audit.findings import examine
from bier_jax.metrics.intervals import estimate
from bier_jax.metrics.retrieval import each_query
from bier_jax.runs.folder import Record, Sides
from bier_jax.training.judge import Candidate, Judge


def account(chosen: Candidate, sides: Sides, judge: Judge, record: Record) -> dict[str, Any]:
    """What was kept, and what it is measured against. `sides` are the scored model's."""
    told: dict[str, Any] = {
        "kept": "backbone" if chosen.step is None else "trained",
        "best_step": chosen.step,
        "steps": record.steps,
        "extended_from": list(record.extended_from),
        "shrinkage": chosen.shrinkage,
        "whitened_again": chosen.whitened_again,
        "data": judge.corpus.dataset.notes | judge.splits.notes,
    }
    if judge.splits.tests:
        told["untrained"], untrained_sides = judge.test(judge.backbone, per_learner=False)
        if record.scouting:
            told["gain"] = _gains(sides, untrained_sides)
    if record.scouting:  # Its validation holds out more than the split's.
        labels = judge.splits.records.labels[judge.training_rows]
        told["first_fit"] = {"images": len(labels), "classes": len(np.unique(labels))}
    if chosen.validation:
        for key, candidate in {
            "validation": chosen,
            "untrained_validation": judge.backbone,
        }.items():
            told[key] = {k: v for k, v in (candidate.validation or {}).items() if k != "merits"}
    return told


def _gains(sides: Any, untrained: Any) -> dict[str, dict[str, float | None]]:
    after, before = each_query(*sides), each_query(*untrained)
    gains = {key: estimate(after[key] - before[key]) for key in after}
    return {
        key: {"mean": mean, "interval": interval if np.isfinite(interval) else None}
        for key, (mean, interval) in gains.items()
    }


def audit(chosen: Candidate, judge: Judge) -> dict[str, Any]:
    """Findings in all the data. A head, and any refit, would have learnt the wrong labels too."""
    splits, rows = judge.splits, judge.splits.everything
    parts = np.select(
        [np.isin(rows, splits.train), np.isin(rows, splits.before_test)],
        ["train", "validation"],
        default="test",
    )
    features = judge.corpus_of(chosen).features(chosen.model, rows)
    return examine(judge.corpus.dataset.records.take(rows), features, parts)
