"""Asynchronous, atomic checkpoints with Orbax."""

import contextlib
import logging
import re
import time
import uuid
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax
import orbax.checkpoint as ocp
from etils import epath

from bier_jax import files, mesh
from bier_jax.errors import UserError, causes, check_format_version, status_code
from bier_jax.training.step import all_finite
from bier_jax.training.stopping import deferred_signals

FORMAT_VERSION = 1
RETRY_SECONDS = (1.0, 4.0)
_DAMAGE_CODES = ("DATA_LOSS", "NOT_FOUND", "OUT_OF_RANGE", "FAILED_PRECONDITION")
T = TypeVar("T")
logger = logging.getLogger(__name__)


class _Damaged(Exception):
    """The stored bytes are wrong or missing, so reading them again cannot help."""


class Checkpoints:
    """The two newest states of one fit: a tree of arrays, and JSON notes on its progress."""

    def __init__(self, folder: epath.Path) -> None:
        self._folder = folder
        self._manager: ocp.CheckpointManager | None = None

    def save(self, step: int, arrays: Any, notes: dict[str, Any]) -> None:
        """Returns once the arrays are copied. The previous checkpoint stays until this is whole."""
        items = ocp.args.Composite(
            arrays=ocp.args.StandardSave(arrays),
            notes=ocp.args.JsonSave({"format_version": FORMAT_VERSION, **notes}),
        )
        with self._explaining_failure():
            if self._manager is None:  # Only now, so that it counts no damaged one among the two.
                logging.getLogger("absl").addFilter(_is_no_traceback)
                options = ocp.CheckpointManagerOptions(max_to_keep=2, cleanup_tmp_directories=True)
                self._manager = ocp.CheckpointManager(self._folder, options=options)
            self._manager.save(step, args=items, force=True)

    def restore(self, like: Any) -> tuple[int, Any, dict[str, Any]] | None:
        """The newest sound checkpoint as (step, arrays, notes), sharded as `like` says."""
        with mesh.failing_together():
            steps = sorted(self._patiently(self._steps), reverse=True)
        for step in steps:
            if found := self._read_if_sound(step, like):
                self._set_aside([newer for newer in steps if newer > step])
                logger.info("Continuing from the checkpoint of step %d.", step)
                return step, *found
        if steps:
            raise UserError(
                f"No checkpoint in {self._folder} can be read. Restore that folder from a "
                "backup, or delete it to train from the start."
            )
        return None

    def close(self) -> None:
        """Waits for the write in progress. A stop signal waits for it too."""
        if self._manager is None:
            return
        try:
            with deferred_signals() as stop_asked, self._explaining_failure():
                self._manager.close()
        finally:
            logging.getLogger("absl").removeFilter(_is_no_traceback)
        if stop_asked.is_set():
            raise KeyboardInterrupt

    def _steps(self) -> list[int]:
        found = self._folder.iterdir() if self._folder.exists() else ()
        numbered = (path for path in found if path.name.isdecimal())
        return [int(path.name) for path in numbered if ocp.utils.is_checkpoint_finalized(path)]

    def _read_if_sound(self, step: int, like: Any) -> tuple[Any, dict[str, Any]] | None:
        found, damage = None, "another host found it so"
        with mesh.failing_together():
            try:
                found = self._patiently(lambda: _read(self._folder / str(step), like))
            except _Damaged as error:
                damage = str(error)
        if not mesh.on_any_host(found is None):
            assert found is not None
            if all_finite(found[0]):
                return found
            damage = "it holds values that are not finite"
        logger.warning("The checkpoint of step %d is damaged: %s", step, damage)
        return None

    def _patiently(self, read: Callable[[], T]) -> T:
        waits = list(RETRY_SECONDS)
        while True:
            try:
                return read()
            except (UserError, _Damaged):
                raise
            except Exception as error:  # Orbax and TensorStore share no narrower type.
                failure = f"Could not read the checkpoints in {self._folder}: {_summary(error)}."
                if not waits:
                    raise UserError(f"{failure} They are unharmed.") from error
                logger.warning("%s Trying again.", failure)
                time.sleep(waits.pop(0))

    def _set_aside(self, steps: list[int]) -> None:
        with mesh.failing_together():
            for step in steps if jax.process_index() == 0 else ():
                aside = self._folder / f"damaged-{step}-{uuid.uuid4().hex[:8]}"
                (self._folder / str(step)).rename(aside)
                logger.warning("It is kept as %s.", aside)

    @contextlib.contextmanager
    def _explaining_failure(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:  # TensorStore reports I/O faults as ValueError.
            cause = "the disk is full" if "No space left" in str(error) else _summary(error)
            raise UserError(
                f"Could not write a checkpoint to {self._folder}: {cause}. Earlier checkpoints "
                "are unharmed; mend that and start the run again."
            ) from error


def _read(path: epath.Path, like: Any) -> tuple[Any, dict[str, Any]]:
    """Reads without the manager, which would leave the other hosts waiting if one failed."""
    try:
        notes = files.read_json(path / "notes/metadata")
        check_format_version(notes.pop("format_version"), FORMAT_VERSION, path)
        with contextlib.closing(ocp.StandardCheckpointHandler()) as handler:
            return handler.restore(path / "arrays", args=ocp.args.StandardRestore(like)), notes
    except Exception as error:
        if _is_damage(causes(error)[-1]):
            raise _Damaged(_summary(error)) from error
        raise


def _is_damage(error: BaseException) -> bool:
    """Whether the stored bytes are at fault, and not the network, a permission or the memory."""
    if not isinstance(error, FileNotFoundError | ValueError | KeyError):
        return False
    refused_by_system = re.search(r"os_error_code='(?!2')", str(error))  # 2 is a missing file.
    return not refused_by_system and status_code(error) in (None, *_DAMAGE_CODES)


def _summary(error: BaseException) -> str:
    """The first cause, without TensorStore's paths and details."""
    root = causes(error)[-1]
    line = re.split(r"\n| \[\w[\w ]*=", str(root))[0]
    return re.sub(r' "[^"]*"', "", line)[:300] or type(root).__name__


def _is_no_traceback(record: logging.LogRecord) -> bool:
    """Orbax's threads each log a failed write, which `save` or `close` then raises."""
    return not record.exc_info
