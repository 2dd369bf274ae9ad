"""The peer's side of each row of the speed table."""

import subprocess
import sys

import numpy as np
import torch

from benchmarks.peer.models import make_loss, make_scorer
from benchmarks.peer.network import DEVICE, Network, wait
from benchmarks.peer.train import make_step, trial


def step(backbone, batch_size, steps, precision="auto", compiled=False):
    network = Network(backbone, pretrained=False)
    loss = make_loss("multi_similarity", batch_size)
    step_once, _ = make_step(network, loss, 1e-5, 1e-4, precision, compiled)
    pixels = torch.randint(256, (batch_size, 3, 224, 224), dtype=torch.uint8, device=DEVICE)
    labels = torch.arange(batch_size, device=DEVICE) // 4

    def work():
        for _ in range(steps):
            step_once(pixels, labels)
        wait()

    return work


def loss(name, batch_size, calls):
    vectors = torch.randn(batch_size, 512, device=DEVICE, requires_grad=True)
    labels = torch.arange(batch_size, device=DEVICE) // 4
    function = make_loss(name, batch_size // 4)

    def work():
        for _ in range(calls):
            torch.autograd.grad(function(vectors, labels), [vectors, *function.parameters()])
        wait()

    return work


def score(file, search):
    stored, scorer = np.load(file), make_scorer(search)
    vectors, labels = (torch.from_numpy(stored[key]) for key in ("embeddings", "labels"))
    return lambda: scorer(vectors.to(DEVICE), labels.to(DEVICE))


def head(file, settings):
    """From cached features to the best validation score, not counting the steps after it."""
    task = dict(np.load(file))

    def work():
        best = trial(task, settings)
        return {"seconds": best["seconds_to_best"], "map@r": best["validation"]["map@r"]}

    return work


def embed(backbone, folder, out):
    """A whole process, as on our side."""
    command = [sys.executable, "-m", "benchmarks.peer.embed", backbone, folder, out]
    return lambda: subprocess.check_call(command)
