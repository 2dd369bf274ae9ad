"""Scores a stored model on labelled images."""

import logging
from typing import Any

import numpy as np
from etils import epath

from bier_jax import files
from bier_jax.config import data_source, recorded_settings, validation_split
from bier_jax.data.duplicates import content_groups, report_identical
from bier_jax.data.records import Role
from bier_jax.data.sources import list_images, read_dataset
from bier_jax.data.splits import make_splits
from bier_jax.data.survey import survey_only
from bier_jax.data.tasks import task_for
from bier_jax.embedder import Embedder
from bier_jax.errors import UserError
from bier_jax.metrics import scoring

logger = logging.getLogger(__name__)


def run_record(model: files.PathLike) -> dict[str, Any] | None:
    """The config and results of the run that a run folder or `model/` folder belongs to."""
    folder = epath.Path(model)
    for run in (folder, folder.parent):
        if (run / "results.json").exists() and (run / "config.json").exists():
            return files.read_json(run / "config.json") | {
                "results": files.read_json(run / "results.json")
            }
    return None


def on_test_set(embedder: Embedder, record: dict[str, Any], **options: Any) -> scoring.Metrics:
    """Scores the test set of the run that `record` describes, under its own protocol."""
    data = record["config"]["data"]
    if record["results"]["refit"] == "all":
        raise UserError(
            "This model was fitted on its test classes too, so they cannot score it. Its run's "
            "results.json has the figures from before that fit; or give other images with --data."
        )
    dataset = read_dataset(**data_source(data))
    survey = survey_only(dataset.records, dataset.records.fingerprint())
    if survey.content_id != record["data_id"]:
        raise UserError(
            "The run's images or labels have changed, so its test set may now hold training "
            "classes. Name the images to score with --data."
        )
    splits = make_splits(dataset, survey, **validation_split(recorded_settings(record)))
    rows = scoring.rows_of(*(task for draws in splits.tests.values() for task in draws))
    found, broken = embedder.embed_records(dataset.records.take(rows))
    if broken:
        raise UserError(f"The test set must be whole. {next(iter(broken.values()))}")
    metrics = scoring.score_tests(
        splits.tests, rows, found, per_learner=True, **{"ks": dataset.ks, **options}
    )
    return metrics | {"data": dataset.notes | splits.notes}


def on_data(embedder: Embedder, path: str, **options: Any) -> scoring.Metrics:
    """Scores every class under `path`: queries against the gallery if a manifest names them."""
    records = list_images([path])
    if (records.has(Role.QUERY) != records.has(Role.GALLERY)).any():
        records = records.take(records.has(Role.QUERY | Role.GALLERY))
        logger.info("Scoring the %d images that are marked as query or gallery.", len(records))
    unlabelled = records.paths[records.labels == ""]
    if len(unlabelled):
        raise UserError(
            f"{len(unlabelled)} image(s) have no label, such as {unlabelled[0]}. Put each image "
            "in its class's folder, or give a manifest."
        )
    found, broken = embedder.embed_records(records)
    rows = np.delete(np.arange(len(records)), list(broken))
    roles = np.zeros(len(records), np.uint8)
    roles[rows] = records.roles[rows] & int(Role.QUERY | Role.GALLERY) | int(Role.TEST)
    sides = scoring.sides(task_for(Role.TEST, records.labels, roles), rows, found)
    groups = content_groups(records, survey_only(records, records.fingerprint()))
    notes = {
        "broken_images": records.paths[list(broken)].tolist(),
        "identical_files": report_identical(records, groups, roles),
    }
    return scoring.score(*sides, per_learner=True, **options) | {"data": notes}
