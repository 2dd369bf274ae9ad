"""Random views of a batch of stored images, made inside the training step."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from bier_jax.data.decode import Size, sides
from bier_jax.errors import UserError


@dataclasses.dataclass(frozen=True)
class Augmentation:
    """How training views differ from the stored images. The defaults only crop at random."""

    flip: bool = False
    min_area: float = 1.0  # Below 1, the crop's area and shape vary and it is resized.
    distortion: float = 0.0  # The strength of a random rotation, shear, scale and shift.
    lighting: float = 0.0  # The strength of a random change of contrast and brightness.
    turned_classes: bool = False  # Each quarter turn and mirror image is a class of its own.

    @property
    def class_variants(self) -> int:
        return 8 if self.turned_classes else 1


def centre_crop(images: Array, size: Size) -> Array:
    height, width = sides(size)
    top, left = (images.shape[1] - height) // 2, (images.shape[2] - width) // 2
    return images[:, top : top + height, left : left + width]


def augment(
    key: Array, images: Array, labels: Array, size: Size, how: Augmentation, dtype: DTypeLike
) -> tuple[Array, Array]:
    """Views (N, height, width, 3) in 0..255 of uint8 `images`, and their labels."""
    size = sides(size)
    turn_key, view_key = jax.random.split(key)
    if how.turned_classes:
        if images.shape[1] != images.shape[2]:
            raise UserError(
                f"Images of {images.shape[1]} x {images.shape[2]} pixels cannot be given quarter "
                "turns. Use a square size, or switch turned_classes off."
            )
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
    if how.lighting:
        views = _light(views, jax.random.fold_in(view_key, 1), how.lighting)
    return views, labels


def _light(views: Array, key: Array, strength: float) -> Array:
    signed = strength * jax.random.uniform(key, (2, len(views), 1, 1, 1), minval=-1)
    contrast, brightness = jnp.exp(signed[0]), jnp.exp(signed[1] / 2)
    mean = views.mean((1, 2, 3), jnp.float32, keepdims=True)
    return jnp.clip((views - mean) * contrast + mean * brightness, 0, 255).astype(views.dtype)


def _turn(image: Array, variant: Array) -> Array:
    image = jnp.where(variant & 1, image[::-1], image)
    image = jnp.where(variant & 2, image[:, ::-1], image)
    return jnp.where(variant & 4, image.swapaxes(0, 1), image)


def _crop(
    images: Array,
    uniform: Array,
    mirrored: Array,
    size: tuple[int, int],
    min_area: float,
    dtype: DTypeLike,
) -> Array:
    """Crops, resizes and flips with two matrix products, which accelerators do fastest."""
    stored = jnp.array(images.shape[1:3], jnp.float32)
    if min_area < 1:
        height, width = stored[:, None] * jnp.sqrt(min_area + (1 - min_area) * uniform[:, 0])
        stretch = (4 / 3) ** (uniform[:, 1] - 0.5)
        extents = jnp.minimum(jnp.stack([height * stretch, width / stretch], axis=1), stored)
    else:
        extents = jnp.full((len(images), 2), jnp.array(size, jnp.float32))
    starts = jnp.minimum(jnp.floor(uniform[:, 2:4] * (stored - extents + 1)), stored - extents)

    def interpolation(axis: int, ticks: Array) -> Array:
        length = images.shape[1 + axis]
        source = starts[:, axis, None] + (ticks + 0.5) * extents[:, axis, None] / size[axis] - 0.5
        distance = jnp.abs(jnp.clip(source, 0, length - 1)[..., None] - jnp.arange(length))
        return jnp.maximum(1 - distance, 0).astype(dtype)

    rows = interpolation(0, jnp.arange(size[0]))
    ticks = jnp.arange(size[1])
    columns = interpolation(1, jnp.where(mirrored[:, None], ticks[::-1], ticks))
    views = jnp.einsum("nyh,nhwc->nywc", rows, images.astype(dtype))
    return jnp.einsum("nxw,nywc->nyxc", columns, views)


def _distort(image: Array, uniform: Array, size: tuple[int, int], strength: float) -> Array:
    signed = strength * (2 * uniform - 1)
    matrix = jnp.eye(2) + signed[:4].reshape(2, 2)
    extent, stored = np.array(size), np.array(image.shape[:2])
    grid = jnp.mgrid[: size[0], : size[1]] - (extent[:, None, None] - 1) / 2
    centre = (stored - 1) / 2 + signed[4:] * (extent / 2)
    source = (matrix[:, :, None, None] * grid).sum(1) + centre[:, None, None]

    def sample(plane: Array) -> Array:
        return jax.scipy.ndimage.map_coordinates(plane, list(source), order=1, mode="nearest")

    return jax.vmap(sample, in_axes=2, out_axes=2)(image.astype(jnp.float32))
