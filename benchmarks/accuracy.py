"""Our recipe against one learner, closed-form whitening and a tuned pytorch-metric-learning.

    python -m benchmarks.accuracy --peer-python=PATH --config=FILE --workdir=DIR [--config.K=V]

Both sides get the same features or images, split, batches, schedule and refit, and choose
everything on the validation classes. From the config's settings, the peer searches one at a time
and we search the rate. Only we whiten. `docs/results.md` has the details. A stopped comparison
resumes.
"""

import argparse
import concurrent.futures
import contextlib
import functools
import hashlib
import json
import queue
from pathlib import Path

import numpy as np

from benchmarks.peer_search import best_trial
from benchmarks.sides import Worker, peer_settings, write_task
from bier_jax import api, files, load_config, mesh
from bier_jax.backbones import pooling
from bier_jax.commands.compare import print_rows
from bier_jax.config import validated
from bier_jax.model.model import digest
from bier_jax.runs.compare import differences, summarise
from bier_jax.runs.plan import make_plan

TRIALS_SHARING_A_GPU = 4
ONE_LEARNER = {"model.learners": 1}
UNTRAINED = {"train.steps": 1, "optimizer.head_learning_rate": 0.0}


def earlier_stages(config):
    """The stages that our last head pools besides the last, which the peer may pool too."""
    entries = [pooling.parse(entry) for entry in config.head.again_pooling]
    if any(kind != "gem" or "resnet" not in config.model.backbone for kind, _ in entries):
        raise SystemExit("The peer can match head.again_pooling only with GeM on a ResNet.")
    return [stage for _, stage in entries]


def run_peer(folder, idle_workers, task, settings):
    """One trial's result, from `folder` if it is there."""
    name = hashlib.sha256(json.dumps(settings).encode()).hexdigest()[:16]
    path = folder / f"{name}.json"
    if not path.exists():
        worker = idle_workers.get()
        try:
            files.write_json(path, worker(task, settings) | {"settings": settings})
        finally:
            idle_workers.put(worker)
    return files.read_json(path)


def tune_peer(config, seeds, task, run_all):
    """The peer's best settings on validation, and their test results for each seed."""
    steps = make_plan(config, mesh.Devices.first()).run_length(len(np.load(task)["train"]))
    tuned = not config.model.frozen
    steps = steps if tuned else max(steps, 400)  # A random head needs longer than a whitened one.
    compiled = tuned and not mesh.on_cpu()
    start = peer_settings(config, steps=steps, score_test=False, compiled=compiled)
    winner = best_trial(start, config.model.frozen, run_all, earlier_stages(config))
    best = winner["settings"]
    final = {"score_test": True}
    if tuned and best["refit"]:  # Fine-tuning is slow, so the seeds share the winner's step.
        final["refit_up_to"] = winner["step"]
    return best, [r["test"] for r in run_all([best | final | {"seed": s} for s in range(seeds)])]


def score_peer(args, config, task):
    folder = Path(args.workdir, "peer", digest(dict(np.load(task))))
    count, idle_workers = 1 if mesh.on_cpu() else TRIALS_SHARING_A_GPU, queue.SimpleQueue()
    with contextlib.ExitStack() as stack:
        for _ in range(count):
            worker = Worker("peer.train.trials", {}, args.peer_python)
            idle_workers.put(stack.enter_context(contextlib.closing(worker)))
        pool = stack.enter_context(concurrent.futures.ThreadPoolExecutor(count))
        run_one = functools.partial(run_peer, folder, idle_workers, task)
        return tune_peer(config, args.seeds, task, lambda runs: list(pool.map(run_one, runs)))


def score_ours(args, config, task):
    def compare(variants, key, values):
        options = {"seeds": args.seeds, "folds": 1, "score_test": True}
        return api.compare(config, variants, args.workdir, tuning={key: values}, **options)

    if not config.model.frozen:
        rates = [config.optimizer.learning_rate * factor for factor in (1, 1 / 2, 2)]
        return compare({"ensemble": {}}, "optimizer.learning_rate", rates)
    # A single learner wider than the features would start with some axes counted twice.
    width = min(config.model.width, np.load(task)["features"].shape[1])
    variants = {
        "ensemble": {},
        "ensemble, no boosting weights": {"loss.rule": "none"},
        "ensemble, start alone": UNTRAINED,
        "one learner": ONE_LEARNER | {"model.width": width},
    }
    rows = compare(variants, "optimizer.head_learning_rate", [1e-4, 3e-4, 1e-3])
    closed_form = {
        "whitening": ONE_LEARNER | UNTRAINED,
        "whitening, full width": ONE_LEARNER | UNTRAINED | {"model.width": width},
    }
    whitened = compare(closed_form, "model.width", [64, 128, 256, width])
    return [*rows, *(row | {"difference": differences(row, rows[0])} for row in whitened)]


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    for name in ("--peer-python", "--config", "--workdir"):
        parser.add_argument(name, required=True)
    parser.add_argument("--seeds", type=int, default=3)
    args, words = parser.parse_known_args()
    changes = dict(word.removeprefix("--config.").split("=", 1) for word in words)
    config = validated(load_config(args.config, changes))
    earlier_stages(config)  # Refuses before any slow work.
    Path(args.workdir).mkdir(parents=True, exist_ok=True)
    task = write_task(config, Path(args.workdir, "task.npz").resolve())
    # On an accelerator each side works while the other compiles or starts its loaders.
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        peer = None if mesh.on_cpu() else pool.submit(score_peer, args, config, task)
        rows = score_ours(args, config, task)
        best, results = peer.result() if peer else score_peer(args, config, task)
    tuned = {
        name: best[name]
        for name in (
            "loss",
            "loss_options",
            "learning_rate",
            "head_learning_rate",
            "dropout",
            "steps",
            "stages",
        )
    }
    rows.append({"name": "pytorch-metric-learning", **summarise(results, rows[0]), "tuned": tuned})
    files.write_json(Path(args.workdir, "accuracy.json"), rows)
    print_rows(rows)


if __name__ == "__main__":
    main()
