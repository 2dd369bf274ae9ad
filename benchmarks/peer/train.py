"""Trains the peer on a task file: features or paths, labels, and the rows of each part."""

import copy
import math
import time

import numpy as np
import torch
from pytorch_metric_learning.samplers import MPerClassSampler
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from benchmarks.peer.data import Features, Images
from benchmarks.peer.models import make_loss, make_scorer
from benchmarks.peer.network import DEVICE, autocast, wait


def balanced_rows(labels, steps, batch_size, per_class):
    """(steps, batch_size) positions in `labels`, from the library's own sampler."""
    sampler, batches = MPerClassSampler(labels, per_class, batch_size), []
    while len(batches) < steps:
        batches.extend(np.reshape(list(sampler), (-1, batch_size)))
    return np.array(batches[:steps])


def make_step(network, loss, rate, head_rate, precision, compiled=False):
    """A function that makes one step, and its optimiser."""
    trunk = [p for n, p in network.named_parameters() if p.requires_grad and "head" not in n]
    groups = [
        {"params": trunk, "lr": rate},
        {"params": list(network.head.parameters()), "lr": head_rate},
        {"params": list(loss.parameters()), "lr": 100 * head_rate},
    ]
    optimizer = torch.optim.AdamW([g for g in groups if g["params"]], weight_decay=1e-4, fused=True)
    forward = torch.compile(network) if compiled else network

    def step(inputs, labels):
        with autocast(precision):
            vectors = forward(inputs)
        optimizer.zero_grad()
        loss(vectors.float(), labels).backward()
        optimizer.step()

    return step, optimizer


def fit(task, source, settings, rows, validation, last):
    """Trains up to step `last`. With `validation`, keeps the best of ten models on it."""
    torch.manual_seed(settings["seed"])
    np.random.seed(settings["seed"])
    steps, started = settings["steps"], time.perf_counter()
    classes = np.unique(task["labels"][rows], return_inverse=True)[1]
    network = source.network(rows)
    loss = make_loss(settings["loss"], classes.max() + 1, **settings["loss_options"])
    rates = settings["learning_rate"], settings["head_learning_rate"]
    step, optimizer = make_step(network, loss, *rates, source.precision, settings["compiled"])
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer,
        lambda t: min(1, (t + 1) / (steps / 20)) * (1 + math.cos(math.pi * t / steps)) / 2,
    )
    averaged = None
    if settings["average"]:
        averaged = AveragedModel(network, multi_avg_fn=get_ema_multi_avg_fn(settings["average"]))
    kept = averaged.module if averaged else network
    positions = balanced_rows(classes, last, settings["batch_size"], settings["per_class"])
    labels = torch.from_numpy(classes[positions]).to(DEVICE)
    best = {"network": kept, "step": last}
    for number, inputs in enumerate(source.batches(rows[positions]), start=1):
        step(inputs, labels[number - 1])
        schedule.step()
        if averaged:
            averaged.update_parameters(network)
        if len(validation) and (number % max(1, steps // 10) == 0 or number == last):
            found = score(task, source, kept, validation)
            if "validation" not in best or found["map@r"] > best["validation"]["map@r"]:
                best = {"network": copy.deepcopy(kept), "step": number, "validation": found}
                best["seconds_to_best"] = time.perf_counter() - started
    return best


def score(task, source, network, rows):
    labels = torch.from_numpy(task["labels"][rows]).to(DEVICE)
    return make_scorer()(source.embed(network, rows), labels)


def trial(task, settings):
    """Chooses a model on validation and, if asked, refits it and scores the test part.

    With `refit_up_to`, the step that an earlier trial chose, only the refit runs.
    """
    source = (Features if "features" in task else Images)(task, settings)
    best = {"network": None, "step": settings.get("refit_up_to")}
    if best["step"] is None:
        best = fit(task, source, settings, task["train"], task["validation"], settings["steps"])
    network = best.pop("network")
    if settings["score_test"]:
        if settings["refit"] and len(task["validation"]):
            rows = np.union1d(task["train"], task["validation"])
            network = fit(task, source, settings, rows, (), best["step"])["network"]
        best["test"] = score(task, source, network, task["test"])
    wait()
    return best


def trials(file=None, settings=None):
    """A worker's job: a trial of a task file and settings, given here or with each call."""

    def work(file=file, settings=settings):
        best = trial(dict(np.load(file)), settings)
        return best | best.get("test", {})

    return work
