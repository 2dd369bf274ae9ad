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
from bier_jax.training.loop import snapshots
from bier_jax.training.step import State

logger = logging.getLogger(__name__)

_LOGGED_METRICS = ("recall@1", "map@r", "learner_recall@1", "learner_correlation")


class Progress(NamedTuple):
    """Everything that a fit needs in order to go on."""

    step: int
    state: State
    start: Start
    best: Candidate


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
    if not (fit.schedule and judge.can_train):
        return judge.fallback()
    fit.compile()
    floor = judge.backbone.validation if recipe.fall_back else None
    validating = judge if judge.splits.validation else None
    trained = best_snapshot(fit, journal, last=fit.schedule, judge=validating, floor=floor)
    candidates = [judge.backbone, trained] if floor else [trained]
    if recipe.last_head:
        candidates.append(judge.validated(_whitened_again(trained, recipe, part)))
    chosen = judge.choose(candidates, floor)
    if chosen.step is None:
        logger.warning(
            "No trained model validates above the backbone's own features: keeping those."
        )
        return judge.fallback()
    head = "whitened again" if chosen.whitened_again else "as trained"
    logger.info("Keeping the model of step %d, with its head %s.", chosen.step, head)
    return chosen


def refit(chosen: Candidate, recipe: Recipe, part: Part | None, journal: Journal) -> Candidate:
    """`chosen` made again in the same way, or trained further, on a larger `part` if any."""
    if chosen.step is None or part is None:
        return chosen
    further = round(recipe.refit_further * chosen.step)
    last = further or chosen.step
    how = "Training further" if further else "Fitting again"
    logger.info("%s on %d images, up to step %d.", how, len(part.rows), last)
    shrinkages = () if chosen.shrinkage is None else (chosen.shrinkage,)
    starts = dataclasses.replace(recipe.starts, shrinkages=shrinkages)
    fit = Fit(dataclasses.replace(recipe, starts=starts), part, further or chosen.schedule)
    if last:
        fit.compile()
    trained = best_snapshot(fit, journal, last=last, after=chosen if further else None)
    if chosen.whitened_again:
        trained = _whitened_again(trained, recipe, part)
    return dataclasses.replace(chosen, model=trained.model)


def _whitened_again(trained: Candidate, recipe: Recipe, part: Part) -> Candidate:
    head, shrinkage = recipe.last_head, trained.shrinkage
    assert head and shrinkage
    model = heads.whitened_again(trained.model, head, part, shrinkage=shrinkage)
    return dataclasses.replace(trained, model=model, whitened_again=True, validation=None)


def best_snapshot(
    fit: Fit,
    journal: Journal,
    *,
    last: int,
    judge: Judge | None = None,
    floor: Metrics | None = None,
    after: Candidate | None = None,
) -> Candidate:
    """The snapshot up to step `last` that validates best; with no judge, the last.

    Training goes on from the weights of `after`, if that is given.
    """

    def current(progress: Progress) -> Candidate:
        weights, shrinkage = fit.weights(progress.state), progress.best.shrinkage
        return fit.candidate(progress.start, weights, step=progress.step, shrinkage=shrinkage)

    def considered(progress: Progress, judge: Judge) -> tuple[Progress, dict[str, Any]]:
        """Validates the state, and gives its figures for the log."""
        new = judge.validated(current(progress))
        assert new.validation
        figures = {f"validation/{key}": new.validation[key] for key in _LOGGED_METRICS}
        best = judge.choose([progress.best, new], floor) if progress.best.validation else new
        return progress._replace(best=best), figures

    fit.sampler.log_adaptation()
    with contextlib.closing(journal):
        if (progress := journal.restore(fit)) is None:
            progress = _go_on(fit, after) if after else _begin(fit, judge)
            if judge:
                progress, figures = considered(progress, judge)
                journal.write(0, figures, f"Step 0/{last}")
        taken = snapshots(fit, progress.start, progress.state, range(progress.step, last))
        with contextlib.closing(taken):
            for snapshot in taken:
                progress, figures = progress._replace(step=snapshot.step, state=snapshot.state), {}
                if judge and snapshot.validate:
                    progress, figures = considered(progress, judge)
                if snapshot.log or figures:
                    # Under a progress bar, the terminal shows only validations.
                    left = snapshot.time_left and f", {snapshot.time_left} left"
                    status = f"Step {snapshot.step}/{last}{left}" if left or figures else ""
                    journal.write(snapshot.step, snapshot.terms | figures, status)
                if snapshot.save:
                    journal.save(fit, progress)
    return progress.best if progress.best.validation else current(progress)


def _go_on(fit: Fit, earlier: Candidate) -> Progress:
    assert earlier.start
    state = fit.initial_state(earlier.start, earlier.weights)
    return Progress(0, state, earlier.start, dataclasses.replace(earlier, validation=None))


def _begin(fit: Fit, judge: Judge | None) -> Progress:
    """Step 0, from the shrinkage that validates best, or else from the middle one."""
    starts, part = fit.recipe.starts, fit.part
    options = starts.shrinkages or (None,)
    shrinkage = options[len(options) // 2]
    made = {option: starts.at(part, option) for option in (options if judge else [shrinkage])}

    def untrained(option: float | None) -> Candidate:
        model = starts.head.model(part, part.corpus.untrained.variables, made[option].head())
        return Candidate(model, shrinkage=option)

    if judge and len(made) > 1:
        shrinkage = choose(judge.validated(untrained(s), per_learner=False) for s in made).shrinkage
        logger.info("Whitening validates best with a shrinkage of %g.", shrinkage)
    start = made[shrinkage]
    start = mesh.from_first_host(starts.decorrelate(part, start) if starts.decorrelate else start)
    state = fit.initial_state(start)
    first = fit.candidate(start, fit.weights(state), step=0, shrinkage=shrinkage)
    return Progress(0, state, start, first)
