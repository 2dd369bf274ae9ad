"""What a backbone is: its architecture, how its input is prepared, and whose weights it has."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from flax.core import FrozenDict

from bier_jax.backbones import checkpoint
from bier_jax.backbones.hub import NotFound
from bier_jax.backbones.preprocessing import HALF, IMAGENET_MEAN, IMAGENET_STD
from bier_jax.backbones.pretrained import GOOGLENET_FILE, Folder, OnHub, is_hub_name
from bier_jax.errors import UserError, unknown

REGISTERED = "registered"


@dataclasses.dataclass(frozen=True)
class Description:
    """All that is needed to build a backbone and to feed it.

    Attributes:
      name: A hub name, a short name, a folder's last component, or a registered name.
      family: Which trunk it is.
      architecture: The options of that trunk.
      mean: Subtracted from pixels on a scale of 0 to 1.
      std: What they are then divided by.
      size: The usual input, as (height, width).
      resize: What an image is fitted to before the centre crop to `size`.
      fit: "crop" keeps the image's proportions, and "stretch" does not.
      resample: "bicubic" or "bilinear".
      revision: The hub's commit, or "".
      pretrained: Whether it has weights of its own.
      published_as: The public name of those weights, or "".
      folder: Where they lie on this machine. It is neither stored nor compared.
    """

    name: str
    family: str
    architecture: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    mean: tuple[float, float, float] = IMAGENET_MEAN
    std: tuple[float, float, float] = IMAGENET_STD
    size: tuple[int, int] = (224, 224)
    resize: tuple[int, int] = (256, 256)
    fit: str = "crop"
    resample: str = "bicubic"
    revision: str = ""
    pretrained: bool = False
    published_as: str = ""
    folder: str = dataclasses.field(default="", compare=False, repr=False)

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            object.__setattr__(self, field.name, _hashable(getattr(self, field.name)))

    def to_json(self) -> dict[str, Any]:
        stored = {f.name: getattr(self, f.name) for f in dataclasses.fields(self) if f.compare}
        return stored | {"architecture": dict(sorted(self.architecture.items()))}

    @classmethod
    def from_json(cls, record: Mapping[str, Any]) -> "Description":
        return cls(**record)


def _hashable(value: Any) -> Any:
    if isinstance(value, Mapping):
        return FrozenDict({key: _hashable(item) for key, item in value.items()})
    return tuple(value) if isinstance(value, list) else value


# Early model files hold only one of these names, so what each stands for must never change.
_RESNETS = {
    "timm/resnet18.a1_in1k": {"depths": (2, 2, 2, 2), "bottleneck": False},
    "timm/resnet34.a1_in1k": {"depths": (3, 4, 6, 3), "bottleneck": False},
    "timm/resnet50.a1_in1k": {"depths": (3, 4, 6, 3), "bottleneck": True},
    "timm/resnet50.tv_in1k": {"depths": (3, 4, 6, 3), "bottleneck": True},
    "timm/resnet101.a1_in1k": {"depths": (3, 4, 23, 3), "bottleneck": True},
}
_VITS: dict[str, dict[str, Any]] = {
    "timm/vit_small_patch16_224.dino": {"width": 384, "patch": 16},
    "facebook/dinov2-small": {"width": 384, "patch": 14, "layer_scale": True},
    "facebook/dinov2-base": {"width": 768, "patch": 14, "layer_scale": True},
    "google/vit-base-patch16-224": {"width": 768, "patch": 16, "epsilon": 1e-12},
}
_REVISIONS = {
    "timm/resnet18.a1_in1k": "491b427b45c94c7fb0e78b5474cc919aff584bbf",
    "timm/resnet34.a1_in1k": "0e8757122c4c09b15fb9300c0fd09b3fe89e28bf",
    "timm/resnet50.a1_in1k": "767268603ca0cb0bfe326fa87277f19c419566ef",
    "timm/resnet50.tv_in1k": "78f3ecfdb38e06d9b8397f662e7ab8fee96026fa",
    "timm/vit_small_patch16_224.dino": "10e440b8a34dfd657a90f2fcaa988c6b6a2f0da4",
    "facebook/dinov2-small": "ed25f3a31f01632728cabb09d1542f84ab7b0056",
    "facebook/dinov2-base": "f9e44c814b77203eaa57a6bdbbd535f21ede1415",
    "google/vit-base-patch16-224": "3f49326eb077187dfe1c2a2bb15fbd74e6ab91e3",
}
_TAGS = {"resnet18": "a1", "resnet34": "a1", "resnet50": "tv", "resnet101": "a1"}


def _published(name: str, on_hub: str) -> Description:
    family, table = ("resnet", _RESNETS) if on_hub in _RESNETS else ("vit", _VITS)
    fields: dict[str, Any] = {"mean": HALF, "std": HALF} if on_hub.startswith("google/") else {}
    fields |= {"revision": _REVISIONS.get(on_hub, ""), "published_as": on_hub}
    return Description(name, family, table[on_hub], pretrained=True, **fields)


BUILT_IN = {name: _published(name, name) for name in (*_RESNETS, *_VITS)}
BUILT_IN |= {name: _published(name, f"timm/{name}.{tag}_in1k") for name, tag in _TAGS.items()}
BUILT_IN |= {name: Description(name, name, mean=HALF, std=HALF) for name in ("small", "drawings")}
# torchvision's `transform_input` turns ImageNet's normalisation into this one.
BUILT_IN["googlenet"] = Description(
    "googlenet", "googlenet", mean=HALF, std=HALF, pretrained=True, published_as=GOOGLENET_FILE
)

registered: dict[str, tuple[Description, Callable[..., Any]]] = {}


def with_statistics(
    description: Description, mean: float | Sequence[float], std: float | Sequence[float]
) -> Description:
    """`description` with another mean and deviation: one value each, or one for each channel."""
    means, stds = (np.broadcast_to(values, 3).astype(float).tolist() for values in (mean, std))
    return dataclasses.replace(description, mean=means, std=stds)


def describe(name: str) -> Description:
    """The backbone with a registered name, a short name or a hub name, or in a local folder.

    A hub name that is not built in is downloaded, once, since its tensors give its sizes.
    """
    known = BUILT_IN | {key: description for key, (description, _) in registered.items()}
    if name in known:
        return known[name]
    if is_hub_name(name):
        source = OnHub.latest(name)
        fields = checkpoint.read(source)
        return Description(
            name, **fields, revision=source.revision, pretrained=True, published_as=name
        )
    folder = Path(name).expanduser().resolve()
    if not name or not folder.is_dir():
        raise UserError(
            f"{unknown('backbone', name, known)} A folder with a config.json and weights will also "
            "do, or a full name on the Hugging Face hub, such as google/siglip2-base-patch16-224."
        )
    fields = checkpoint.read(Folder(folder))
    return Description(folder.name, **fields, pretrained=True, folder=str(folder))


def _hidden_traits(description: Description) -> dict[str, Any]:
    """What weights were trained with and their shapes do not show."""
    options = description.architecture
    usual = {"heads": options.get("width", 0) // 64, "activation": "gelu", "epsilon": 1e-6}
    traits = {key: options.get(key, value) for key, value in usual.items()}
    return traits | {"mean": description.mean, "std": description.std}


def check_weights(description: Description, weights: str) -> None:
    """Refuses a checkpoint that fits the backbone, but would compute something else in it."""
    if not (is_hub_name(weights) or Path(weights).expanduser().is_dir()):
        return
    try:
        theirs = _hidden_traits(describe(weights))
    except (NotFound, ConnectionError):  # Weights need no config beside them.
        return
    for key, ours in _hidden_traits(description).items():
        if theirs[key] != ours:
            raise UserError(
                f"The weights {weights} need {key}={theirs[key]}, and '{description.name}' has "
                f"{ours}. Give them as the backbone, not as its weights."
            )


def released(name: str, mean: Sequence[float], std: Sequence[float]) -> Description:
    """The backbone of a model file of format 1 or 2, which stores only these three."""
    return with_statistics(BUILT_IN.get(name, Description(name, REGISTERED)), mean, std)
