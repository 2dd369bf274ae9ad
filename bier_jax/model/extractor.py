"""From a model's input to its features: a backbone over images, or vectors as they come."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bier_jax import mesh
from bier_jax.backbones.backbone import Backbone, build_backbone
from bier_jax.backbones.description import Description
from bier_jax.data.augment import centre_crop
from bier_jax.data.decode import Geometry
from bier_jax.errors import UserError

# These say what a backbone is called, and not what it computes.
NAMING_KEYS = ("name", "revision", "pretrained", "published_as")


@dataclasses.dataclass(frozen=True)
class ImageExtractor:
    """Everything but the weights that decides an image's features."""

    backbone: Description  # With the preprocessing that this model uses.
    pooling: tuple[str, ...] = ("auto",)
    flip_average: bool = False
    turns: int = 1  # The features of this many quarter turns of an image, side by side.

    @property
    def geometry(self) -> Geometry:
        return Geometry(self.backbone.resize, self.backbone.fit, self.backbone.resample)

    @property
    def preprocessing(self) -> dict[str, Any]:
        """As the settings of a config's `image`, in which a square is one side."""
        sides = {"resize": self.backbone.resize, "size": self.backbone.size}
        shown = {key: h if h == w else [h, w] for key, (h, w) in sides.items()}
        return shown | {"fit": self.backbone.fit}

    def inputs(self, count: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((count, *self.geometry.shape), np.uint8)

    def inputs_per_pass(self) -> int:
        """Enough images to fill an accelerator; on a CPU, few enough to stay in its cache."""
        # A default batch: a GPU has tuned its convolutions for that many already.
        area = max(self.backbone.size[0] * self.backbone.size[1], 32**2)
        views = (8 if mesh.on_cpu() else 128) * 224**2 // area
        return max(1, views // (self.turns * (1 + self.flip_average)))

    def module(self, dtype: Any = jnp.float32, **training: Any) -> Backbone:
        return build_backbone(self.backbone, pooling=self.pooling, dtype=dtype, **training)

    def widths(self, variables: Any) -> list[int]:
        """The number of features that each pooling gives for one turn."""
        pixels = jax.ShapeDtypeStruct((1, *self.backbone.size, 3), np.uint8)
        return [part.shape[1] for part in jax.eval_shape(self.module().apply, variables, pixels)]

    def features(self, variables: Any, pixels: Array, dtype: Any = jnp.float32) -> Array:
        """(N, D) features of decoded uint8 images."""
        views = centre_crop(pixels, self.backbone.size)
        if self.turns > 1:
            views = jnp.concatenate([jnp.rot90(views, k, (1, 2)) for k in range(self.turns)])
        if self.flip_average:
            views = jnp.concatenate([views, views[:, :, ::-1]])
        # Float32 should mean float32 on an accelerator too.
        with jax.default_matmul_precision("highest" if dtype == jnp.float32 else "default"):
            parts: Any = self.module(dtype).apply(variables, views)
        features = jnp.concatenate(parts, axis=-1)
        if self.flip_average:
            upright, mirrored = jnp.split(features, 2)
            features = (upright + mirrored) / 2
        return jnp.concatenate(jnp.split(features, self.turns), axis=-1)

    def computation(self, probe: list[float]) -> str:
        """With the weights, this decides the features of any one pooling."""
        described = self.backbone.to_json()
        shape = {key: value for key, value in described.items() if key not in NAMING_KEYS}
        return repr((shape, self.flip_average, self.turns, probe))


@dataclasses.dataclass(frozen=True)
class VectorExtractor:
    """Stands for a backbone that ran elsewhere: the inputs are the features."""

    width: int
    made_by: str = ""  # The `model_id` of the vectors that the head was fitted on, if known.

    @property
    def preprocessing(self) -> dict[str, Any]:
        return {}

    def checked(self, vectors: Any, made_by: str = "") -> np.ndarray:
        """(N, width) float32, from one vector or many."""
        if self.made_by and made_by and made_by != self.made_by:
            raise UserError(f"This model takes vectors of model {self.made_by}, not of {made_by}.")
        array = np.atleast_2d(vectors)
        if array.shape[1:] == (self.width,) and np.can_cast(array.dtype, "f8", "same_kind"):
            with np.errstate(over="ignore"):
                array = array.astype(np.float32, copy=False)
            if np.isfinite(array).all():
                return array
        raise self.refusal

    @property
    def refusal(self) -> UserError:
        return UserError(
            f"This model was trained on vectors, and takes rows of {self.width} finite "
            "numbers: an array, or one .npz file of them."
        )

    def inputs(self, count: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((count, self.width), np.float32)

    def inputs_per_pass(self) -> int:
        return 1024

    def widths(self, variables: Any) -> list[int]:
        return [self.width]

    def features(self, variables: Any, vectors: Array, dtype: Any = jnp.float32) -> Array:
        return vectors


Extractor = ImageExtractor | VectorExtractor


def samples(like: jax.ShapeDtypeStruct) -> np.ndarray:
    """Fixed inputs. Images are noisy patches of colour: networks map all plain noise alike."""
    random = np.random.default_rng(0)
    if like.ndim == 2:
        return random.standard_normal(like.shape, np.float32)
    rows, columns = (np.arange(side) * 4 // side for side in like.shape[1:3])
    colours = random.integers(-32, 256, (like.shape[0], 4, 4, 3))[:, rows][:, :, columns]
    return (colours + random.integers(0, 32, colours.shape)).clip(0, 255).astype(np.uint8)


def same_probe(found: list[float], stored: list[float]) -> bool:
    """Whether two probes differ by no more than two machines' rounding."""
    return len(found) == len(stored) and bool(
        np.linalg.norm(np.subtract(found, stored)) <= 2e-4 * np.linalg.norm(stored)
    )
