"""How long a run will take."""

import logging
import time

import numpy as np

from bier_jax import mesh
from bier_jax.runs.plan import Plan
from bier_jax.training.corpus import Corpus, ImageCorpus

logger = logging.getLogger(__name__)


def seconds_per_image(corpus: Corpus) -> float:
    """Times one forward pass. A training step costs about three."""
    assert isinstance(corpus, ImageCorpus)
    model, devices = corpus.untrained, corpus.devices
    runner, weights = corpus.runner(model.extractor), devices.place((model.variables, {}))
    pixels = np.ones(model.extractor.inputs(runner.batch_size).shape, np.uint8)
    batch = [(devices.join_rows(devices.own_rows(pixels)), 1)]
    for _ in range(2):  # The first time includes compiling.
        start = time.perf_counter()
        list(runner.run(weights, batch))
    return (time.perf_counter() - start) / runner.batch_size


def in_words(seconds: float) -> str:
    minutes = max(1, round(seconds / 60))
    return f"{minutes} min" if minutes < 100 else f"{minutes / 60:.1f} h"


def announce_duration(plan: Plan, corpus: Corpus, *, advice: str) -> None:
    if not (advice and mesh.on_cpu() and isinstance(corpus, ImageCorpus)):
        return
    images = len(corpus.dataset.records)
    trained = plan.tunes * plan.run_length(images) * plan.recipe.batch_size
    logger.warning(
        "There is no accelerator. On this CPU the run will take about %s. %s",
        in_words(seconds_per_image(corpus) * (3 * trained + 2 * images)),
        advice,
    )
