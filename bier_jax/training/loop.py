"""The training loop. The host sends indices, and waits for the devices only when it logs."""

import contextlib
import logging
import time
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np
from tqdm import tqdm

from bier_jax import mesh
from bier_jax.config import may_whiten_again
from bier_jax.errors import Diverged
from bier_jax.metrics.scoring import Metrics
from bier_jax.model.model import Model
from bier_jax.training.fit import Fit
from bier_jax.training.selection import Progress, Selection
from bier_jax.training.stopping import deferred_signals

if TYPE_CHECKING:  # Orbax is slow to import, and a fit without a journal does not need it.
    from bier_jax.runs.journal import Journal

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_AUTOMATIC_CHECKPOINTS = 60
_LOGGED_METRICS = ("recall@1", "map@r", "learner_recall@1", "learner_correlation")


class Fitted(NamedTuple):
    """The model that is kept. `step` is None if it is the untrained backbone."""

    model: Model
    step: int | None
    validation: Metrics | None
    shrinkage: float | None
    schedule: int = 0  # The length of the schedule that `step` was a part of.
    whitened_again: bool = False


def run(fit: Fit, journal: "Journal | None" = None, *, like: Fitted | None = None) -> Fitted:
    """Trains, and keeps the best model on validation; or repeats the choices that `like` made."""
    problem = fit.problem
    fit.sampler.log_adaptation()
    validates = like is None and problem.splits.validation is not None
    floor = problem.untrained_validation if validates and fit.config.train.fall_back else None
    last = fit.steps if like is None else like.step or 0
    progress = journal.restore(fit, floor) if journal else None
    if progress is None:
        state, shrinkage = fit.begin(like.shrinkage if like else None)
        progress = Progress(0, state, Selection(fit.weights(state), floor), shrinkage)
        if validates:
            _record(journal, 0, last, _validate(fit, progress))
    if progress.step < last:
        _train(fit, progress, last, validates, journal)
    best = progress.selection
    if not validates:
        fitted = Fitted(
            fit.model(fit.weights(progress.state)), last, None, progress.shrinkage, last
        )
        again = like.whitened_again if like else may_whiten_again(fit.config)
        return _whitened_again(fit, fitted) if again else fitted
    if best.step is None:
        logger.warning(
            "No trained model validates as well as the backbone's own features: keeping those."
        )
        return Fitted(problem.untrained, None, floor, None)
    logger.info("Keeping the model of step %d, the best on validation.", best.step)
    fitted = Fitted(
        fit.model(best.weights), best.step, best.metrics, progress.shrinkage, best.schedule
    )
    if not may_whiten_again(fit.config):
        return fitted
    whitened = _whitened_again(fit, fitted)
    metrics = problem.validate(whitened.model, per_learner=True)
    better = best.prefers(metrics)
    logger.info(
        "Whitened again, it validates at recall@1 %.4g and map@r %.4g: keeping the %s head.",
        *(metrics["recall@1"], metrics["map@r"], "whitened" if better else "trained"),
    )
    return whitened._replace(validation=metrics) if better else fitted


def _whitened_again(fit: Fit, fitted: Fitted) -> Fitted:
    assert fitted.shrinkage is not None
    model = fit.whitened_again(fitted.model.variables, fitted.shrinkage)
    return fitted._replace(model=model, whitened_again=True)


def _train(
    fit: Fit, progress: Progress, last: int, validates: bool, journal: "Journal | None"
) -> None:
    settings = fit.config.train
    log_every = settings.log_every or int(np.clip(fit.steps // 50, 1, 100))
    validate_every = settings.validate_every or max(1, fit.steps // 10)
    checkpoint_every = settings.checkpoint_every or int(np.clip(fit.steps // 4, 1, 2000))
    step_once, constants = fit.compiled_step.result(), fit.constants()
    alone, on_cpu = jax.process_count() == 1, mesh.on_cpu()
    timed_from, timed_step = time.perf_counter(), progress.step
    saved_at = timed_from
    with (
        deferred_signals() as stop_asked,
        contextlib.closing(fit.batches(progress.step, last)) as batches,
        tqdm(total=last, initial=progress.step, desc="Training", unit="step", disable=None) as bar,
    ):
        for batch in batches:
            progress.state, terms = step_once(progress.state, constants, batch)
            progress.step += 1
            bar.update()
            if on_cpu:  # The host is the device: running ahead would only delay a stop.
                terms["loss"].block_until_ready()
            log_due, validation_due, checkpoint_due = (
                progress.step % interval == 0 or progress.step == last
                for interval in (log_every, validate_every, checkpoint_every)
            )
            validation_due &= validates
            checkpoint_due &= journal is not None
            if checkpoint_due and not settings.checkpoint_every and progress.step < last:
                at_risk = time.perf_counter() - saved_at
                checkpoint_due = mesh.on_any_host(at_risk > _SECONDS_BETWEEN_AUTOMATIC_CHECKPOINTS)
            if not (log_due or validation_due or checkpoint_due or (alone and stop_asked.is_set())):
                continue
            row = {name: float(value) for name, value in jax.device_get(terms).items()}
            pace = (time.perf_counter() - timed_from) / (progress.step - timed_step)
            row["images_per_second"] = fit.sampler.batch_size / pace
            stopping = mesh.on_any_host(stop_asked.is_set())
            _check_finite(fit, progress, weights_too=validation_due or checkpoint_due or stopping)
            if validation_due:
                row |= _validate(fit, progress)
            if log_due or validation_due:
                _record(journal, progress.step, last, row, pace if bar.disable else None)
                bar.set_postfix(loss=row["loss"], refresh=False)
            if journal and (checkpoint_due or stopping):
                journal.save(fit, progress)
                saved_at = time.perf_counter()
            if stopping:
                break
            timed_from, timed_step = time.perf_counter(), progress.step
    if mesh.on_any_host(stop_asked.is_set()):
        raise KeyboardInterrupt(f"Stopped at step {progress.step}.")


def _check_finite(fit: Fit, progress: Progress, weights_too: bool) -> None:
    state = progress.state
    diverged_at = int(state.diverged_at)
    if diverged_at or (weights_too and not fit.compiled_check.result()(state)):
        raise Diverged(
            f"The loss or the weights stopped being finite at step {diverged_at or progress.step}. "
            "Any earlier checkpoint is kept. Lower the learning rates, in a new --workdir."
        )


def _validate(fit: Fit, progress: Progress) -> dict[str, Any]:
    weights = fit.weights(progress.state)
    metrics = fit.problem.validate(fit.model(weights), per_learner=True)
    progress.selection.consider(progress.step, fit.steps, weights, metrics)
    return {f"validation/{key}": metrics[key] for key in _LOGGED_METRICS}


def _record(
    journal: "Journal | None", step: int, last: int, row: dict[str, Any], pace: float | None = None
) -> None:
    """Writes a row. With `pace`, the seconds per step, a log line stands in for the bar."""
    if journal is None:
        return
    journal.write(step, row)
    shown = {key: value for key, value in row.items() if isinstance(value, float)}
    text = ", ".join(f"{key} {value:.4g}" for key, value in shown.items())
    if pace is not None:
        logger.info(
            "Step %d/%d, %s left: %s", step, last, tqdm.format_interval(pace * (last - step)), text
        )
    elif "validation/map@r" in row:
        logger.info("Step %d/%d: %s", step, last, text)
