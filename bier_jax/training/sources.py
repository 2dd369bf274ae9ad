"""What the step reads: features, if the backbone is frozen, or else images."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Generator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bier_jax.backbones.backbone import Backbone, trainable
from bier_jax.core.whitening import Start, map_features
from bier_jax.data.augment import Augmentation, augment
from bier_jax.mesh import Devices
from bier_jax.model.images import Images
from bier_jax.training.corpus import ImageCorpus, Part

Sampler = Callable[[int], np.ndarray]  # From a step to positions in a part.
Variables = dict[str, Any]


class Batch(NamedTuple):
    """Rows of `data`, which stays on the devices; or, with no `rows`, all of `data`."""

    data: Any
    rows: Any
    labels: Any


@dataclasses.dataclass(frozen=True)
class FeatureSource:
    """Features that have passed the start's fixed map, once and for all."""

    devices: Devices
    class_variants = 1

    def tuned(self, variables: Variables) -> Variables:
        """Those of a backbone's variables that training carries."""
        return {"params": {}, "batch_stats": {}}

    def whole(self, untrained: Variables, tuned: Variables) -> Variables:
        return untrained

    def trainable(self, params: Any) -> Any:
        return {}

    def fixed_map(self, start: Start) -> tuple[Any, ...]:
        """What `encode` needs of the start."""
        return ()

    def data_like(self, part: Part, start: Start) -> jax.ShapeDtypeStruct:
        """The shape of what stays on the devices."""
        return jax.ShapeDtypeStruct((len(part.rows), len(start.kernel)), np.float32)

    def batches(
        self, part: Part, sampler: Sampler, *, start: Start, steps: range
    ) -> Generator[Batch, None, None]:
        mapped = self.devices.place(map_features(part.features, start.mean, start.projection))
        for chosen in map(sampler, steps):
            yield Batch(mapped, *_shared_out(self.devices, chosen, part.classes[chosen]))

    def encode(
        self, variables: Variables, features: Array, labels: Array, **_: Any
    ) -> tuple[Array, Array, Any]:
        """The inputs of `W`, their labels, and the backbone's new statistics."""
        return features, labels, {}


@dataclasses.dataclass(frozen=True)
class ImageSource:
    """Images, which the step augments and passes through the backbone."""

    devices: Devices
    backbone: Backbone
    augmentation: Augmentation

    @property
    def class_variants(self) -> int:
        return self.augmentation.class_variants

    def tuned(self, variables: Variables) -> Variables:
        return variables

    def whole(self, untrained: Variables, tuned: Variables) -> Variables:
        return tuned

    def trainable(self, params: Any) -> Any:
        return trainable(self.backbone, params)

    def fixed_map(self, start: Start) -> tuple[Any, ...]:
        return start.mean, start.projection

    def data_like(self, part: Part, start: Start) -> jax.ShapeDtypeStruct | None:
        """None if the images do not stay on the devices."""
        images = _images(part)
        return jax.ShapeDtypeStruct(images.shape, np.uint8) if images.resident else None

    def batches(
        self, part: Part, sampler: Sampler, *, start: Start, steps: range
    ) -> Generator[Batch, None, None]:
        images, share_out = _images(part), functools.partial(_shared_out, self.devices)
        if images.resident:
            for chosen in map(sampler, steps):
                yield Batch(
                    images.resident_pixels, *share_out(part.rows[chosen], part.classes[chosen])
                )
            return
        stream = images.batches(lambda step: part.rows[sampler(step)], steps.start, steps.stop)
        with contextlib.closing(stream):
            for step, pixels in zip(steps, stream, strict=True):
                yield Batch(pixels, None, *share_out(part.classes[sampler(step)]))

    def encode(
        self, variables: Variables, pixels: Array, labels: Array, *, key: Array, fixed_map: Any
    ) -> tuple[Array, Array, Any]:
        backbone = self.backbone
        views, labels = augment(
            key, pixels, labels, backbone.description.size, self.augmentation, backbone.dtype
        )
        parts, changed = backbone.apply(
            variables,
            jax.lax.with_sharding_constraint(views, self.devices.by_row),
            train=True,
            rngs={"dropout": jax.random.fold_in(key, 2)},
            mutable=["batch_stats"],
        )
        inputs = map_features(jnp.concatenate(parts, -1), *fixed_map)
        return inputs, labels, changed.get("batch_stats", variables["batch_stats"])


Source = FeatureSource | ImageSource


def _shared_out(devices: Devices, *batches: np.ndarray) -> list[Array]:
    """Integers that every host knows, with each device holding its own rows."""
    return [devices.join_rows(devices.own_rows(batch).astype(np.int32)) for batch in batches]


def _images(part: Part) -> Images:
    assert isinstance(part.corpus, ImageCorpus)
    return part.corpus.images
