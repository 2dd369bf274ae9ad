"""Our side of each row of the speed table."""

import json
import os
import subprocess
import sys
import tempfile

import numpy as np


def step_program(changes, devices=None):
    """The trainer of a config, and the shapes of its step's arguments on a resident batch."""
    import jax

    from bier_jax import default_config, mesh
    from bier_jax.backbones.backbone import initial_variables
    from bier_jax.core.whitening import Start, random_kernel
    from bier_jax.runs.plan import make_plan

    config = default_config(changes)
    plan = make_plan(config, mesh.Devices.first(devices))
    recipe, backbone = plan.recipe, plan.recipe.trainer.source.backbone

    def variables():
        key = jax.random.key(0)
        return initial_variables(backbone, image_size=(224, 224), weights="random", key=key)

    features = sum(plan.corpus.extractor.widths(jax.eval_shape(variables)))
    kernel = random_kernel(features, config.model.width, 0)
    start = Start(np.zeros(features, np.float32), np.ones(features, np.float32), kernel)

    def initial_state():
        return recipe.trainer.initial_state(
            variables(), kernel, classes=config.train.batch_size, seed=config.seed
        )

    return recipe.trainer, initial_state, recipe.constants(start, 10**6)


def step(backbone, batch_size, steps, precision="auto", changes=()):
    """Our step also gathers, crops and flips its batch; the peer's gets it ready-made."""
    import jax

    from bier_jax import mesh
    from bier_jax.training.sources import Batch

    mesh.prepare_process()
    settings = {"model.backbone": backbone, "model.precision": precision, "model.learners": 1}
    settings |= {"train.batch_size": batch_size, "optimizer.learning_rate": 1e-5, **dict(changes)}
    trainer, initial_state, constants = step_program(settings)
    pixels = np.random.default_rng(0).integers(256, size=(batch_size, 256, 256, 3), dtype=np.uint8)
    rows = np.arange(batch_size, dtype=np.int32)
    devices = trainer.devices
    batch = Batch(devices.place(pixels), devices.join_rows(rows), devices.join_rows(rows // 4))
    state = jax.jit(initial_state, out_shardings=devices.replicated)()
    constants, step_once = devices.place(constants), trainer.jit(state, batch)

    def work():
        nonlocal state
        for _ in range(steps):
            state, terms = step_once(state, constants, batch)
            if mesh.on_cpu():  # As the training loop does.
                terms["loss"].block_until_ready()
        return {"loss": float(terms["loss"])}

    return work


def loss(name, batch_size, calls):
    import jax

    from bier_jax import core, mesh
    from bier_jax.core.losses import LOSSES

    mesh.prepare_process()
    function = LOSSES[name]()
    vectors = jax.random.normal(jax.random.key(0), (batch_size, 512))
    proxies = vectors[: batch_size // 4] + 1 if function.on_proxies else None
    labels = jax.numpy.arange(batch_size) // 4

    @jax.jit
    @jax.value_and_grad
    def value_and_gradient(trained, labels):
        return core.boosted_loss(trained[0], labels, trained[1], group_sizes=(512,), loss=function)

    def work():
        for _ in range(calls):
            jax.block_until_ready(value_and_gradient((vectors, proxies), labels))

    return work


def score(file):
    from bier_jax import retrieval_metrics

    stored = dict(np.load(file))
    return lambda: retrieval_metrics(stored["embeddings"], stored["labels"])


def head(changes):
    """From cached features to a validated head."""
    from bier_jax import load_config, mesh
    from bier_jax.runs.plan import make_plan
    from bier_jax.training.candidates import Journal, select
    from bier_jax.training.corpus import Part
    from bier_jax.training.fit import Fit
    from bier_jax.training.judge import Judge

    mesh.prepare_process()
    config, devices = load_config("configs/cars_cpu.py", changes), mesh.Devices.first()
    plan = make_plan(config, devices)
    corpus = plan.corpus.open()
    splits = plan.split.apply(corpus.dataset, corpus.survey)
    corpus.features(corpus.untrained, splits.train)

    def work():
        fit = Fit(make_plan(config, devices).recipe, Part(corpus, splits.train), plan.steps)
        return {"map@r": select(fit, Judge(corpus, splits), Journal()).validation["map@r"]}

    return work


def command(arguments, cold=False):
    """A whole `bier` process. If `cold`, it starts with empty caches. `{}` is a new folder."""

    def work():
        with tempfile.TemporaryDirectory() as scratch:
            words = [word.replace("{}", scratch) for word in arguments]
            printed = subprocess.check_output(
                [sys.executable, "-m", "bier_jax.main", *words],
                env={**os.environ, **({"BIER_CACHE": f"{scratch}/cache"} if cold else {})},
            )
        results = json.loads(printed) if "--json" in arguments else {}
        return {key: results[key] for key in ("recall@1", "map@r") if key in results}

    return work
