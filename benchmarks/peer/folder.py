"""The peer on a user's folder: DINOv2-S under one recipe, for as long as our run took."""

import math
import time
from pathlib import Path

import numpy as np
import torch
from torchvision.transforms import v2

from benchmarks.peer.data import Files, Head
from benchmarks.peer.models import make_loss
from benchmarks.peer.network import DEVICE, Network, autocast
from benchmarks.peer.train import balanced_rows, make_step

BICUBIC = v2.InterpolationMode.BICUBIC


def _train(network, inputs_at, classes, *, seconds, recipe, most_steps=math.inf):
    """The rates' schedule follows the clock, so that it ends with the time."""
    loss = make_loss(recipe["loss"], classes.max() + 1)
    rates = recipe.get("learning_rate", 0.0), recipe["head_learning_rate"]
    step, optimizer = make_step(network, loss, *rates, "auto")
    peaks, started = [group["lr"] for group in optimizer.param_groups], time.perf_counter()
    for number, rows in enumerate(balanced_rows(classes, 20_000, recipe["batch"], 4)):
        progress = max((time.perf_counter() - started) / seconds, (number + 1) / most_steps)
        if progress >= 1:
            return number
        for group, peak in zip(optimizer.param_groups, peaks, strict=True):
            group["lr"] = peak * min(1, 4 * progress) * (1 + math.cos(math.pi * progress)) / 2
        step(inputs_at(rows), torch.from_numpy(classes[rows]).to(DEVICE))
    return number


def _tuned(paths, classes, seconds, recipe):
    size = recipe["size"]
    lighting = v2.ColorJitter(brightness=(0.6, 1.6), contrast=(0.4, 2))
    views = v2.Compose([v2.RandomResizedCrop(size, (0.7, 1), (0.9, 1.1), BICUBIC), lighting])
    stretch = v2.Resize((size, size), BICUBIC)

    def pixels(files, rows):
        return torch.stack([files[row] for row in rows]).to(DEVICE)

    network, given = Network("facebook/dinov2-small", size=size), Files(paths[0], stretch)
    for name, weights in network.trunk.named_parameters():  # As in our own recipe.
        weights.requires_grad_(name.startswith(("blocks", "norm")))
    held = pixels(given, range(len(given)))

    def inputs_at(rows):
        return torch.stack([views(image) for image in held[rows]])

    steps = _train(network, inputs_at, classes, seconds=seconds, recipe=recipe)
    with torch.inference_mode(), autocast():
        sides = (pixels(Files(side, stretch), range(len(side))) for side in paths)
        return steps, [torch.cat(list(map(network, side.split(16)))) for side in sides]


def _frozen(features, classes, seconds, recipe):
    features = [torch.from_numpy(side).to(DEVICE) for side in features]
    head, inputs_at = Head(features[0], recipe["dropout"], bias=False), features[0].__getitem__
    steps = _train(
        head, inputs_at, classes, seconds=seconds, recipe=recipe, most_steps=recipe["steps"]
    )
    with torch.inference_mode():
        return steps, list(map(head.eval(), features))


def fit():
    """A worker's job. The file holds `classes` and `inputs0`, `inputs1`..., the given first."""

    def work(file, seconds, recipe):
        torch.manual_seed(0)
        np.random.seed(0)
        task = np.load(file)
        inputs = [task[name] for name in sorted(task) if name.startswith("inputs")]
        method = _tuned if "size" in recipe else _frozen
        steps, vectors = method(inputs, task["classes"], seconds, recipe)
        np.savez(Path(file), *(side.float().cpu().numpy() for side in vectors))
        return {"steps": steps}

    return work
