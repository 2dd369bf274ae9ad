"""Starts workers, and hands the peer the same task as ours."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np

ROOT = Path(__file__).parent.parent
# This process and both sides' workers hold the same accelerator.
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"


class Worker:
    """A `benchmarks.worker` process. Jobs of `benchmarks.peer` run under `peer_python`."""

    def __init__(self, job, options, peer_python):
        module, _, name = f"benchmarks.{job}".rpartition(".")
        python = peer_python if job.startswith("peer.") else sys.executable
        self._process = subprocess.Popen(
            [python, "-m", "benchmarks.worker", module, name, json.dumps(options)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            cwd=ROOT,
        )

    def __call__(self, *arguments):
        print(json.dumps(arguments), file=self._process.stdin, flush=True)
        answer = self._process.stdout.readline()
        if not answer:
            raise RuntimeError(f"A worker failed: {self._process.args}")
        return json.loads(answer)

    def close(self):
        self._process.communicate()


def write_task(config, file):
    """Writes the config's split, with its features if the backbone is frozen, for the peer."""
    from bier_jax import mesh
    from bier_jax.config import with_changes
    from bier_jax.runs.plan import make_plan

    mesh.prepare_process()
    plan = make_plan(with_changes(config, {"data.store": "stream"}), mesh.Devices.first())
    corpus = plan.corpus.open()
    records, splits = corpus.dataset.records, plan.split.apply(corpus.dataset, corpus.survey)
    inputs = {"paths": records.paths}
    if config.model.frozen:
        inputs = {"features": corpus.features(corpus.untrained, np.arange(len(records)))}
    np.savez(
        file,
        **inputs,
        labels=np.unique(records.labels, return_inverse=True)[1],
        train=splits.train,
        validation=splits.validation.queries if splits.validation else np.zeros(0, int),
        test=splits.tests["test"][0].queries,
    )
    return str(file)


def peer_settings(config, **changes):
    """The config's recipe in the peer's terms. It gets all of our aids but whitening."""
    from bier_jax import mesh
    from bier_jax.runs.plan import make_plan

    plan = make_plan(config, mesh.Devices.first())
    usual = {"resize": 256, "size": 224, "fit": "crop"}
    fixed = (config.model.width, config.optimizer.weight_decay, config.data.crop_to_box)
    if fixed != (512, 1e-4, False) or (plan.tunes and plan.corpus.extractor.preprocessing != usual):
        raise SystemExit(f"The peer has only the default width and weight decay, and {usual}.")
    return {
        "seed": config.seed,
        "backbone": config.model.backbone,
        "pooling": config.model.pooling[0],
        "stages": [],
        "flip_average": config.model.flip_average,
        "min_area": config.augment.min_area,
        "dropout": config.head.dropout,
        "loss": config.loss.name,
        "loss_options": {},
        "learning_rate": config.optimizer.learning_rate,
        "head_learning_rate": config.optimizer.head_learning_rate,
        "average": config.optimizer.average,
        "steps": config.train.steps,
        "batch_size": config.train.batch_size,
        "per_class": config.train.per_class,
        "refit": config.train.refit == "training",
        "score_test": True,
        "compiled": False,
        **changes,
    }
