"""A run's folder: which config it belongs to, and its metrics log."""

import importlib.metadata
import json
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from etils import epath

from bier_jax import __version__, files
from bier_jax.config import flatten, recorded_settings
from bier_jax.errors import UserError, check_format_version
from bier_jax.runs.lock import exclusive as exclusive

FORMAT_VERSION = 1
# The run's length, the intervals, the device layout and where the same data lies.
MAY_CHANGE = {
    *("train.steps", "train.log_every", "train.validate_every", "train.checkpoint_every"),
    *("cpu_advice", "train.shard_parameters", "model.remat", "data.store", "data.root"),
}
_OUTPUTS = (
    *("model", "checkpoints", "results.json", "metrics.jsonl"),
    *("embeddings.npz", "gallery.npz", "report.html"),
)
_LIBRARIES = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy", "pillow")


def resolve(folder: files.PathLike) -> epath.Path:
    return epath.Path(folder if "://" in str(folder) else Path(folder).expanduser().resolve())


def read_record(folder: epath.Path, settings: Mapping[str, Any]) -> dict[str, Any] | None:
    """The folder's `config.json`, if it has one and it belongs to these settings."""
    path = folder / "config.json"
    if not path.exists():
        for name in _OUTPUTS:
            if (folder / name).exists():
                raise UserError(f"A run would overwrite {folder / name}. Choose another --workdir.")
        return None
    try:
        record = files.read_json(path)
        version, _ = record["format_version"], record["data_id"]
    except (ValueError, KeyError, TypeError):
        raise UserError(f"{path} is not a run's config. Choose another --workdir.") from None
    check_format_version(version, FORMAT_VERSION, path)
    saved = any(step.name.isdigit() for step in folder.glob("checkpoints/*"))
    if not saved and not (folder / "results.json").exists():
        return None  # That run failed before it had anything to lose, so its mend is welcome.
    before, now = json.loads(json.dumps([recorded_settings(record), flatten(settings)]))
    differing = [
        f"{key} (was {before.get(key)!r}, now {now.get(key)!r})"
        for key in sorted((before.keys() | now.keys()) - MAY_CHANGE)
        if before.get(key) != now.get(key)
    ]
    if differing:
        raise UserError(
            f"{folder} holds a run with another config: {', '.join(differing)}. "
            "Choose another --workdir."
        )
    return record


def write_record(folder: epath.Path, settings: Mapping[str, Any], facts: Mapping[str, Any]) -> None:
    versions = {name: importlib.metadata.version(name) for name in _LIBRARIES}
    record = {
        "format_version": FORMAT_VERSION,
        "config": settings,
        **facts,
        "versions": {"bier_jax": __version__, **versions},
    }
    files.write_json(folder / "config.json", record)


def _import_tensorboard() -> Any:
    """tensorboardX would spend seconds importing any PyTorch it finds, for a type annotation."""
    modules: dict[str, Any] = sys.modules
    hidden = modules.setdefault("torch", None) is None
    try:
        return importlib.import_module("tensorboardX")
    finally:
        if hidden:
            del modules["torch"]


class MetricsLog:
    """`metrics.jsonl`, and the same curves for TensorBoard, from `first_step` on."""

    def __init__(self, folder: epath.Path, first_step: int) -> None:
        self._path = folder / "metrics.jsonl"
        text = self._path.read_text() if self._path.exists() else ""
        # Lines past the checkpoint will be computed again, and a kill can cut the last one.
        whole = [line for line in text.splitlines(keepends=True) if line.endswith("\n")]
        self._lines = [line for line in whole if json.loads(line)["step"] < first_step]
        self._written = 0
        self._board = _import_tensorboard().SummaryWriter(
            os.fspath(folder / "tensorboard"), purge_step=first_step
        )
        self.flush()

    def write(self, row: Mapping[str, Any]) -> None:
        self._lines.append(json.dumps(row) + "\n")
        for key, value in row.items():
            if isinstance(value, float):
                self._board.add_scalar(key, value, row["step"])
        if "://" not in str(self._path):  # A bucket's files cannot be appended to.
            with self._path.open("a") as log:
                log.write(self._lines[-1])
            self._written = len(self._lines)

    def flush(self) -> None:
        if self._written != len(self._lines) or not self._lines:
            with files.atomic(self._path) as partial:
                partial.write_text("".join(self._lines))
            self._written = len(self._lines)

    def close(self) -> None:
        self.flush()
        self._board.close()
