"""What a backbone is: its architecture, how its input is prepared, and whose weights it has."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from flax.core import FrozenDict

from bier_jax.backbones import checkpoint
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


def _published(name: str, revision: str, family: str, **architecture: Any) -> Description:
    return Description(
        name, family, architecture, revision=revision, pretrained=True, published_as=name
    )


def _resnet(tag: str, revision: str, depths: tuple[int, ...], bottleneck: bool) -> Description:
    return _published(f"timm/resnet{tag}", revision, "resnet", depths=depths, bottleneck=bottleneck)


# Early model files hold only one of these names, so what each stands for must never change.
_PUBLISHED = (
    _resnet("18.a1_in1k", "491b427b45c94c7fb0e78b5474cc919aff584bbf", (2, 2, 2, 2), False),
    _resnet("34.a1_in1k", "0e8757122c4c09b15fb9300c0fd09b3fe89e28bf", (3, 4, 6, 3), False),
    _resnet("50.a1_in1k", "767268603ca0cb0bfe326fa87277f19c419566ef", (3, 4, 6, 3), True),
    _resnet("50.tv_in1k", "78f3ecfdb38e06d9b8397f662e7ab8fee96026fa", (3, 4, 6, 3), True),
    _resnet("101.a1_in1k", "", (3, 4, 23, 3), True),
    _published(
        "timm/vit_small_patch16_224.dino",
        "10e440b8a34dfd657a90f2fcaa988c6b6a2f0da4",
        "vit",
        width=384,
        patch=16,
    ),
    _published(
        "facebook/dinov2-small",
        "ed25f3a31f01632728cabb09d1542f84ab7b0056",
        "vit",
        width=384,
        patch=14,
        layer_scale=True,
    ),
    _published(
        "facebook/dinov2-base",
        "f9e44c814b77203eaa57a6bdbbd535f21ede1415",
        "vit",
        width=768,
        patch=14,
        layer_scale=True,
    ),
    dataclasses.replace(
        _published(
            "google/vit-base-patch16-224",
            "3f49326eb077187dfe1c2a2bb15fbd74e6ab91e3",
            "vit",
            width=768,
            patch=16,
            epsilon=1e-12,
        ),
        mean=HALF,
        std=HALF,
    ),
)
_BUILT_IN = {description.name: description for description in _PUBLISHED}
_BUILT_IN |= {
    name: dataclasses.replace(_BUILT_IN[f"timm/{name}.{tag}_in1k"], name=name)
    for name, tag in (
        ("resnet18", "a1"),
        ("resnet34", "a1"),
        ("resnet50", "tv"),
        ("resnet101", "a1"),
    )
}
_BUILT_IN |= {name: Description(name, name, mean=HALF, std=HALF) for name in ("small", "drawings")}
# torchvision's `transform_input` turns ImageNet's normalisation into this one.
_BUILT_IN["googlenet"] = Description(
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
    known = _BUILT_IN | {key: description for key, (description, _) in registered.items()}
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
            f"{unknown('backbone', name, known)} A name on the Hugging Face hub will also do, or "
            "a folder with a config.json and weights."
        )
    fields = checkpoint.read(Folder(folder))
    return Description(folder.name, **fields, pretrained=True, folder=str(folder))


def released(name: str, mean: Sequence[float], std: Sequence[float]) -> Description:
    """The backbone of a model file of format 1 or 2, which stores only these three."""
    return with_statistics(_BUILT_IN.get(name, Description(name, REGISTERED)), mean, std)
