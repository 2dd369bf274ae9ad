"""A whole run: choose a model on validation, score the test set once, and write the folder."""

import contextlib
import dataclasses
import hashlib
import logging
from typing import Any

import jax
import numpy as np
from etils import epath
from ml_collections import ConfigDict

from bier_jax import files, mesh
from bier_jax.backbones import backbone as backbones
from bier_jax.backbones import pretrained
from bier_jax.data.splits import likely_training_rows
from bier_jax.errors import UserError
from bier_jax.metrics import scoring
from bier_jax.metrics.embeddings import save_embeddings
from bier_jax.model.file import save_model
from bier_jax.runs import run_folder
from bier_jax.training import loop, plan
from bier_jax.training.fit import Fit
from bier_jax.training.loop import Fitted
from bier_jax.training.problem import Problem

logger = logging.getLogger(__name__)


def select(config: ConfigDict, problem: Problem, folder: epath.Path | None = None) -> Fitted:
    """Fits on the training part, and keeps what is best on the validation part."""
    if config.train.steps == 0:
        validation = problem.untrained_validation if problem.splits.validation else None
        return Fitted(problem.untrained, None, validation, None)
    return _fit(config, problem, problem.splits.train, folder, None)


def refit(
    config: ConfigDict, problem: Problem, chosen: Fitted, folder: epath.Path | None = None
) -> Fitted:
    """Fits again with the choices of `chosen`, on the further images that `train.refit` names."""
    splits, rows = problem.splits, problem.splits.train
    if config.train.refit == "all":
        rows = splits.everything
    elif config.train.refit == "training" and splits.validation:
        rows = np.union1d(rows, scoring.rows_of(splits.validation))
    if chosen.step is None or len(rows) == len(splits.train):
        return chosen
    logger.info("Fitting again on %d images, up to step %d.", len(rows), chosen.step)
    return chosen._replace(model=_fit(config, problem, rows, folder, chosen).model)


def _fit(
    config: ConfigDict,
    problem: Problem,
    rows: np.ndarray,
    folder: epath.Path | None,
    like: Fitted | None,
) -> Fitted:
    steps = plan.run_length(config, len(problem.splits.train))
    fit = Fit(config, problem, rows, like.schedule if like else steps)
    if folder is None:
        return loop.run(fit, like=like)
    from bier_jax.runs.journal import Journal  # Orbax loads while the step compiles.

    journal = Journal(folder, "refit", steps) if like else Journal(folder)
    with contextlib.closing(journal):
        return loop.run(fit, journal, like=like)


def train(config: ConfigDict, folder: epath.Path) -> tuple[dict[str, Any], bool]:
    """The run's results, and whether this call produced them. Started again, a run continues."""
    mesh.prepare_process()
    devices, writes = mesh.Devices.first(), jax.process_index() == 0
    plan.make_trainer(config, devices)
    with contextlib.ExitStack() as held:
        with mesh.failing_together():
            if writes:
                held.enter_context(run_folder.exclusive(folder))
            record = run_folder.read_record(folder, config.to_dict())
            done = folder / "results.json"
            before = files.read_json(done) if record and done.exists() else None
        problem = Problem.open(config, devices)
        if before is None and config.train.steps and not config.model.frozen:
            _compile_while_decoding(config, problem)
        steps = plan.run_length(config, len(problem.splits.train))
        inputs = {"data_id": problem.content_id, "weights_id": _weights_file(config)}
        extended_from = _check_continuation(folder, record, inputs, steps)
        finished = before is not None and before["steps"] == steps
        moved = record is not None and record["config"]["data"]["root"] != config.data.root
        if writes and (moved or not finished):
            facts = {**inputs, "steps": steps, "extended_from": extended_from}
            run_folder.write_record(folder, config.to_dict(), facts)
        if before and finished:
            logger.info("The run in %s is finished. Give a larger train.steps to go on.", folder)
            return before, False
        chosen = select(config, problem, folder)
        final = refit(config, problem, chosen, folder)
        # A model that has seen the test classes cannot be scored on them.
        scored = chosen if config.train.refit == "all" else final
        metrics, sides = problem.test(scored.model, per_learner=True)
        results = metrics | {
            "untrained": problem.test(problem.untrained)[0],
            "kept": "backbone" if chosen.step is None else "trained",
            "best_step": chosen.step,
            "steps": steps,
            "extended_from": extended_from,
            "shrinkage": chosen.shrinkage,
            "whitened_again": chosen.whitened_again,
            "refit": config.train.refit if final is not chosen else "none",
            "data": problem.dataset.notes | problem.splits.notes,
        }
        if chosen.validation:
            results["validation"] = chosen.validation
            results["untrained_validation"] = problem.untrained_validation
        if writes:
            model_id = save_model(folder / "model", final.model)
            made_by = model_id if scored is final else f"{model_id} before its refit"
            for name, side in zip(("embeddings.npz", "gallery.npz"), sides, strict=True):
                if side is not None:
                    save_embeddings(folder / name, dataclasses.replace(side, model_id=made_by))
            files.write_json(done, results)
        return results, writes


def _compile_while_decoding(config: ConfigDict, problem: Problem) -> None:
    """Starts on the programs that the fit will need, unless broken images change their shapes."""
    with contextlib.suppress(UserError):  # Once the images are read, the cause can be told.
        rows = likely_training_rows(problem.dataset.records, **problem.split_options)
        if len(rows):
            Fit(config, problem, rows, steps=1)
            problem.compiler.start("features", (), lambda: problem.reader.lower(problem.variables))


def _weights_file(config: ConfigDict) -> str:
    """A digest of the backbone's weights if they are a local file, which its user may replace."""
    weights = config.model.weights or backbones.BACKBONES[config.model.backbone].weights
    file = None if weights == backbones.RANDOM else pretrained.local_file(weights)
    return hashlib.sha256(file.read_bytes()).hexdigest() if file else ""


def _check_continuation(
    folder: epath.Path, record: dict[str, Any] | None, inputs: dict[str, str], steps: int
) -> list[int]:
    """The lengths that this run had before it was given more steps."""
    if record is None:
        return []
    for key, name in (("data_id", "images or labels"), ("weights_id", "backbone's weights")):
        if record[key] != inputs[key]:
            raise UserError(
                f"The {name} have changed since the run in {folder} began. "
                "Choose another --workdir."
            )
    if steps < record["steps"]:
        raise UserError(
            f"The run in {folder} has {record['steps']} steps and cannot be shortened to {steps}. "
            "Choose another --workdir."
        )
    return record["extended_from"] + [record["steps"]] * (steps > record["steps"] > 0)
