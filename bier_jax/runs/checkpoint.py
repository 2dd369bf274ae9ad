"""Asynchronous, atomic checkpoints with Orbax."""

import contextlib
import logging
from collections.abc import Iterator
from typing import Any

import orbax.checkpoint as ocp
from etils import epath

from bier_jax import mesh
from bier_jax.errors import UserError, check_format_version
from bier_jax.training.step import all_finite

FORMAT_VERSION = 1
logger = logging.getLogger(__name__)


class Checkpoints:
    """The two newest states of one fit: a tree of arrays, and JSON notes on its progress."""

    def __init__(self, folder: epath.Path) -> None:
        self._folder = folder
        options = ocp.CheckpointManagerOptions(max_to_keep=2, cleanup_tmp_directories=True)
        self._manager = ocp.CheckpointManager(folder, options=options)

    def save(self, step: int, arrays: Any, notes: dict[str, Any]) -> None:
        """Returns once the arrays are copied. The previous checkpoint stays until this is whole."""
        items = ocp.args.Composite(
            arrays=ocp.args.StandardSave(arrays),
            notes=ocp.args.JsonSave({"format_version": FORMAT_VERSION, **notes}),
        )
        with self._explaining_failure():
            self._manager.save(step, args=items, force=True)

    def restore(self, like: Any) -> tuple[int, Any, dict[str, Any]] | None:
        """The newest sound checkpoint as (step, arrays, notes), sharded as `like` says."""
        damaged: list[int] = []
        for step in sorted(self._manager.all_steps(), reverse=True):
            try:
                found = self._read(step, like)
            except UserError:
                raise
            except Exception as error:  # Orbax and TensorStore share no narrower type.
                cause = str(error).partition("\n")[0][:200]
                logger.warning("The checkpoint of step %d is damaged: %s", step, cause)
                found = None
            if not mesh.on_any_host(found is None):
                assert found is not None
                for newer in damaged:
                    self._manager.delete(newer)
                logger.info("Continuing from the checkpoint of step %d.", step)
                return step, *found
            damaged.append(step)
        if damaged:
            raise UserError(
                f"No checkpoint in {self._folder} can be read. Restore that folder from a "
                "backup, or delete it to train from the start."
            )
        return None

    def close(self) -> None:
        with self._explaining_failure():
            self._manager.wait_until_finished()
            self._manager.close()

    def _read(self, step: int, like: Any) -> tuple[Any, dict[str, Any]]:
        wanted = ocp.args.Composite(notes=ocp.args.JsonRestore())
        notes = self._manager.restore(step, args=wanted).notes
        check_format_version(notes.pop("format_version"), FORMAT_VERSION, self._folder / str(step))
        wanted = ocp.args.Composite(arrays=ocp.args.StandardRestore(like))
        arrays = self._manager.restore(step, args=wanted).arrays
        if not all_finite(arrays):
            raise ValueError("it holds values that are not finite")
        return arrays, notes

    @contextlib.contextmanager
    def _explaining_failure(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:  # TensorStore reports I/O faults as ValueError.
            cause = "the disk is full" if "No space left" in str(error) else str(error)[:300]
            raise UserError(
                f"Could not write a checkpoint to {self._folder}: {cause}. Earlier checkpoints "
                "are unharmed; mend that and start the run again."
            ) from error
