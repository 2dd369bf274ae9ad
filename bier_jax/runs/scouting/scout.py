"""The order of the trials, and what a run keeps of them."""

import logging

from ml_collections import ConfigDict

from bier_jax import mesh
from bier_jax.config import Settings, reads_vectors, validated, with_changes, with_suggestions
from bier_jax.data.records import Role
from bier_jax.runs import forecast
from bier_jax.runs.data import RunData
from bier_jax.runs.folder import Scouting
from bier_jax.runs.plan import make_plan
from bier_jax.runs.scouting import head, views
from bier_jax.runs.scouting.effort import Tuning, effort_named
from bier_jax.runs.scouting.trials import Trials
from bier_jax.runs.scouting.tuning import choose_tuning, trained_images
from bier_jax.training.cautious import CautiousJudge

logger = logging.getLogger(__name__)

_SECONDS_BESIDES_THE_BACKBONE = 30


def scout(config: ConfigDict, data: RunData) -> tuple[ConfigDict, Scouting]:
    """The config with its open keys settled. No test image has a say."""
    trials, tuning = Trials(config, data, effort_named(config.effort)), None
    view: Settings = {}
    if not reads_vectors(config.data.root):
        tuning = _tuning(trials)
        _announce_duration(trials, tuning)
        view = views.choose_view(trials)
    choices, most = view | {"train.steps": 0}, head.VALIDATED
    if config.train.steps == 0:
        trials.tell("Nothing is trained, since train.steps is 0.")
    elif not trials.folds(most):
        trials.tell("There is too little data to learn from, and to tell whether that helps.")
    elif tuning and (tuned := choose_tuning(trials, view, tuning)):
        choices, most = tuned, tuning.validated
    else:
        choices = view | head.choose_head(trials, view)
    # A test part that the user has named is theirs to score on later.
    names_test = data.dataset.records.has(Role.TEST | Role.VALIDATION).any()
    choices["train.refit"] = "training" if names_test else "all"
    floor = _spelt_out(trials, view)
    return validated(with_suggestions(config, choices)), Scouting(floor, most, trials.reasons)


def judge_after(scouting: Scouting, config: ConfigDict, data: RunData) -> CautiousJudge:
    """The judge of a run with the settled `config`."""
    trials = Trials(with_changes(config, scouting.floor), data, effort_named(config.effort))
    corpus, folds = (
        data.corpus(make_plan(config, mesh.Devices.first())),
        trials.folds(scouting.validated),
    )
    return trials.judge(corpus, floor={}, fold=folds[0] if folds else None)


def _spelt_out(trials: Trials, view: Settings) -> Settings:
    """The view with every key that a tuned model's settings may differ in."""
    if reads_vectors(trials.config.data.root):
        return {}
    config, extractor = (
        with_suggestions(trials.config, view),
        trials.frozen(view).untrained.extractor,
    )
    model = {f"model.{key}": config.model[key] for key in ("backbone", "pooling", "flip_average")}
    return model | {f"image.{key}": value for key, value in extractor.preprocessing.items()}


def _tuning(trials: Trials) -> Tuning | None:
    if not trials.config.model.frozen:
        return trials.effort.tuning or effort_named("normal").tuning
    is_open = trials.may_choose("model.frozen") and trials.config.train.steps != 0
    return trials.effort.tuning if is_open else None


def _announce_duration(trials: Trials, tuning: Tuning | None) -> None:
    """Counts in passes of one image through the config's backbone."""
    each, effort = forecast.seconds_per_image(trials.frozen(views.USUAL)), trials.effort
    photos, costs = trials.photos, [1, *views.rivals(trials).values()]
    tried = min(photos, effort.samples[0]) * (sum(costs) + 4 * effort.tries_costly_views)

    def lasting(passes: float) -> str:
        return forecast.in_words(_SECONDS_BESIDES_THE_BACKBONE + each * (tried + passes))

    message = " to ".join(dict.fromkeys(lasting(photos * cost) for cost in (1, max(costs))))
    if tuning:
        cost = tuning.scale**2 if tuning.scale and trials.may_choose(*views.SIDES) else max(costs)
        images = trained_images(trials, tuning)
        tuned = cost * (3 * (tuning.trial + images) + 4 * photos)
        message += f", or {lasting(tuned + min(photos, 5 * tuning.validated))} if fine-tuning pays"
    logger.warning("With effort=%s, expect this to take %s.", trials.config.effort, message)
