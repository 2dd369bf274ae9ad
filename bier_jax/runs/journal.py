"""What a fit writes as it goes, so that a killed run continues: checkpoints and the log."""

import contextlib
import dataclasses
import functools
import importlib
import json
import logging
import os
import sys
from typing import Any

import jax

from bier_jax import files
from bier_jax.core.whitening import Start
from bier_jax.runs.folder import RunFolder
from bier_jax.training.candidates import Journal, Progress
from bier_jax.training.fit import Fit
from bier_jax.training.step import weights_of

logger = logging.getLogger(__name__)


class FolderJournal(Journal):
    """One fit's share of a run folder. A refit's steps count on from the run's length, `after`."""

    def __init__(self, folder: RunFolder, after: int = 0) -> None:
        self._folder, self._after = folder, after
        self._opened = contextlib.ExitStack()
        # Rows from here on, if an earlier process wrote any, are about to be computed again.
        self._first_new_step = after + 1 if after else 0

    @functools.cached_property
    def _checkpoints(self) -> Any:
        from bier_jax.runs.checkpoint import Checkpoints  # Orbax loads while the step compiles.

        place = self._folder.checkpoints
        if self._after:
            place /= f"refit-{self._after}"
            for earlier in place.parent.glob("refit-*") if jax.process_index() == 0 else ():
                if earlier != place:  # From before an extension.
                    earlier.rmtree()
        return self._opened.enter_context(contextlib.closing(Checkpoints(place)))

    @functools.cached_property
    def _log(self) -> "_MetricsLog | None":
        if jax.process_index():
            return None
        log = _MetricsLog(self._folder, self._first_new_step)
        return self._opened.enter_context(contextlib.closing(log))

    def restore(self, fit: Fit) -> Progress | None:
        devices, state = fit.recipe.trainer.devices, fit.state_like
        start = devices.shapes(fit.recipe.starts.like(fit.part)._asdict())
        found = self._checkpoints.restore(
            {"state": state, "start": start, "best": weights_of(state)}
        )
        if found is None:
            return None
        step, arrays, notes = found
        self._first_new_step = self._after + step + 1
        start, weights = devices.to_host((Start(**arrays["start"]), arrays["best"]))
        kept = notes["best"]
        best = fit.candidate(start, weights, step=kept["step"], shrinkage=notes["shrinkage"])
        best = dataclasses.replace(best, schedule=kept["schedule"], validation=kept["metrics"])
        return Progress(step, arrays["state"], start, best)

    def save(self, fit: Fit, progress: Progress) -> None:
        if self._log:
            self._log.flush()
        best, devices = progress.best, fit.recipe.trainer.devices
        arrays = devices.place({"start": progress.start._asdict(), "best": best.weights})
        kept = {"step": best.step, "metrics": best.validation, "schedule": best.schedule}
        notes = {"best": kept, "shrinkage": best.shrinkage}
        self._checkpoints.save(progress.step, {"state": progress.state, **arrays}, notes)

    def write(self, step: int, row: dict[str, Any], status: str = "") -> None:
        if self._log:
            phase = "refit" if self._after else "select"
            self._log.write({"step": self._after + step, "phase": phase, **row})
        if status:
            shown = (f"{key} {value:.4g}" for key, value in row.items() if isinstance(value, float))
            logger.info("%s: %s", status, ", ".join(shown))

    def close(self) -> None:
        self._opened.close()


class _MetricsLog:
    """`metrics.jsonl`, and the same curves for TensorBoard, from `first_step` on."""

    def __init__(self, folder: RunFolder, first_step: int) -> None:
        self._path = folder.log
        self._lines = [
            json.dumps(row) + "\n" for row in folder.history() if row["step"] < first_step
        ]
        self._appends = not files.is_remote(self._path)  # A bucket's files cannot be appended to.
        board = os.fspath(folder.path / "tensorboard")
        self._board = _import_tensorboard().SummaryWriter(board, purge_step=first_step)
        self._rewrite()

    def write(self, row: dict[str, Any]) -> None:
        self._lines.append(json.dumps(row) + "\n")
        for key, value in row.items():
            if isinstance(value, float):
                self._board.add_scalar(key, value, row["step"])
        if self._appends:
            with self._path.open("a") as log:
                log.write(self._lines[-1])

    def flush(self) -> None:
        if not self._appends:
            self._rewrite()

    def close(self) -> None:
        self.flush()
        self._board.close()

    def _rewrite(self) -> None:
        with files.atomic(self._path) as partial:
            partial.write_text("".join(self._lines))


def _import_tensorboard() -> Any:
    """tensorboardX would spend seconds importing any PyTorch it finds, for a type annotation."""
    modules: dict[str, Any] = sys.modules
    hidden = modules.setdefault("torch", None) is None
    try:
        return importlib.import_module("tensorboardX")
    finally:
        if hidden:
            del modules["torch"]
