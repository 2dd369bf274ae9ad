"""Chooses the backbone and how it sees a photo, by how the backbone alone ranks samples."""

import math

import numpy as np

from bier_jax.backbones.description import Description
from bier_jax.config import SETTINGS, Settings
from bier_jax.metrics.intervals import estimate
from bier_jax.model.extractor import ImageExtractor
from bier_jax.runs.scouting.trials import Trials

USUAL: Settings = {"model.pooling": ("auto",)}
SIDES = ("image.size", "image.resize")
# These suit one backbone, so whoever gives one has that backbone in mind.
_OF_ONE_BACKBONE = (
    *("model.backbone", "model.weights", "model.pooling", "model.tune_from"),
    "head.again_pooling",
)
_NEAR_EQUAL = 0.01
_NEARLY_SQUARE = 1.15
_ELONGATED = 2.0  # The centre crop of such a photo loses most of it.
_LARGER = 1.5


def backbone_of(trials: Trials, view: Settings) -> Description:
    extractor = trials.frozen(view).untrained.extractor
    assert isinstance(extractor, ImageExtractor)
    return extractor.backbone


def whole_photo(trials: Trials, view: Settings, *, scale: float) -> Settings:
    """The view with all of a photo, in its typical shape, at `scale` times the side."""
    backbone, aspect = backbone_of(trials, view), trials.shape.aspect
    if not trials.may_choose(*SIDES):  # The side that is not given follows, with no margin.
        given = backbone.resize if trials.may_choose("image.size") else backbone.size
        return view | {"image.fit": "stretch"} | dict.fromkeys(SIDES, given)
    stretch = np.clip(aspect, 1 / 4, 4) ** np.array([0.5, -0.5])
    size = _in_patches(backbone, scale * math.sqrt(math.prod(backbone.size)) * stretch)
    return view | {"image.fit": "stretch"} | dict.fromkeys(SIDES, size)


def _in_patches(backbone: Description, sides: np.ndarray) -> list[int]:
    patch = backbone.architecture.get("patch", 2)
    least = math.ceil(SETTINGS["image.size"].low / patch)
    return [patch * max(least, round(side / patch)) for side in sides.tolist()]


def choose_view(trials: Trials) -> Settings:
    """Cheap before costly, so that a loser has seen little. A tie goes to the usual output."""
    view = _best_fit(trials, USUAL)
    for name in rivals(trials):
        view = _better_backbone(trials, view, USUAL | {"model.backbone": name})
    if trials.effort.tries_costly_views:
        view = _best_fit(trials, view) if "model.backbone" in view else view
        view = _best_size(trials, view)
        if trials.may_choose("model.flip_average"):
            averaged = view | {"model.flip_average": True}
            view = _if_clearly_better(trials, view, averaged, "Averaging with the mirror image")
    return view


def rivals(trials: Trials) -> dict[str, float]:
    """The other backbones to try, with their costs."""
    return trials.effort.backbones if trials.may_choose(*_OF_ONE_BACKBONE) else {}


def _best_fit(trials: Trials, view: Settings) -> Settings:
    elongation = trials.shape.elongation
    if elongation < _NEARLY_SQUARE or not trials.may_choose("image.fit"):
        return view
    whole = whole_photo(trials, view, scale=1)
    if elongation < _ELONGATED:
        return _if_clearly_better(trials, view, whole, "The whole photo in its own shape")
    return _if_clearly_better(trials, whole, view, "The backbone's usual view")


def _best_size(trials: Trials, view: Settings) -> Settings:
    backbone, count = backbone_of(trials, view), trials.effort.samples[-1]
    if not trials.may_choose(*SIDES):
        return view

    def scaled(factor: float) -> Settings:
        size = _in_patches(backbone, np.multiply(backbone.size, factor))
        resize = np.round(np.divide(backbone.resize, backbone.size) * size).tolist()
        return view | {"image.size": size, "image.resize": resize}

    change = trials.ranking(scaled(1 / _LARGER), count) - trials.ranking(view, count)
    # A sample that is too easy shows no difference, but could hide one in so many queries.
    if estimate(change).low - 3 / len(change) > -_NEAR_EQUAL:
        trials.tell("Smaller images rank as well as the usual size, and cost half as much.")
        return scaled(1 / _LARGER)
    if trials.shape.side < _LARGER * min(backbone.size):
        return view
    return _if_clearly_better(trials, view, scaled(_LARGER), "A larger image")


def _if_clearly_better(trials: Trials, view: Settings, other: Settings, name: str) -> Settings:
    count = trials.effort.samples[0]
    before, after = trials.ranking(view, count), trials.ranking(other, count)
    if not estimate(after - before).low > 0:
        return view
    trials.tell(f"{name} ranks better: {_figures(after, before)}.")
    return other


def _better_backbone(trials: Trials, cheap: Settings, costly: Settings) -> Settings:
    for count in trials.effort.samples:
        rankings = trials.ranking(cheap, count), trials.ranking(costly, count)
        gain = estimate(rankings[1] - rankings[0])
        if gain.low > 0 or gain.high < _NEAR_EQUAL:
            break
    if not math.isfinite(gain.interval):
        return cheap
    first, second = (backbone_of(trials, view).name for view in (cheap, costly))
    # Either mistake costs accuracy, so half the noise will do. One photo must not decide, though.
    if gain.mean > max(_NEAR_EQUAL, gain.interval / 2 + 1 / len(rankings[0])):
        trials.tell(f"{second} ranks better than {first}: {_figures(*rankings[::-1])}.")
        return costly
    trials.tell(f"{first} is cheaper than {second}, and not clearly worse: {_figures(*rankings)}.")
    return cheap


def _figures(winner: np.ndarray, loser: np.ndarray) -> str:
    first, second = (f"{estimate(ranking).mean:.1%}" for ranking in (winner, loser))
    return f"a MAP@R of {first} against {second} on a sample of {len(winner)}"
