"""The models that a recipe makes of a part of the data, and the choice among them."""

import contextlib
import dataclasses
import logging
from typing import Any, NamedTuple

from bier_jax import mesh
from bier_jax.core.whitening import Start
from bier_jax.metrics.scoring import Metrics
from bier_jax.training import heads
from bier_jax.training.corpus import Part
from bier_jax.training.fit import Fit, Recipe
from bier_jax.training.judge import Candidate, Judge, choose
from bier_jax.training.loop import Snapshot, snapshots
from bier_jax.training.step import State

logger = logging.getLogger(__name__)

_LOGGED_METRICS = ("recall@1", "map@r", "learner_recall@1", "learner_correlation")


class Best(NamedTuple):
    """The snapshot that is kept so far. `step` is None until one has been validated."""

    weights: dict[str, Any]
    step: int | None
    schedule: int
    validation: Metrics | None


class Progress(NamedTuple):
    """Everything that a fit needs in order to go on."""

    step: int
    state: State
    start: Start
    shrinkage: float | None
    best: Best


class Journal:
    """Where a fit leaves its progress and its log. This one keeps neither."""

    def restore(self, fit: Fit) -> Progress | None:
        return None

    def save(self, fit: Fit, progress: Progress) -> None: ...

    def write(self, step: int, row: dict[str, Any], status: str = "") -> None: ...

    def close(self) -> None: ...


def select(fit: Fit, judge: Judge, journal: Journal) -> Candidate:
    """The best on validation of the backbone, its trained snapshots and a last closed form."""
    recipe, part = fit.recipe, fit.part
    if not fit.schedule:
        return judge.backbone
    fit.compile()
    floor = judge.backbone.validation if recipe.fall_back else None
    validating = judge if judge.splits.validation else None
    trained = _train(fit, journal, last=fit.schedule, judge=validating, floor=floor)
    candidates = [judge.backbone, trained] if floor else [trained]
    if recipe.last_head:
        candidates.append(judge.validated(_whitened_again(trained, recipe, part)))
    chosen = choose(candidates, floor)
    if chosen.step is None:
        logger.warning(
            "No trained model validates above the backbone's own features: keeping those."
        )
    else:
        head = "whitened again" if chosen.whitened_again else "as trained"
        logger.info("Keeping the model of step %d, with its head %s.", chosen.step, head)
    return chosen


def refit(chosen: Candidate, recipe: Recipe, part: Part | None, journal: Journal) -> Candidate:
    """`chosen` made again in the same way, from the larger `part` if there is one."""
    if chosen.step is None or part is None:
        return chosen
    logger.info("Fitting again on %d images, up to step %d.", len(part.rows), chosen.step)
    shrinkages = () if chosen.shrinkage is None else (chosen.shrinkage,)
    starts = dataclasses.replace(recipe.starts, shrinkages=shrinkages)
    fit = Fit(dataclasses.replace(recipe, starts=starts), part, chosen.schedule)
    fit.compile()
    trained = _train(fit, journal, last=chosen.step)
    if chosen.whitened_again:
        trained = _whitened_again(trained, recipe, part)
    return dataclasses.replace(chosen, model=trained.model)


def _whitened_again(trained: Candidate, recipe: Recipe, part: Part) -> Candidate:
    head, shrinkage = recipe.last_head, trained.shrinkage
    assert head and shrinkage
    model = heads.whitened_again(trained.model, head, part, shrinkage=shrinkage)
    return dataclasses.replace(trained, model=model, whitened_again=True, validation=None)


def _train(
    fit: Fit,
    journal: Journal,
    *,
    last: int,
    judge: Judge | None = None,
    floor: Metrics | None = None,
) -> Candidate:
    """The snapshot up to step `last` that validates best; with no judge, the last."""

    def considered(progress: Progress, row: dict[str, Any]) -> Progress:
        """Validates the state, and adds its figures to the log's `row`."""
        if judge is None:
            return progress
        weights = fit.weights(progress.state)
        candidate = Candidate(fit.model(progress.start, weights), progress.step)
        metrics = judge.validated(candidate).validation or {}
        row |= {f"validation/{key}": metrics[key] for key in _LOGGED_METRICS}
        new, best = Best(weights, progress.step, fit.schedule, metrics), progress.best
        return progress._replace(best=new if best.step is None else choose([best, new], floor))

    fit.sampler.log_adaptation()
    with contextlib.closing(journal):
        if (progress := journal.restore(fit)) is None:
            row: dict[str, Any] = {}
            progress = considered(_begin(fit, judge), row)
            if row:
                journal.write(0, row, f"Step 0/{last}")
        taken = snapshots(fit, progress.start, progress.state, range(progress.step, last))
        with contextlib.closing(taken):
            for snapshot in taken:
                progress, row = (
                    progress._replace(step=snapshot.step, state=snapshot.state),
                    snapshot.terms,
                )
                if snapshot.validate:
                    progress = considered(progress, row)
                if snapshot.log or "validation/map@r" in row:
                    journal.write(snapshot.step, row, _status(snapshot, last))
                if snapshot.save:
                    journal.save(fit, progress)
    best = progress.best
    if best.step is None:
        best = Best(fit.weights(progress.state), last, fit.schedule, None)
    return Candidate(
        fit.model(progress.start, best.weights),
        best.step,
        schedule=best.schedule,
        shrinkage=progress.shrinkage,
        validation=best.validation,
    )


def _status(snapshot: Snapshot, last: int) -> str:
    """How a row starts on the terminal. Under a progress bar, only validations are shown."""
    if snapshot.time_left:
        return f"Step {snapshot.step}/{last}, {snapshot.time_left} left"
    return f"Step {snapshot.step}/{last}" if snapshot.validate else ""


class _Tried(NamedTuple):
    start: Start
    shrinkage: float | None
    validation: Metrics | None


def _begin(fit: Fit, judge: Judge | None) -> Progress:
    """Step 0, from the shrinkage that validates best, or else from the middle one."""
    starts, part = fit.recipe.starts, fit.part
    options = starts.shrinkages or (None,)
    judge = judge if len(options) > 1 else None

    def tried(shrinkage: float | None) -> _Tried:
        start = starts.at(part, shrinkage)
        if judge is None:
            return _Tried(start, shrinkage, None)
        model = starts.head.model(part, part.corpus.untrained.variables, start.head())
        validated = judge.validated(Candidate(model), per_learner=False)
        return _Tried(start, shrinkage, validated.validation)

    start, shrinkage, _ = choose(map(tried, options if judge else [options[len(options) // 2]]))
    if judge:
        logger.info("Whitening validates best with a shrinkage of %g.", shrinkage)
    start = mesh.from_first_host(starts.decorrelate(part, start) if starts.decorrelate else start)
    state = fit.initial_state(start)
    return Progress(0, state, start, shrinkage, Best(fit.weights(state), None, 0, None))
