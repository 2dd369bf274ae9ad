"""What a fit writes as it goes, so that a killed run continues: checkpoints and the log."""

from typing import Any

import jax
from etils import epath

from bier_jax.runs.checkpoint import Checkpoints
from bier_jax.runs.run_folder import MetricsLog
from bier_jax.training.fit import Fit
from bier_jax.training.selection import Progress, Selection
from bier_jax.training.step import weights_of
from bier_jax.training.whitening import Start


class Journal:
    """One fit's share of a run folder. In the log its steps count on from `offset`."""

    def __init__(self, folder: epath.Path, phase: str = "select", offset: int = 0) -> None:
        self._folder, self._phase, self._offset = folder, phase, offset
        subfolder = "checkpoints" if phase == "select" else f"checkpoints/{phase}-{offset}"
        if phase != "select" and jax.process_index() == 0:
            for earlier in folder.glob(f"checkpoints/{phase}-*"):  # From before an extension.
                if earlier != folder / subfolder:
                    earlier.rmtree()
        self._checkpoints = Checkpoints(folder / subfolder)
        self._log: MetricsLog | None = None
        # Lines from here on, if an earlier process wrote any, are about to be computed again.
        self._first_new_step = offset + 1 if offset else 0

    def restore(self, fit: Fit, floor: dict[str, Any] | None) -> Progress | None:
        """Where the fit stood at its newest sound checkpoint. Sets `fit.start` too."""
        state, start = fit.state_like(), fit.devices.shapes(fit.start._asdict())
        found = self._checkpoints.restore(
            {"state": state, "start": start, "best": weights_of(state)}
        )
        if found is None:
            return None
        step, arrays, notes = found
        self._first_new_step = self._offset + step + 1
        fit.start = Start(**fit.devices.to_host(arrays["start"]))
        best = fit.devices.to_host(arrays["best"])
        selection = Selection(best, floor, **notes["best"])
        return Progress(step, arrays["state"], selection, notes["shrinkage"])

    def save(self, fit: Fit, progress: Progress) -> None:
        if self._log:
            self._log.flush()
        selection = progress.selection
        arrays = fit.devices.place({"start": fit.start._asdict(), "best": selection.weights})
        best = {key: getattr(selection, key) for key in ("step", "metrics", "schedule")}
        self._checkpoints.save(
            progress.step,
            {"state": progress.state, **arrays},
            {"best": best, "shrinkage": progress.shrinkage},
        )

    def write(self, step: int, row: dict[str, Any]) -> None:
        if jax.process_index():
            return
        self._log = self._log or MetricsLog(self._folder, self._first_new_step)
        self._log.write({"step": self._offset + step, "phase": self._phase, **row})

    def close(self) -> None:
        try:
            self._checkpoints.close()
        finally:
            if self._log:
                self._log.close()
