"""How a checkpoint wants its images: fields of a `Description`, from either library's config."""

import math
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from bier_jax.errors import look_up

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
HALF = (0.5, 0.5, 0.5)

_FILTERS = {"2": "bilinear", "3": "bicubic", "bilinear": "bilinear", "bicubic": "bicubic"}
_IMAGENET = {"image_mean": IMAGENET_MEAN, "image_std": IMAGENET_STD}
_CLIP = {
    "do_center_crop": True,
    "crop_size": 224,
    "image_mean": (0.48145466, 0.4578275, 0.40821073),
    "image_std": (0.26862954, 0.26130258, 0.27577711),
}
# What each of transformers' image processors does unless its file says otherwise.
_PLAIN: dict[str, Any] = {"image_mean": HALF, "image_std": HALF, "resample": 3, "size": 224}
_PROCESSORS: dict[str, dict[str, Any]] = {
    "bit": _CLIP,
    "clip": _CLIP,
    "convnext": {"size": 384, "crop_pct": 0.875},
    "deit": {"size": 256, "do_center_crop": True, "crop_size": 224},
    "dinov3vit": _IMAGENET | {"resample": 2},
    "siglip": {},
    "vit": {"resample": 2},
}


def _pair(size: Any) -> tuple[int, int]:
    if not isinstance(size, Mapping):
        return tuple(np.broadcast_to(size, 2).tolist())
    edge = size.get("shortest_edge")
    return (edge, edge) if edge else (size["height"], size["width"])


def _channels(values: Any, scale: float = 1) -> list[float]:
    return (np.broadcast_to(values, 3) / scale).tolist()


def from_transformers(file: Mapping[str, Any], usual: str, image_size: Any) -> dict[str, Any]:
    """`file` is the image processor's. Without one, the family's `usual` processor stands in."""
    named = file.get("image_processor_type") or file.get("feature_extractor_type") or usual
    kind = re.sub("(ImageProcessor|FeatureExtractor).*", "", named).lower()
    settings = _PLAIN | look_up("image processor", kind, _PROCESSORS)
    if not file and kind == "bit":  # DINOv2's config has the size at which its training ended.
        settings |= _IMAGENET | {"size": 256}
    elif not file:
        settings |= {"size": image_size, "crop_size": image_size}
        settings |= _IMAGENET if kind == "convnext" else {}
    settings |= {key: value for key, value in file.items() if value is not None}

    given = settings["size"]
    size = resize = _pair(given)
    has_edge = isinstance(given, Mapping) and bool(given.get("shortest_edge"))
    keeps_shape = has_edge or (isinstance(given, int) and kind in ("bit", "clip"))
    if kind == "convnext":
        keeps_shape = size[0] < 384
        resize = _pair(int(size[0] / settings["crop_pct"])) if keeps_shape else size
    elif settings.get("do_center_crop"):
        size = _pair(settings["crop_size"])

    mean, std = settings["image_mean"], settings["image_std"]
    if not settings.get("do_normalize", True):
        mean, std = 0, 1
    factor = settings.get("rescale_factor", 1 / 255) if settings.get("do_rescale", True) else 1
    white = round(255 * factor, 9)
    return {
        "mean": _channels(mean, white),
        "std": _channels(std, white),
        "size": size,
        "resize": tuple(map(max, resize, size)),
        "fit": "crop" if keeps_shape else "stretch",
        "resample": look_up("resampling filter", str(settings["resample"]), _FILTERS),
    }


def from_timm(settings: Mapping[str, Any], built_for: Any) -> dict[str, Any]:
    """`settings` is the config's `pretrained_cfg`, and `built_for` its model's `img_size`."""
    size = _pair(built_for or settings.get("input_size", (3, 224, 224))[1:])
    share = min(settings.get("crop_pct") or 0.875, 1)
    fits = {"center": "crop", "squash": "stretch"}
    return {
        "mean": _channels(settings.get("mean", IMAGENET_MEAN)),
        "std": _channels(settings.get("std", IMAGENET_STD)),
        "size": size,
        "resize": tuple(math.floor(side / share) for side in size),
        "fit": look_up("crop mode", settings.get("crop_mode", "center"), fits),
        "resample": look_up(
            "resampling filter", settings.get("interpolation", "bicubic"), _FILTERS
        ),
    }
