"""Random views of a batch of stored images, made inside the training step."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike


@dataclasses.dataclass(frozen=True)
class Augmentation:
    """How training views differ from the stored images. The defaults only crop at random."""

    flip: bool = False
    min_area: float = 1.0  # Below 1, the crop's area and shape vary and it is resized.
    distortion: float = 0.0  # The strength of a random rotation, shear, scale and shift.
    turned_classes: bool = False  # Each quarter turn and mirror image is a class of its own.

    @property
    def class_variants(self) -> int:
        return 8 if self.turned_classes else 1


def centre_crop(images: Array, size: int) -> Array:
    start = (images.shape[1] - size) // 2
    return images[:, start : start + size, start : start + size]


def augment(
    key: Array, images: Array, labels: Array, size: int, how: Augmentation, dtype: DTypeLike
) -> tuple[Array, Array]:
    """Views (N, size, size, 3) in 0..255 of square uint8 `images`, and their labels."""
    turn_key, view_key = jax.random.split(key)
    if how.turned_classes:
        # One variant per class and batch, so that its images stay positives of each other.
        draw = jax.vmap(lambda y: jax.random.randint(jax.random.fold_in(turn_key, y), (), 0, 8))
        variant = draw(labels)
        images, labels = jax.vmap(_turn)(images, variant), labels * 8 + variant
    uniform = jax.random.uniform(view_key, (len(images), 7))
    mirrored = (uniform[:, 0] < 0.5) & how.flip
    if how.distortion:
        views = jax.vmap(lambda x, u: _distort(x, u, size, how.distortion))(images, uniform[:, 1:])
        views = jnp.where(mirrored[:, None, None, None], views[:, :, ::-1], views)
    else:
        views = _crop(images, uniform[:, 1:], mirrored, size, how.min_area, dtype)
    return views, labels


def _turn(image: Array, variant: Array) -> Array:
    image = jnp.where(variant & 1, image[::-1], image)
    image = jnp.where(variant & 2, image[:, ::-1], image)
    return jnp.where(variant & 4, image.swapaxes(0, 1), image)


def _crop(
    images: Array, uniform: Array, mirrored: Array, size: int, min_area: float, dtype: DTypeLike
) -> Array:
    """Crops, resizes and flips with two matrix products, which accelerators do fastest."""
    stored = images.shape[1]
    if min_area < 1:
        side = stored * jnp.sqrt(min_area + (1 - min_area) * uniform[:, 0])
        stretch = (4 / 3) ** (uniform[:, 1] - 0.5)
        extents = jnp.minimum(jnp.stack([side * stretch, side / stretch], axis=1), stored)
    else:
        extents = jnp.full((len(images), 2), size, jnp.float32)
    starts = jnp.minimum(jnp.floor(uniform[:, 2:4] * (stored - extents + 1)), stored - extents)

    def interpolation(axis: int, ticks: Array) -> Array:
        source = starts[:, axis, None] + (ticks + 0.5) * extents[:, axis, None] / size - 0.5
        distance = jnp.abs(jnp.clip(source, 0, stored - 1)[..., None] - jnp.arange(stored))
        return jnp.maximum(1 - distance, 0).astype(dtype)

    ticks = jnp.arange(size)
    rows = interpolation(0, ticks)
    columns = interpolation(1, jnp.where(mirrored[:, None], ticks[::-1], ticks))
    views = jnp.einsum("nyh,nhwc->nywc", rows, images.astype(dtype))
    return jnp.einsum("nxw,nywc->nyxc", columns, views)


def _distort(image: Array, uniform: Array, size: int, strength: float) -> Array:
    signed = strength * (2 * uniform - 1)
    matrix = jnp.eye(2) + signed[:4].reshape(2, 2)
    grid = jnp.mgrid[:size, :size] - (size - 1) / 2
    centre = (image.shape[0] - 1) / 2 + signed[4:] * size / 2
    source = (matrix[:, :, None, None] * grid).sum(1) + centre[:, None, None]

    def sample(plane: Array) -> Array:
        return jax.scipy.ndimage.map_coordinates(plane, list(source), order=1, mode="nearest")

    return jax.vmap(sample, in_axes=2, out_axes=2)(image.astype(jnp.float32))
