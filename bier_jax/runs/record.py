"""The record of a run that is about to begin, or to go on from an earlier one."""

import dataclasses
import hashlib
from pathlib import Path

from bier_jax.backbones.pretrained import GOOGLENET_FILE, GOOGLENET_SHA256
from bier_jax.config import AUTO, Settings
from bier_jax.model.extractor import ImageExtractor, same_probe
from bier_jax.model.model import digest
from bier_jax.runs.folder import Record, RunFolder, Scouting
from bier_jax.runs.plan import CorpusPlan
from bier_jax.training.corpus import Corpus


def make_record(
    settings: Settings,
    plan: CorpusPlan,
    corpus: Corpus,
    *,
    asked: Settings,
    scouting: Scouting | None,
    steps: int,
    earlier: Record | None,
) -> Record:
    """Refuses to go on with other data, another backbone or fewer steps."""
    extractor, variables = corpus.untrained.extractor, corpus.untrained.variables
    chosen = {}
    if isinstance(extractor, ImageExtractor):
        usual = {f"image.{key}": value for key, value in extractor.preprocessing.items()}
        chosen = {key: value for key, value in usual.items() if settings[key] == AUTO}
    record = Record(
        settings | chosen,
        automatic=[key for key, value in (settings | chosen).items() if value != asked.get(key)],
        data_id=corpus.survey.content_id,
        # Random weights follow from the seed, though not to the last bit on every machine.
        weights_id=digest(variables) if plan.random_seed is None else "",
        probe=corpus.untrained.probe,
        steps=steps,
        scouting=scouting,
    )
    if earlier is None:
        return record
    is_same = earlier.weights_id in ("", record.weights_id)
    changed = {
        "images or labels have": earlier.data_id != record.data_id,
        "backbone's weights have": not (is_same or earlier.weights_id == _file_hash(plan.weights)),
        "backbone's code has": earlier.probe and not same_probe(record.probe, earlier.probe),
    }
    if what := next(filter(changed.get, changed), None):
        raise RunFolder.refusal(f"The {what} changed since this run began")
    if steps < earlier.steps:
        raise RunFolder.refusal(
            f"This run has {earlier.steps} steps, and cannot be shortened to {steps}"
        )
    lengths = [*earlier.extended_from, *[earlier.steps] * (steps > earlier.steps > 0)]
    return dataclasses.replace(record, automatic=earlier.automatic, extended_from=lengths)


def _file_hash(weights: str) -> str:
    """What a record of version 1 holds. Only GoogLeNet had a file that no setting named."""
    path = Path(weights or GOOGLENET_FILE).expanduser()
    file = path / "model.safetensors" if path.is_dir() else path
    if file.is_file():
        return hashlib.sha256(file.read_bytes()).hexdigest()
    return "" if weights else GOOGLENET_SHA256
