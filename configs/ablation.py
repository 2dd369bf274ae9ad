"""The paper's ablation, on Cars-196 with ResNet-50 frozen and a random start.

    bier compare --config=configs/ablation.py --config.data.root=DIR

`docs/results.md` has the table.
"""

from typing import Any

from ml_collections import ConfigDict

from bier_jax import default_config

ONE = {"model.learners": 1}
RELEASED = {"loss.rule": "released"}
BIER = RELEASED | {"diversity.init": "activation"}
MODERN = {"loss.name": "multi_similarity"}


def get_config() -> ConfigDict:
    return default_config(
        {
            "data.layout": "cars",
            "model.frozen": True,
            "model.pooling": ("gem@3",),
            "loss.name": "binomial",
            "loss.rule": "none",
            "train.steps": 400,
            "train.validate_every": 100,
            "train.fall_back": False,
        }
    )


def get_variants() -> dict[str, dict[str, Any]]:
    activation = {"diversity.lambda_div": 0.1, "diversity.lambda_w": 100.0}
    return {
        "one learner": ONE,
        "three groups": {},
        **{f"{rule} rule": {"loss.rule": rule} for rule in ("gradient", "margin", "relative")},
        "released rule": RELEASED,
        "activation start (BIER)": BIER,
        "adversarial start": RELEASED | {"diversity.init": "adversarial"},
        "BIER + activation loss": BIER | activation | {"diversity.auxiliary": "activation"},
        "BIER + adversarial loss (A-BIER)": BIER | {"diversity.auxiliary": "adversarial"},
        **{f"BIER, {count} learners": BIER | {"model.learners": count} for count in (2, 5)},
        **{
            f"{name}, width {width}": changes | {"model.width": width}
            for width in (128, 2048)
            for name, changes in (("one learner", ONE), ("BIER", BIER))
        },
        "multi-similarity, one learner": MODERN | ONE,
        "multi-similarity, relative rule": MODERN | {"loss.rule": "relative"},
    }


def get_tuning() -> dict[str, list[float]]:
    return {"optimizer.head_learning_rate": [1e-3, 3e-3, 1e-2]}
