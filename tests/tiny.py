"""A task that trains in a second or two, and ways to run it."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
from PIL import Image

ROOT = Path(__file__).parent.parent
SETTINGS = {
    "data.layout": "folder",
    "image.resize": 10,
    "image.size": 8,
    "model.backbone": "small",
    "model.pooling": "flat@2",
    "model.train_statistics": True,
    "model.width": 12,
    "head.shrinkages": "0.3",
    "model.learners": 3,
    "optimizer.learning_rate": 3e-3,
    "optimizer.head_learning_rate": 3e-3,
    "train.steps": 12,
    "train.batch_size": 16,
    "train.log_every": 1,
    "train.validate_every": 4,
    "train.checkpoint_every": 4,
    "train.fall_back": False,
}


def write_photos(folder, classes=24, per_class=6):
    """Each class is a coarse pattern, under noise and a cast of colour that means nothing."""
    random = np.random.default_rng(0)
    for label in range(classes):
        pattern = np.kron(random.normal(0, 25, (2, 2, 3)), np.ones((5, 5, 1)))
        (folder / f"class {label:02}").mkdir(parents=True)
        for number in range(per_class):
            pixels = 128 + pattern + random.normal(0, 25, 3) + random.normal(0, 30, pattern.shape)
            image = Image.fromarray(pixels.clip(0, 255).astype(np.uint8))
            image.save(folder / f"class {label:02}" / f"{number}.png")
    return folder


def get_config():
    from bier_jax import default_config

    return default_config(SETTINGS)


def config(photos, changes=()):
    from bier_jax.config import with_changes

    return with_changes(get_config(), {"data.root": str(photos), **dict(changes)})


def train(photos, folder, changes=()):
    """The results of a run, without the time that its report takes."""
    from bier_jax import mesh
    from bier_jax.config import validated
    from bier_jax.runs import pipeline
    from bier_jax.runs.folder import RunFolder

    mesh.prepare_process()
    return pipeline.train(validated(config(photos, changes)), RunFolder(folder))


def flags(photos, folder, changes=()):
    settings = {"data.root": photos, **dict(changes)}
    changed = (f"--config.{key}={value}" for key, value in settings.items())
    return [f"--config={__file__}", f"--workdir={folder}", *changed]


def start(arguments, devices=1, hosts=1):
    """Starts `bier train` in processes of its own."""
    command = [sys.executable, "-m", "bier_jax.main"]
    if hosts > 1:
        command = [
            ROOT / "launch/local.sh",
            f"--processes={hosts}",
            f"--cpu-devices={devices}",
            "--",
        ]
    return subprocess.Popen(
        [*command, *arguments],
        env={**os.environ, "JAX_NUM_CPU_DEVICES": str(devices), "PYTHON": sys.executable},
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
    )


def finish(process, status=0):
    log = process.communicate(timeout=400)[1]
    assert process.returncode == status, log
    return log


def metrics(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def losses(folder):
    return [row["loss"] for row in metrics(folder) if "loss" in row]


def read(folder, name):
    return json.loads((folder / name).read_text())
