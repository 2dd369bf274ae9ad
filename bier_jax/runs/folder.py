"""The only reader and writer of a run folder's record, log and results."""

import dataclasses
import importlib.metadata
import json
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from etils import epath

from bier_jax import __version__, files
from bier_jax.config import AUTO, DEFAULTS, POOLINGS, SETTINGS, Settings, flatten, nested
from bier_jax.errors import UserError, check_format_version
from bier_jax.metrics.embeddings import Embeddings, load_embeddings, save_embeddings

Sides = tuple[Embeddings | None, Embeddings | None]  # A test's queries, and any gallery.

FORMAT_VERSION = 2
# The run's length, the intervals, the device layout and where the same data lies.
_MAY_CHANGE = {
    *("train.steps", "train.log_every", "train.validate_every", "train.checkpoint_every"),
    *("cpu_advice", "train.shard_parameters", "model.remat", "data.store", "data.root"),
}
_SIDES = ("embeddings.npz", "gallery.npz")
_FINDINGS = ("findings.json", "suspects.csv")
_OUTPUTS = ("model", "checkpoints", "results.json", "metrics.jsonl", "report.html", *_SIDES)
_ALWAYS_RECORDED = {"format_version", "config", "data_id", "weights_id", "steps"}
_LIBRARIES = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy", "pillow")
_LEFT_OPEN_SINCE_VERSION_1 = (*POOLINGS, "head.again_group_sizes", "effort")
_IMAGE_DEFAULTS_OF_VERSION_1 = {"image.resize": 256, "image.size": 224, "image.fit": "crop"}


@dataclasses.dataclass(frozen=True)
class Scouting:
    """What the trials of a run with an `effort` found, besides its settings."""

    floor: Settings  # Those of the backbone to beat, which a tuned model's may differ from.
    validated: int  # The most images in the gallery of validation, and of its new classes.
    reasons: list[str]


@dataclasses.dataclass(frozen=True)
class Record:
    """`config.json`: what a run was asked for, and what it was given."""

    settings: Settings
    automatic: Sequence[str]  # The keys whose values the run chose.
    data_id: str
    weights_id: str  # Empty if they were random. Version 1 has a local file's SHA-256, or none.
    probe: list[float]
    steps: int
    extended_from: Sequence[int] = ()  # Its lengths before it was given more steps.
    versions: Mapping[str, str] = dataclasses.field(default_factory=dict)
    scouting: Scouting | None = None

    @property
    def config(self) -> dict[str, Any]:
        return nested(self.settings)

    def choices(self, settings: Settings, open_keys: Collection[str]) -> Settings:
        """What the run chose, of the keys that `settings` still leave to it."""
        unset = {key for key, value in settings.items() if value in (AUTO, (AUTO,), ())}
        left = unset.union(open_keys).intersection(self.automatic)
        return {key: value for key, value in self.settings.items() if key in left}


@dataclasses.dataclass(frozen=True)
class Run:
    """What a finished run left."""

    folder: epath.Path
    config: dict[str, Any]
    versions: Mapping[str, str]
    history: list[dict[str, Any]]
    results: dict[str, Any]
    queries: Embeddings | None  # None if there was too little data for a test.
    gallery: Embeddings | None
    findings: dict[str, Any] | None = None  # What an audit of the data found, if one was made.

    @property
    def group_sizes(self) -> list[int]:
        if self.queries is None:
            return [self.config["model"]["width"]]
        return list(self.queries.group_sizes or [self.queries.vectors.shape[1]])


class RunFolder:
    def __init__(self, path: files.PathLike) -> None:
        self.path = epath.Path(path if files.is_remote(path) else Path(path).expanduser().resolve())
        self.model, self.checkpoints = self.path / "model", self.path / "checkpoints"
        self.log, self.report = self.path / "metrics.jsonl", self.path / "report.html"
        self._record, self._results = self.path / "config.json", self.path / "results.json"

    def results(self) -> dict[str, Any] | None:
        return self._parse(self._results) if self._results.exists() else None

    def record(self) -> Record:
        stored = self._parse(self._record)
        if not isinstance(stored, dict) or not stored.keys() >= _ALWAYS_RECORDED:
            raise UserError(f"{self._record} is not a run's config. Choose another folder.")
        version = stored.pop("format_version")
        check_format_version(version, FORMAT_VERSION, self._record)
        settings = DEFAULTS | flatten(stored.pop("config"))  # A newer key has its default.
        if version == 1:  # Where these are now left unset, such a run keeps its own.
            usual = [
                key for key, old in _IMAGE_DEFAULTS_OF_VERSION_1.items() if settings[key] == old
            ]
            stored |= {"automatic": [*usual, *_LEFT_OPEN_SINCE_VERSION_1], "probe": []}
        scouting = stored.pop("scouting", None)
        return Record(settings, **stored, scouting=scouting and Scouting(**scouting))

    def history(self) -> list[dict[str, Any]]:
        # What follows the last line break is nothing, or a line that a killed run did not finish.
        lines = self.log.read_bytes().split(b"\n")[:-1] if self.log.exists() else []
        return [self._parse(self.log, line) for line in lines if line]

    def finished(self) -> Run:
        results = self.results()
        needed = [self._record, *[self.path / _SIDES[0]] * ("queries" in (results or ()))]
        if results is None or not all(path.exists() for path in needed):
            raise UserError(
                f"{self.path} holds no finished run. Give the --workdir of a `bier train` that "
                "ran to its end."
            )
        record, findings = self.record(), self.path / _FINDINGS[0]
        return Run(
            self.path,
            record.config,
            versions=record.versions,
            history=self.history(),
            results=results,
            queries=load_embeddings(self.path / _SIDES[0]) if "queries" in results else None,
            gallery=load_embeddings(self.path / _SIDES[1]) if _has_gallery(results) else None,
            findings=self._parse(findings) if record.scouting else None,
        )

    def owns(self, name: str) -> bool:
        """Whether a run in this folder, finished or not, writes the file `name`."""
        try:
            self.record()
        except (FileNotFoundError, UserError):
            return False
        if name.lower() == _SIDES[1] and (results := self.results()):
            return _has_gallery(results)
        return name.lower() in _OUTPUTS + _FINDINGS

    def continued(self, settings: Settings, open_keys: Collection[str]) -> Record | None:
        """The record of the run that these settings continue. Any other run is refused."""
        if not self._record.exists():
            for name in _OUTPUTS + _FINDINGS * (settings["effort"] != "none"):
                if (self.path / name).exists():
                    raise self.refusal(f"A run would overwrite {self.path / name}")
            return None
        record = self.record()
        saved = any(step.name.isdigit() for step in self.checkpoints.glob("*"))
        if not saved and not self._results.exists():
            return None  # That run failed before it had anything to lose, so its mend is welcome.
        settings = settings | record.choices(settings, open_keys)
        before, now = json.loads(json.dumps([record.settings, settings]))
        differing = [
            f"{key} (was {before.get(key)!r}, now {now.get(key)!r})"
            for key in sorted((before.keys() | now.keys()) - _MAY_CHANGE)
            if before.get(key) != now.get(key)
            and not (key in SETTINGS and SETTINGS[key].unmet(settings))
        ]
        if differing:
            raise self.refusal(
                f"{self.path} holds a run with another config: {', '.join(differing)}"
            )
        return record

    def write_record(self, record: Record) -> None:
        libraries = {name: importlib.metadata.version(name) for name in _LIBRARIES}
        facts = {k: v for k, v in dataclasses.asdict(record).items() if k != "settings"}
        facts["versions"] = {"bier_jax": __version__, **libraries}
        files.write_json(
            self._record, {"format_version": FORMAT_VERSION, "config": record.config, **facts}
        )

    def make_way(self, sides: Sides) -> None:
        """Withdraws the results of a shorter run, so that none stands beside another model."""
        for name, side in zip(_SIDES, sides, strict=True):
            if side and (path := self.path / name).exists():
                found: Any = load_embeddings(path).labels
                if not np.array_equal(found, np.asarray(side.labels)):  # It is the user's own.
                    raise UserError(f"The run would overwrite {path}. Move it, and run again.")
        self.report.unlink(missing_ok=True)
        self._results.unlink(missing_ok=True)

    def write_findings(self, findings: Mapping[str, Any], table: str) -> None:
        files.write_json(self.path / _FINDINGS[0], findings)
        with files.atomic(self.path / _FINDINGS[1]) as partial:
            partial.write_bytes(table.encode())

    def write_results(self, results: Mapping[str, Any], sides: Sides, *, made_by: str) -> None:
        """Finishes the run."""
        for name, side in zip(_SIDES, sides, strict=True):
            if side:
                save_embeddings(self.path / name, dataclasses.replace(side, model_id=made_by))
        files.write_json(self._results, results)

    @staticmethod
    def refusal(cause: str) -> UserError:
        return UserError(f"{cause}. Choose another --workdir.")

    @staticmethod
    def _parse(path: epath.Path, line: bytes = b"") -> Any:
        try:
            return json.loads(line or path.read_bytes())
        except ValueError as error:
            raise UserError(f"{path} is damaged, or is not a run's ({error}).") from error


def _has_gallery(results: Mapping[str, Any]) -> bool:
    """Whether only some of the test images were queries. If not, `gallery.npz` is the user's."""
    queries = results.get("queries", 0) + results.get("queries_without_match", 0)
    return queries < results.get("data", {}).get("test_images", 0) and "protocols" not in results
