"""A whole run: records, splits, features, candidates, one choice, a refit, the test, the folder."""

import contextlib
import dataclasses
import logging
from collections.abc import Iterator

import jax
from ml_collections import ConfigDict

from bier_jax import mesh
from bier_jax.audit.findings import as_csv
from bier_jax.config import open_keys, settings_of, with_changes
from bier_jax.data.splits import likely_training_rows
from bier_jax.errors import UserError
from bier_jax.metrics.scoring import Metrics
from bier_jax.model.file import save_model
from bier_jax.runs import lock
from bier_jax.runs.account import account, audit, look_over, strangers
from bier_jax.runs.data import RunData
from bier_jax.runs.folder import Record, RunFolder, Scouting
from bier_jax.runs.forecast import announce_duration
from bier_jax.runs.journal import FolderJournal
from bier_jax.runs.plan import Plan, make_plan
from bier_jax.runs.record import make_record
from bier_jax.runs.scouting.scout import judge_after, scout
from bier_jax.runs.verdict import verdict
from bier_jax.training.candidates import refit, select
from bier_jax.training.corpus import Corpus, Part
from bier_jax.training.fit import Fit
from bier_jax.training.judge import Judge

logger = logging.getLogger(__name__)


def train(config: ConfigDict, folder: RunFolder) -> Metrics:
    """Runs a config and returns its results. Started again, a run continues."""
    writes, asked = jax.process_index() == 0, settings_of(config)
    with _claimed(folder, config) as (earlier, done):
        config, scouting, data = _settled(config, earlier)
        plan = make_plan(config, mesh.Devices.first())
        corpus = data.corpus(plan)
        if done is None and not scouting:
            announce_duration(plan, corpus, advice=config.cpu_advice)
            if plan.tunes:
                _compile_while_decoding(plan, corpus)

        judge = judge_after(scouting, config, data) if scouting else Judge(corpus, data.splits)
        steps = plan.run_length(len(judge.training_rows))
        record = make_record(
            settings_of(config),
            plan.corpus,
            corpus,
            asked=asked,
            scouting=scouting,
            steps=steps,
            earlier=earlier,
        )
        is_finished = done is not None and done["steps"] == steps
        has_moved = earlier and earlier.settings["data.root"] != config.data.root
        if writes and (has_moved or not is_finished):
            folder.write_record(record)
        if done and is_finished:
            logger.info("This run is finished. Give a larger train.steps to go on.")
            return done

        fit = Fit(plan.recipe, Part(corpus, judge.training_rows), steps)
        chosen = select(fit, judge, FolderJournal(folder))
        larger = refit_part(plan.refit, judge)
        final = refit(chosen, plan.recipe, larger, FolderJournal(folder, after=steps))

        # A model that has seen the test classes cannot be scored on them.
        scored = chosen if plan.refit == "all" else final
        metrics, sides = judge.test(scored) if data.splits.tests else ({}, (None, None))
        results = metrics | account(chosen, sides, judge, record)
        results["refit"] = "none" if final is chosen else plan.refit
        seen = look_over(chosen, judge, data.splits.everything) if scouting else None
        model = dataclasses.replace(final.model, strangers=strangers(chosen, judge, seen))
        if findings := seen and audit(judge, seen):
            models = {"final": final, "scored": scored, "floor": judge.backbone}
            results["verdict"] = verdict(results, record, findings, **models)
        if writes:
            folder.make_way(sides)
            model_id = save_model(folder.model, model)
            if findings:
                folder.write_findings(findings, as_csv(findings))
            made_by = model_id if scored is final else f"{model_id} before its refit"
            folder.write_results(results, sides, made_by=made_by)
        return results


@contextlib.contextmanager
def _claimed(
    folder: RunFolder, config: ConfigDict
) -> Iterator[tuple[Record | None, Metrics | None]]:
    """Holds the folder, and gives the record and any results of the run that is continued."""
    with contextlib.ExitStack() as held:
        with mesh.failing_together():
            if jax.process_index() == 0:
                held.enter_context(lock.exclusive(folder.path))
            earlier = folder.continued(settings_of(config), open_keys(config))
            done = folder.results() if earlier else None
        yield earlier, done


def _settled(
    config: ConfigDict, earlier: Record | None
) -> tuple[ConfigDict, Scouting | None, RunData]:
    """The config with what was left open chosen: as before if the run continues, else by trials."""
    if earlier:
        config = with_changes(config, earlier.choices(settings_of(config), open_keys(config)))
    chooses = config.effort != "none"
    data = RunData(make_plan(config, mesh.Devices.first()), may_be_tiny=chooses)
    scouting = earlier.scouting if earlier else None
    if chooses and not earlier:
        config, scouting = scout(config, data)
    return config, scouting, data


def refit_part(scope: str, judge: Judge) -> Part | None:
    """The rows that `train.refit` names, unless they are just those of the first fit."""
    rows = judge.splits.everything if scope == "all" else judge.splits.before_test
    is_larger = scope != "none" and len(rows) > len(judge.training_rows)
    return Part(judge.corpus, rows) if is_larger else None


def _compile_while_decoding(plan: Plan, corpus: Corpus) -> None:
    """Starts on the programs that tuning needs, unless broken images will change their shapes."""
    with contextlib.suppress(UserError):  # Once the images are read, the cause can be told.
        rows = likely_training_rows(corpus.dataset.records, **vars(plan.split))
        Fit(plan.recipe, Part(corpus, rows), schedule=1).compile()
        corpus.compile(corpus.untrained.extractor)
