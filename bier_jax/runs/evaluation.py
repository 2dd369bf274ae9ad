"""Scores a stored model on labelled images."""

import dataclasses
import logging
from collections.abc import Callable
from typing import Any

import numpy as np

from bier_jax import files
from bier_jax.data.duplicates import content_groups, content_keys, report_identical
from bier_jax.data.records import Records, Role
from bier_jax.data.sources import scored_rows
from bier_jax.data.survey import survey_only
from bier_jax.data.tasks import task_for
from bier_jax.errors import UserError
from bier_jax.metrics import scoring
from bier_jax.metrics.embeddings import Embeddings
from bier_jax.runs.folder import Run, RunFolder
from bier_jax.runs.inputs import DataSource, SplitRule

logger = logging.getLogger(__name__)

# Gives the vectors of the records that can be read, and what is wrong with each of the others.
Embed = Callable[[Records], tuple[Embeddings, dict[int, str]]]


def on_test_set(
    embed: Embed, model: files.PathLike, *, learners: int, **options: Any
) -> scoring.Metrics:
    """Scores the test set of the run that `model` belongs to, under that run's protocol."""
    given = RunFolder(model)
    for folder in (given, RunFolder(given.path.parent)):
        if given.path in (folder.path, folder.model) and (results := folder.results()):
            break
    else:
        raise UserError(f"{model} is not in a run folder, so it has no test set. Give --data.")
    if results["refit"] == "all":
        return _before_refit(folder.finished(), learners, **options)
    record = folder.record()
    dataset = DataSource.of(record.config["data"]).read()
    survey = survey_only(dataset.records, dataset.records.fingerprint())
    if survey.content_id != record.data_id:
        raise UserError(
            "The run's images or labels have changed, so its test set may now hold training "
            "classes. Name the images to score with --data."
        )
    splits = SplitRule.of(record.config["data"]).apply(dataset, survey)
    rows = splits.test_rows
    found, broken = embed(dataset.records.take(rows))
    if broken:
        raise UserError(f"The test set must be whole. {next(iter(broken.values()))}")
    found = dataclasses.replace(found, groups=splits.records.take(rows).groups)
    options = {"ks": dataset.ks, **options}
    metrics = scoring.score_tests(splits.tests, rows, found, per_learner=True, **options)
    return metrics | {"data": dataset.notes | splits.notes}


def _before_refit(run: Run, learners: int, **options: Any) -> scoring.Metrics:
    logger.warning(
        "This model was fitted on its test images too, so these figures are of the fit before "
        "that. To score the model itself, give other images with --data."
    )
    assert run.queries
    queries = scoring.first_learners(run.queries, learners)
    gallery = run.gallery and scoring.first_learners(run.gallery, learners)
    ks = [int(key.removeprefix("recall@")) for key in run.results if key.startswith("recall@")]
    options = {"ks": ks, **options}
    metrics = scoring.score(queries, gallery, per_learner=True, **options)
    return metrics | {"data": run.results["data"], "before_refit": True}


def on_records(
    embed: Embed, listed: Records, trained_on: np.ndarray | None, **options: Any
) -> scoring.Metrics:
    """Scores the test part if the records name one, and otherwise all that have a label."""
    records = listed.take(scored_rows(listed))
    if not len(records):
        raise UserError(
            f"The images have no labels, such as {listed.paths[0]}. Put each image in its "
            "class's folder, or give a manifest."
        )
    if len(records) < len(listed):
        logger.info(
            "Scoring %d of the %d images: the labelled test part.", len(records), len(listed)
        )
    found, broken = embed(records)
    rows = np.delete(np.arange(len(records)), list(broken))
    roles = np.zeros(len(records), np.uint8)
    roles[rows] = records.roles[rows] & int(Role.QUERY | Role.GALLERY) | int(Role.TEST)
    task = task_for(Role.TEST, records.labels, roles, groups=records.groups)
    sides = scoring.sides(task, rows, found)
    survey = survey_only(records, records.fingerprint())
    keys = content_keys(records, survey)[rows]
    notes = {
        "scored_images": len(rows),
        "trained_on_images": None if trained_on is None else int(np.isin(keys, trained_on).sum()),
        "broken_images": records.paths[list(broken)].tolist(),
        "identical_files": report_identical(records, content_groups(records, survey), roles),
    }
    return scoring.score(*sides, per_learner=True, **options) | {"data": notes}
