"""A whole run: records, splits, features, candidates, one choice, a refit, the test, the folder."""

import contextlib
import logging
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

from bier_jax import mesh
from bier_jax.config import Settings, settings_of, with_changes
from bier_jax.data.splits import Splits, likely_training_rows
from bier_jax.errors import UserError
from bier_jax.metrics.scoring import Metrics
from bier_jax.model.file import save_model
from bier_jax.runs import lock
from bier_jax.runs.folder import Record, RunFolder
from bier_jax.runs.forecast import announce_duration
from bier_jax.runs.journal import FolderJournal
from bier_jax.runs.plan import Plan, make_plan
from bier_jax.runs.record import make_record
from bier_jax.training.candidates import refit, select
from bier_jax.training.corpus import Corpus, Part
from bier_jax.training.fit import Fit
from bier_jax.training.judge import Candidate, Judge

logger = logging.getLogger(__name__)


def train(config: ConfigDict, folder: RunFolder) -> Metrics:
    """Runs a config and returns its results. Started again, a run continues."""
    writes = jax.process_index() == 0
    with _claimed(folder, settings_of(config)) as (earlier, done):
        config = with_changes(config, earlier.choices if earlier else {})
        plan = make_plan(config, mesh.Devices.first())
        corpus = plan.corpus.open()
        if done is None:
            announce_duration(plan, corpus, advice=config.cpu_advice)
            if plan.tunes:
                _compile_while_decoding(plan, corpus)

        splits = plan.split.apply(corpus.dataset, corpus.survey)
        steps = plan.run_length(len(splits.train))
        record = make_record(settings_of(config), plan.corpus, corpus, steps=steps, earlier=earlier)
        is_finished = done is not None and done["steps"] == steps
        has_moved = earlier and earlier.settings["data.root"] != config.data.root
        if writes and (has_moved or not is_finished):
            folder.write_record(record)
        if done and is_finished:
            logger.info("This run is finished. Give a larger train.steps to go on.")
            return done

        judge = Judge(corpus, splits)
        fit = Fit(plan.recipe, Part(corpus, splits.train), steps)
        chosen = select(fit, judge, FolderJournal(folder))
        larger = refit_part(plan.refit, corpus, splits)
        final = refit(chosen, plan.recipe, larger, FolderJournal(folder, after=steps))

        # A model that has seen the test classes cannot be scored on them.
        scored = chosen if plan.refit == "all" else final
        metrics, sides = judge.test(scored)
        results = metrics | _account(chosen, judge, record)
        results["refit"] = "none" if final is chosen else plan.refit
        if writes:
            folder.make_way(sides)
            model_id = save_model(folder.model, final.model)
            made_by = model_id if scored is final else f"{model_id} before its refit"
            folder.write_results(results, sides, made_by=made_by)
        return results


@contextlib.contextmanager
def _claimed(
    folder: RunFolder, settings: Settings
) -> Iterator[tuple[Record | None, Metrics | None]]:
    """Holds the folder, and gives the record and any results of the run that is continued."""
    with contextlib.ExitStack() as held:
        with mesh.failing_together():
            if jax.process_index() == 0:
                held.enter_context(lock.exclusive(folder.path))
            earlier = folder.continued(settings)
            done = folder.results() if earlier else None
        yield earlier, done


def refit_part(scope: str, corpus: Corpus, splits: Splits) -> Part | None:
    """The rows that `train.refit` names, unless they are just the training part."""
    rows = splits.everything if scope == "all" else splits.train
    if scope == "training" and splits.validation:
        rows = np.union1d(rows, splits.validation.rows)
    return Part(corpus, rows) if len(rows) > len(splits.train) else None


def _compile_while_decoding(plan: Plan, corpus: Corpus) -> None:
    """Starts on the programs that tuning needs, unless broken images will change their shapes."""
    with contextlib.suppress(UserError):  # Once the images are read, the cause can be told.
        rows = likely_training_rows(corpus.dataset.records, **vars(plan.split))
        Fit(plan.recipe, Part(corpus, rows), schedule=1).compile()
        corpus.compile(corpus.untrained.extractor)


def _account(chosen: Candidate, judge: Judge, record: Record) -> dict[str, Any]:
    """What was kept, and what it is measured against."""
    account = {
        "untrained": judge.test(judge.backbone, per_learner=False)[0],
        "kept": "backbone" if chosen.step is None else "trained",
        "best_step": chosen.step,
        "steps": record.steps,
        "extended_from": list(record.extended_from),
        "shrinkage": chosen.shrinkage,
        "whitened_again": chosen.whitened_again,
        "data": judge.corpus.dataset.notes | judge.splits.notes,
    }
    if chosen.validation:
        account |= {
            "validation": chosen.validation,
            "untrained_validation": judge.backbone.validation,
        }
    return account
