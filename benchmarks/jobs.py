"""Our side of each row of the speed table."""

import dataclasses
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
    from bier_jax.model.model import Extractor
    from bier_jax.training import plan
    from bier_jax.training.step import Constants
    from bier_jax.training.whitening import random_kernel

    config = default_config(changes)
    trainer = plan.make_trainer(config, mesh.Devices.first(devices))

    def initial_state():
        variables = initial_variables(
            trainer.backbone, image_size=config.image.size, weights="random", key=jax.random.key(0)
        )
        kernel = random_kernel(features, config.model.width, 0)
        head = plan.initial_head(trainer, kernel, config.train.batch_size, 0)
        return trainer.initial_state(variables, head)

    extractor = Extractor(config.model.backbone, config.model.pooling)
    pixels = jax.ShapeDtypeStruct((1, 224, 224, 3), np.uint8)
    features = sum(
        extractor.widths(jax.eval_shape(trainer.backbone.init, jax.random.key(0), pixels))
    )
    fixed_map = np.zeros(features, np.float32), np.ones(features, np.float32)
    constants = Constants(np.int32(0), plan.make_rates(config, 10**6), np.float32(5e-5), *fixed_map)
    return trainer, initial_state, constants


def step(backbone, batch_size, steps, precision="auto", changes=()):
    """Our step also gathers, crops and flips its batch; the peer's gets it ready-made."""
    import jax

    from bier_jax import mesh
    from bier_jax.training.step import Batch

    mesh.prepare_process()
    settings = {"model.backbone": backbone, "model.precision": precision, "model.learners": 1}
    settings |= {"train.batch_size": batch_size, "optimizer.learning_rate": 1e-5, **dict(changes)}
    trainer, initial_state, constants = step_program(settings)
    pixels = np.random.default_rng(0).integers(256, size=(batch_size, 256, 256, 3), dtype=np.uint8)
    rows = np.arange(batch_size, dtype=np.int32)
    devices = trainer.devices
    batch = Batch(devices.place(pixels), devices.join_rows(rows), devices.join_rows(rows // 4))
    state = jax.jit(initial_state, out_shardings=devices.replicated)()
    constants, step_once = devices.place(constants), trainer.jit(state, resident=True)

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
    from bier_jax.runs import run
    from bier_jax.training.compiler import Compiler
    from bier_jax.training.problem import Problem

    mesh.prepare_process()
    config = load_config("configs/cars_cpu.py", changes)
    problem = Problem.open(config, mesh.Devices.first())
    features, splits = problem.features, problem.splits

    def work():
        fresh = dataclasses.replace(problem, compiler=Compiler(), _whitenings={})
        fresh.features, fresh.splits = features, splits
        return {"map@r": run.select(config, fresh).validation["map@r"]}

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
