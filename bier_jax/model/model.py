"""A model: what it is made of, and the one path from features to vectors."""

import dataclasses
import functools
import hashlib
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bier_jax import mesh
from bier_jax.backbones.backbone import initial_variables
from bier_jax.backbones.description import REGISTERED
from bier_jax.core.similarity import ensemble_embedding, l2_normalize
from bier_jax.model.extractor import Extractor, ImageExtractor, samples


class Strangers(NamedTuple):
    """How near photos of classes that a fit never saw came to the photos that it was fitted on."""

    scores: np.ndarray  # (N, learners): each photo's top score, under the first 1, 2... learners.
    classes: np.ndarray  # (N,) numbers.
    searched: np.ndarray  # (1,): how many photos they were compared with.
    is_tuned: np.ndarray  # (1,): whether the fit changed the backbone.


@dataclasses.dataclass(frozen=True, eq=False)
class Model:
    """A backbone and its head. With no head, the vectors are the backbone's own features."""

    extractor: Extractor
    variables: dict[str, Any]  # The backbone's "params" and "batch_stats".
    head: dict[str, Any]  # "mean" (D,) and "kernel" (D, width), or empty.
    group_sizes: tuple[int, ...]
    weighting: str = "score"
    trained_on: np.ndarray | None = None  # The `content_keys` of its training images, if known.
    strangers: Strangers | None = None  # Of this fit or the one before it, if its run had any.

    @functools.cached_property
    def probe(self) -> list[float]:
        """A few numbers that show what registered code computes, which no description can."""
        extractor = self.extractor
        if not (isinstance(extractor, ImageExtractor) and extractor.backbone.family == REGISTERED):
            return []
        # A new function, since JAX would otherwise reuse what it traced of earlier code.
        compute = jax.jit(lambda variables, pixels: extractor.features(variables, pixels))
        features = compute(self.variables, samples(extractor.inputs(4)))
        mixture = np.random.default_rng(0).standard_normal((features.size, 16))
        return (np.asarray(features, np.float64).ravel() @ mixture).tolist()

    def project(self, head: dict[str, Any], features: Array) -> Array:
        """The vectors under `head`, which is this model's own or a traced copy."""
        return _project(head, features, self.group_sizes, self.weighting)

    def vectors(self, features: np.ndarray) -> np.ndarray:
        options = mesh.compiler_options(brief=True)
        compiled = jax.jit(_project, static_argnums=(2, 3), compiler_options=options)
        return np.asarray(compiled(self.head, features, self.group_sizes, self.weighting))


def untrained_model(extractor: Extractor, weights: str = "", seed: int = 0) -> Model:
    """A backbone under its own weights, or those that `weights` names, with no head."""
    variables = {}
    if isinstance(extractor, ImageExtractor):
        size, key = extractor.backbone.size, jax.random.key(seed)
        variables = initial_variables(extractor.module(), image_size=size, weights=weights, key=key)
    width = sum(extractor.widths(variables))
    return Model(extractor, jax.device_get(variables), {}, (width,), trained_on=np.zeros(0, "u8"))


def digest(arrays: Any, text: str = "") -> str:
    """The identity of weights, wherever they came from."""
    hashed = hashlib.sha256(text.encode())
    for array in jax.tree.leaves(arrays):
        hashed.update(np.ascontiguousarray(array).data)
    return hashed.hexdigest()[:16]


def _project(
    head: dict[str, Any], features: Array, group_sizes: tuple[int, ...], weighting: str
) -> Array:
    if not head:
        return l2_normalize(features)
    kernel = head["kernel"][:, : sum(group_sizes)]
    outputs = jnp.matmul(features - head["mean"], kernel, precision=jax.lax.Precision.HIGHEST)
    return ensemble_embedding(outputs, group_sizes=group_sizes, weighting=weighting)
