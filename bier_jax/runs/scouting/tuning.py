"""Chooses whether to fine-tune, by a short trial, and how."""

import dataclasses
import logging

import numpy as np

from bier_jax import mesh
from bier_jax.config import Settings
from bier_jax.core.similarity import l2_normalize
from bier_jax.data.folds import sample
from bier_jax.metrics.intervals import Estimate, estimate
from bier_jax.runs.scouting import head, views
from bier_jax.runs.scouting.effort import Tuning
from bier_jax.runs.scouting.trials import Trials
from bier_jax.training.candidates import Journal, best_snapshot
from bier_jax.training.cautious import gain
from bier_jax.training.corpus import Part
from bier_jax.training.fit import Fit

logger = logging.getLogger(__name__)

_RECIPE: Settings = head.GENTLE._replace(shrinkage=0.4).settings | {
    "model.frozen": False,
    "augment.min_area": 0.7,
    "augment.lighting": 1.0,
    "head.dropout": 0.0,
    "head.whiten_again": True,
    "loss.name": "supervised_contrastive",
    "optimizer.learning_rate": 5e-5,
    "optimizer.head_learning_rate": 1e-4,
    "optimizer.warmup_share": 0.25,
}
# Adam's first steps knock a transformer over unless the rate rises for a dozen of them.
_TRIAL_WARMUP_SHARE = 0.5
# The most of a backbone's errors that tuning on a user's folder can be hoped to remove.
_REACH = 0.4
_NEGLIGIBLE_SHARE = 0.2
_FIRST_FIT_SHARE = 0.3
_VALIDATIONS = 3


def choose_tuning(trials: Trials, view: Settings, tuning: Tuning) -> Settings | None:
    """The settings for fine-tuning, if that is asked for or promises to beat the frozen `view`."""
    is_asked_for, count = not trials.config.model.frozen, trials.effort.samples[0]
    tuned = view
    if tuning.scale:
        small = views.whole_photo(trials, views.USUAL, scale=tuning.scale)
        start, rival = (estimate(trials.ranking(v, count)).mean for v in (small, view))
        if start + _REACH * (1 - start) > rival:
            tuned = small
        elif not is_asked_for:
            trials.tell(
                "Fine-tuning was not tried: at a size that suits a CPU, it starts too far behind."
            )
            return None
    batch = _batch_size(trials, tuning)
    settings = _recipe(trials, tuned) | {"train.batch_size": batch}
    if not (is_asked_for or _trial_gains(trials, settings, view, tuning)):
        return None
    steps = -(-round(_FIRST_FIT_SHARE * tuning.images(trials.photos)) // (batch * _VALIDATIONS))
    lengths = {"train.steps": steps * _VALIDATIONS, "train.refit_further": 1 / _FIRST_FIT_SHARE - 1}
    if trials.may_choose("train.steps"):
        lengths["train.validate_every"] = steps
    return settings | lengths


def trained_images(trials: Trials, tuning: Tuning) -> float:
    """Over both fits."""
    if (steps := trials.config.train.steps) > 0:
        return steps * _batch_size(trials, tuning) / _FIRST_FIT_SHARE
    return tuning.images(trials.photos)


def _recipe(trials: Trials, view: Settings) -> Settings:
    settings, model = view | _RECIPE | _mirror_settings(trials, view), trials.config.model
    if views.backbone_of(trials, view).family == "vit":
        settings["model.tune_from"] = 1  # Its patch embedding bears only a far lower rate.
    if model.learners == 2 and trials.may_choose("model.group_sizes"):
        # The leading axes fit the training classes, so they get only the first learner's share.
        leading = -(-model.width // 16)
        settings["head.again_group_sizes"] = (leading, model.width - leading)
    return settings


def _batch_size(trials: Trials, tuning: Tuning) -> int:
    if not trials.may_choose("train.batch_size"):
        return trials.config.train.batch_size
    devices = mesh.Devices.first().count
    return -(-max(tuning.batch, 4 * trials.config.train.per_class) // devices) * devices


def _mirror_settings(trials: Trials, view: Settings) -> Settings:
    """A mirror image is the same thing if what mirroring changes says little of a photo's class.

    Taking it for the same in error costs more than the opposite, so that must be shown.
    """
    if not trials.may_choose("augment.flip", "model.flip_average"):
        return {}
    count = trials.effort.samples[0]
    plain, unchanged = (
        trials.features(view | {"model.flip_average": flag}, count) for flag in (False, True)
    )
    labels = trials.data.splits.records.labels[trials.sample(count)]
    changed, whole = _agreement(plain - unchanged, labels), _agreement(unchanged, labels)
    is_same = changed.high < _NEGLIGIBLE_SHARE * whole.mean
    logger.info("A mirror image %s as the same thing.", "counts" if is_same else "does not count")
    return {"augment.flip": is_same}


def _agreement(features: np.ndarray, labels: np.ndarray) -> Estimate:
    """The mean cosine within each class, once strong directions such as the pose are damped."""
    centred = np.asarray(l2_normalize(features - features.mean(0)))
    axes, spreads, _ = np.linalg.svd(centred, full_matrices=False)
    damped = axes * spreads / np.sqrt(spreads**2 + np.mean(spreads**2) + 1e-12)
    vectors = np.asarray(l2_normalize(damped))
    cosines = vectors @ vectors.T
    np.fill_diagonal(cosines, np.nan)
    members = [labels == label for label in np.unique(labels)]
    within = [np.nanmean(cosines[np.ix_(own, own)]) for own in members if own.sum() > 1]
    return estimate(np.subtract(within, np.nanmean(cosines)))


def _trial_gains(trials: Trials, settings: Settings, view: Settings, tuning: Tuning) -> bool:
    """Whether the trial's gain, had once more, would pass a head on the frozen `view`."""
    plan = trials.plan(settings | {"optimizer.warmup_share": _TRIAL_WARMUP_SHARE})
    fold = trials.folds(tuning.validated)[0]
    corpus, steps = trials.data.corpus(plan), -(-tuning.trial // plan.recipe.batch_size)
    judge = trials.judge(corpus, floor=view, fold=fold)
    logger.info("Trying %d steps of fine-tuning.", steps)
    intervals = dataclasses.replace(plan.recipe.intervals, validate=steps, log=steps)
    rows = np.union1d(fold.gallery, sample(judge.splits.records, fold.fitted, tuning.trial))
    fit = Fit(dataclasses.replace(plan.recipe, intervals=intervals), Part(corpus, rows), steps)
    fit.compile()
    candidates = (
        best_snapshot(fit, Journal(), last=0),
        best_snapshot(fit, Journal(), last=steps),
        head.GENTLE.candidate(plan.recipe.starts.head, Part(judge.floor, fold.gallery)),
    )
    start, end, rival = (judge.validated(c, per_learner=False).validation for c in candidates)
    assert start and end and rival
    found = gain(end, over=start)
    pays = found.low > 0 and gain(end, over=rival).mean + found.mean > 0
    trials.tell(
        f"Fine-tuning {'pays' if pays else 'does not pay'}: {steps} steps took the validation "
        f"MAP@R from {start['map@r']:.1%} to {end['map@r']:.1%}, and a frozen backbone's head has "
        f"{rival['map@r']:.1%}."
    )
    return pays
