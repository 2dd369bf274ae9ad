"""The training loop. The host sends indices, and waits for the devices only for a snapshot."""

import contextlib
import time
from collections.abc import Generator
from typing import NamedTuple

import jax
import numpy as np
from tqdm import tqdm

from bier_jax import mesh
from bier_jax.core.whitening import Start
from bier_jax.training.fit import Fit
from bier_jax.training.judge import diverged
from bier_jax.training.step import State
from bier_jax.training.stopping import deferred_signals

_SECONDS_BETWEEN_AUTOMATIC_CHECKPOINTS = 60


class Snapshot(NamedTuple):
    """A finite state, and what is due at its step. The next step reuses the state's memory."""

    step: int
    state: State
    terms: dict[str, float]
    time_left: str  # Empty where a progress bar shows it.
    log: bool
    validate: bool
    save: bool


def snapshots(
    fit: Fit, start: Start, state: State, steps: range
) -> Generator[Snapshot, None, None]:
    """Takes `steps`. After a stop signal it yields one to save, and raises KeyboardInterrupt."""
    if not steps:  # There is no need to wait for the programs.
        return
    trainer, intervals, last = fit.recipe.trainer, fit.recipe.intervals, steps.stop
    log_every = intervals.log or int(np.clip(fit.schedule // 50, 1, 100))
    validate_every = intervals.validate or max(1, fit.schedule // 10)
    save_every = intervals.checkpoint or int(np.clip(fit.schedule // 4, 1, 2000))
    step_once, all_finite = (program.result() for program in fit.compile())
    constants = trainer.devices.place(fit.recipe.constants(start, fit.schedule))
    batches = trainer.source.batches(fit.part, fit.sampler, start=start, steps=steps)
    alone, on_cpu = jax.process_count() == 1, mesh.on_cpu()
    timed_from = saved_at = time.perf_counter()
    step = timed_step = steps.start
    with (
        deferred_signals() as stop_asked,
        contextlib.closing(batches),
        tqdm(total=last, initial=step, desc="Training", unit="step", disable=None) as bar,
    ):
        for step, batch in enumerate(batches, steps.start + 1):
            state, terms = step_once(state, constants, batch)
            bar.update()
            if on_cpu:  # The host is the device: running ahead would only delay a stop.
                terms["loss"].block_until_ready()
            log, validate, save = (
                step % every == 0 or step == last
                for every in (log_every, validate_every, save_every)
            )
            if save and not intervals.checkpoint and step < last:
                at_risk = time.perf_counter() - saved_at
                save = mesh.on_any_host(at_risk > _SECONDS_BETWEEN_AUTOMATIC_CHECKPOINTS)
            if not (log or validate or save or (alone and stop_asked.is_set())):
                continue
            row = {name: float(value) for name, value in jax.device_get(terms).items()}
            pace = (time.perf_counter() - timed_from) / (step - timed_step)
            row["images_per_second"] = fit.sampler.batch_size / pace
            stopping = mesh.on_any_host(stop_asked.is_set())
            save |= stopping
            if state.diverged_at or ((validate or save) and not all_finite(state)):
                raise diverged(int(state.diverged_at) or step)
            bar.set_postfix(loss=row["loss"], refresh=False)
            left = tqdm.format_interval(pace * (last - step)) if bar.disable else ""
            yield Snapshot(step, state, row, time_left=left, log=log, validate=validate, save=save)
            if stopping:
                break
            timed_from, timed_step = time.perf_counter(), step
            saved_at = timed_from if save else saved_at
    if mesh.on_any_host(stop_asked.is_set()):
        raise KeyboardInterrupt(f"Stopped at step {step}.")
