"""Turns a config into the parts of a training step."""

import inspect
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

from bier_jax import core, mesh
from bier_jax.backbones.backbone import build_backbone
from bier_jax.core.boosting import RULES
from bier_jax.core.losses import LOSSES
from bier_jax.data.augment import Augmentation
from bier_jax.errors import UserError, look_up
from bier_jax.training.objective import Objective
from bier_jax.training.optimizer import OPTIMIZERS, SCHEDULES, Rates
from bier_jax.training.step import Trainer
from bier_jax.training.whitening import random_kernel

_AUTOMATIC_EPOCHS = 20
_AUTOMATIC_STEPS = (100, 20_000)


def make_trainer(config: ConfigDict, devices: mesh.Devices) -> Trainer:
    """Also checks every name in the config, so call it before any slow work."""
    model, optimizer = config.model, config.optimizer
    make_loss = look_up("loss", config.loss.name, LOSSES)
    accepted = inspect.signature(make_loss).parameters
    for option, value in config.loss.options.items():
        default = look_up(f"option of {config.loss.name}", option, accepted).default
        if isinstance(default, float) and not isinstance(value, int | float):
            raise UserError(f"loss.options.{option} must be a number, not {value!r}.")
    look_up("boosting rule", config.loss.rule, RULES)
    look_up("optimizer", optimizer.name, OPTIMIZERS)
    look_up("schedule", optimizer.schedule, SCHEDULES)
    devices.check_batch_size(config.train.batch_size)
    backbone = build_backbone(
        model.backbone,
        pooling=model.pooling,
        dtype=mesh.compute_dtype(model.precision),
        train_statistics=model.train_statistics,
        tune_from=model.tune_from,
        remat=model.remat,
    )
    objective = Objective(
        group_sizes=model.group_sizes or core.derive_group_sizes(model.width, model.learners),
        loss=make_loss(**config.loss.options),
        rule=config.loss.rule,
        auxiliary=config.diversity.auxiliary,
        lambda_w=config.diversity.lambda_w,
    )
    return Trainer(
        objective=objective,
        backbone=None if model.frozen else backbone,
        augmentation=Augmentation() if model.frozen else Augmentation(**config.augment),
        image_size=config.image.size,
        dropout=config.head.dropout,
        optimizer=optimizer.name,
        schedule=optimizer.schedule,
        average_decay=optimizer.average,
        devices=devices,
        shard_parameters=config.train.shard_parameters,
    )


def run_length(config: ConfigDict, images: int) -> int:
    if config.train.steps >= 0:
        return config.train.steps
    return int(np.clip(_AUTOMATIC_EPOCHS * images // config.train.batch_size, *_AUTOMATIC_STEPS))


def make_rates(config: ConfigDict, steps: int) -> Rates:
    settings = config.optimizer
    values = (settings.learning_rate, settings.head_learning_rate, settings.weight_decay, steps)
    return Rates(*np.array([*values, round(settings.warmup_share * steps)], np.float32))


def initial_head(trainer: Trainer, kernel: Any, classes: int, seed: int) -> dict[str, Any]:
    """`kernel`, with the proxies and regressors that only training needs."""
    head, objective = {"kernel": kernel}, trainer.objective
    if objective.loss.on_proxies:
        proxies = classes * trainer.augmentation.class_variants
        head["proxies"] = random_kernel(kernel.shape[1], proxies, seed + 1).T
    if objective.auxiliary == "adversarial":
        key = jax.random.key(seed)
        head["regressors"] = core.init_regressors(key, group_sizes=objective.group_sizes)
    return head
