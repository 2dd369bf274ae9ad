"""What each effort tries. It follows from the data's size and the kind of device, not the clock."""

import dataclasses

from bier_jax import mesh

# Tried after the config's own, with what a pass costs beside DINOv2-S.
COSTLIER_BACKBONES = {"google/siglip2-base-patch16-224": 2.5}


@dataclasses.dataclass(frozen=True)
class Tuning:
    """Lengths are numbers of images, so that a batch of another size costs the same."""

    scale: float | None  # Of the config's backbone's side. None tunes the chosen view itself.
    batch: int
    trial: int
    budget: int  # Data of a usual size gets this many, over both fits.
    validated: int  # The most images in a fold's gallery, and of its new classes.

    def images(self, photos: int) -> int:
        """Few photos are soon learnt by heart, and very many are each worth a few looks."""
        return max(min(self.budget, 20 * photos), 3 * photos, 2 * self.trial)


@dataclasses.dataclass(frozen=True)
class Effort:
    samples: tuple[int, ...]  # Backbones that one sample cannot tell apart meet on the next.
    backbones: dict[str, float]
    tries_costly_views: bool
    tuning: Tuning | None


_QUICK = Effort((96,), {}, tries_costly_views=False, tuning=None)
_ON_CPU = {
    "quick": _QUICK,
    "normal": Effort(
        (96, 192),
        COSTLIER_BACKBONES,
        tries_costly_views=False,
        tuning=Tuning(scale=0.54, batch=32, trial=768, budget=8_500, validated=128),
    ),
    "thorough": Effort(
        (192, 384, 768),
        COSTLIER_BACKBONES,
        tries_costly_views=True,
        tuning=Tuning(scale=0.7, batch=32, trial=2048, budget=40_000, validated=256),
    ),
}
_ON_ACCELERATOR = {
    "quick": _QUICK,
    "normal": Effort(
        (384, 1024),
        COSTLIER_BACKBONES,
        tries_costly_views=True,
        tuning=Tuning(scale=None, batch=64, trial=4096, budget=60_000, validated=1024),
    ),
    "thorough": Effort(
        (1024, 4096),
        COSTLIER_BACKBONES,
        tries_costly_views=True,
        tuning=Tuning(scale=None, batch=64, trial=16_384, budget=300_000, validated=2048),
    ),
}


def effort_named(name: str) -> Effort:
    return (_ON_CPU if mesh.on_cpu() else _ON_ACCELERATOR)[name]
