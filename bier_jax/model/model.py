"""A model: what it is made of, and the one path from pixels to vectors."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bier_jax import mesh
from bier_jax.backbones.backbone import Backbone, build_backbone
from bier_jax.core.similarity import ensemble_embedding, l2_normalize
from bier_jax.data.augment import centre_crop
from bier_jax.data.decode import Geometry

HIGHEST = jax.lax.Precision.HIGHEST


@dataclasses.dataclass(frozen=True)
class Extractor:
    """Everything but the weights that decides an image's features."""

    backbone: str
    pooling: tuple[str, ...] = ("auto",)
    resize: int = 256
    size: int = 224
    fit: str = "crop"
    flip_average: bool = False
    # The features of this many quarter turns of an image, side by side. No cache holds more than 1.
    turns: int = dataclasses.field(default=1, repr=False)

    @property
    def geometry(self) -> Geometry:
        return Geometry(self.resize, self.fit)

    def module(self, dtype: Any = jnp.float32, **training: Any) -> Backbone:
        return build_backbone(self.backbone, pooling=self.pooling, dtype=dtype, **training)

    def widths(self, variables: Any) -> list[int]:
        """The number of features that each pooling gives for one turn."""
        pixels = jax.ShapeDtypeStruct((1, self.size, self.size, 3), np.uint8)
        return [part.shape[1] for part in jax.eval_shape(self.module().apply, variables, pixels)]

    def images_per_pass(self) -> int:
        """Enough images to fill an accelerator; on a CPU, few enough to stay in its cache."""
        # A default batch: a GPU has tuned its convolutions for that many already.
        views = (8 if mesh.on_cpu() else 128) * 224**2 // max(self.size, 32) ** 2
        return max(1, views // (self.turns * (1 + self.flip_average)))

    def features(self, variables: Any, pixels: Array, dtype: Any = jnp.float32) -> Array:
        """(N, D) features of decoded uint8 images, of side `resize` or already cropped."""
        views = centre_crop(pixels, self.size)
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


@dataclasses.dataclass(frozen=True)
class Model:
    """A backbone and its head. With no head, the vectors are the backbone's own features."""

    extractor: Extractor
    variables: dict[str, Any]  # The backbone's "params" and "batch_stats".
    head: dict[str, Any]  # "mean" (D,) and "kernel" (D, width), or empty.
    group_sizes: tuple[int, ...]
    weighting: str = "score"

    def vectors(self, features: Array | np.ndarray) -> Array:
        options = mesh.compiler_options(brief=True)
        compiled = jax.jit(project, static_argnums=(2, 3), compiler_options=options)
        return compiled(self.head, features, self.group_sizes, self.weighting)


def project(
    head: dict[str, Any], features: Array, group_sizes: tuple[int, ...], weighting: str
) -> Array:
    if not head:
        return l2_normalize(features)
    kernel = head["kernel"][:, : sum(group_sizes)]
    outputs = jnp.matmul(features - head["mean"], kernel, precision=HIGHEST)
    return ensemble_embedding(outputs, group_sizes=group_sizes, weighting=weighting)
