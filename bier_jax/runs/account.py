"""What a run says of its model and its data, besides the test's figures."""

import itertools
from typing import Any, NamedTuple

import numpy as np

from bier_jax.audit.findings import examine
from bier_jax.data.folds import sample
from bier_jax.metrics.intervals import estimate
from bier_jax.metrics.neighbours import nearest
from bier_jax.metrics.retrieval import each_query
from bier_jax.model.model import Strangers
from bier_jax.runs.folder import Record, Sides
from bier_jax.training.judge import Candidate, Judge

_SAMPLED = 2048


class Seen(NamedTuple):
    """Sorted rows of the data, with their features under the first fit."""

    rows: np.ndarray
    features: np.ndarray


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


def look_over(chosen: Candidate, judge: Judge, rows: np.ndarray) -> Seen:
    return Seen(rows, judge.corpus_of(chosen).features(chosen.model, rows))


def strangers(chosen: Candidate, judge: Judge, seen: Seen | None) -> Strangers | None:
    """What `identify` cannot learn from a gallery of the very classes that a model has learnt.

    It takes all the data if that has been `seen` already, and otherwise a sample.
    """
    records, rows = judge.splits.records, judge.splits.everything
    rows = rows[~np.isin(records.labels[rows], records.labels[judge.training_rows])]
    if chosen.step is None or not len(rows):
        return None
    rows = np.sort(sample(records, rows, _SAMPLED))
    seen = seen or look_over(
        chosen, judge, np.union1d(rows, sample(records, judge.training_rows, _SAMPLED))
    )
    vectors = chosen.model.vectors(seen.features)
    new, fitted = (vectors[np.isin(seen.rows, side)] for side in (rows, judge.training_rows))
    widths = itertools.accumulate(chosen.model.group_sizes)
    scores = np.hstack([nearest(new[:, :width], fitted[:, :width], 1)[0] for width in widths])
    classes = np.unique(records.labels[rows], return_inverse=True)[1]
    is_tuned = chosen.model.variables is not judge.corpus.untrained.variables
    searched = np.array([len(fitted)])
    return Strangers(scores, classes.astype(np.int32), searched, is_tuned=np.array([is_tuned]))


def audit(judge: Judge, seen: Seen) -> dict[str, Any]:
    """Findings in all the data. A head, and any refit, would have learnt the wrong labels too."""
    splits, rows = judge.splits, seen.rows
    parts = np.select(
        [np.isin(rows, splits.train), np.isin(rows, splits.before_test)],
        ["train", "validation"],
        default="test",
    )
    return examine(judge.corpus.dataset.records.take(rows), seen.features, parts)
