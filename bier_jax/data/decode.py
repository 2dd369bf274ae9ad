"""The one decoder: any image to an upright uint8 RGB array of one size."""

import dataclasses
import functools
import itertools
import math
import os
import threading
from typing import IO, Any

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from bier_jax.data.colours import from_array, opaque
from bier_jax.data.image_files import NeedsHeic, loaded, open_encoded
from bier_jax.data.records import Box
from bier_jax.data.repair import repairs
from bier_jax.errors import UserError, unknown

ImageLike = str | os.PathLike[str] | bytes | IO[bytes] | Image.Image | np.ndarray
Size = int | tuple[int, int]
"""The side of a square, or a height and a width."""

FITS = ("crop", "pad", "stretch")
FILTERS = {"bicubic": Image.Resampling.BICUBIC, "bilinear": Image.Resampling.BILINEAR}
# JPEG's own shrinking aliases, so the resampling filter is left at least this factor to do.
_DRAFT_MARGIN = 2
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_SIDEWAYS = (5, 6, 7, 8)
_FLIPS_X = (2, 3, 6, 7)
_FLIPS_Y = (3, 4, 7, 8)
# A batch may hold the same open file twice.
_one_reader = threading.Lock()


class BrokenImage(UserError):
    """An image that cannot be used. The message names it."""


class _BoxOutside(ValueError):
    """No fault of the file, so no reason to repair it."""


def sides(size: Size) -> tuple[int, int]:
    """The height and the width."""
    height, width = np.broadcast_to(size, 2).tolist()
    return height, width


@dataclasses.dataclass(frozen=True)
class Geometry:
    """How an image becomes `size` pixels.

    `crop` keeps the centre, `pad` keeps everything and adds white, `stretch` distorts.
    """

    size: Size
    fit: str = "crop"
    resample: str = "bicubic"

    def __post_init__(self) -> None:
        if self.fit not in FITS:
            raise unknown("image fit", self.fit, FITS)
        if self.resample not in FILTERS:
            raise unknown("resampling filter", self.resample, FILTERS)
        if min(self.shape) < 1:
            raise UserError(f"The image size is {self.size}. Use 1 pixel or more.")

    @functools.cached_property
    def shape(self) -> tuple[int, int, int]:
        return *sides(self.size), 3


def is_one_image(value: Any) -> bool:
    """Whether `value` stands for one image, as against a collection of them."""
    return (
        _is_encoded(value) or isinstance(value, Image.Image) or getattr(value, "ndim", 0) in (2, 3)
    )


def decode(
    image: ImageLike, geometry: Geometry, box: Box | None = None, *, name: str = ""
) -> np.ndarray:
    """Decodes `image`, or the `box` in it, to uint8 of `geometry.shape`.

    Args:
      image: a path, a file's bytes, a file open in binary mode, a PIL image, or an array of
        height x width (x 1 to 4 channels) in uint8, uint16, bool, or floats from 0 to 1.
      geometry: the size and fit of the result.
      box: left, top, right and bottom in the upright image; cut where it passes the edge.
      name: what errors call an image that is not a path.
    """
    if not (_is_encoded(image) or isinstance(image, Image.Image | np.ndarray)):
        raise UserError(
            f"Cannot read a {type(image).__name__} as an image. "
            "Give a path, bytes, an open file, a PIL image or a NumPy array."
        )
    path = image if isinstance(image, str | os.PathLike) else getattr(image, "name", None)
    name = name or (os.fspath(path) if isinstance(path, str | os.PathLike) else "The image")
    try:
        if isinstance(image, np.ndarray):
            image = from_array(image)
        if isinstance(image, Image.Image):
            image.load()
            return _fit(*_region(image, box, image.size, scale=1), geometry)
        return _decode_or_repair(_read(image), geometry, box)
    except NeedsHeic:
        raise UserError(
            f"{name} is a HEIC image. Install the extra: pip install 'bier_jax[heic]'"
        ) from None
    except MemoryError:
        raise
    except Exception as error:  # Pillow's decoders raise many kinds on damaged files.
        raise broken_image(name, error) from error


def upright_size(data: bytes, box: Box | None = None) -> tuple[float, float]:
    """The height and width of an encoded image, or of the `box` in it, from its header."""
    image = open_encoded(data)
    left, top, right, bottom = _within(box, image.size, _orientation(image))
    return bottom - top, right - left


def broken_image(name: str, error: Exception) -> BrokenImage:
    if isinstance(error, UnidentifiedImageError):
        reason = "it is empty, damaged or not an image"
    else:
        reason = getattr(error, "strerror", None) or str(error) or type(error).__name__
    return BrokenImage(f"{name} cannot be read: {reason.rstrip('.')}.")


def _is_encoded(value: Any) -> bool:
    kinds = str | os.PathLike | bytes | bytearray | memoryview
    return isinstance(value, kinds) or hasattr(value, "read")


def _read(source: Any) -> bytes:
    """All of the file, even if it is open at its end, as one that was just written is."""
    if isinstance(source, str | os.PathLike):
        with open(source, "rb") as file:
            return file.read()
    if not hasattr(source, "read"):
        return bytes(source)
    if hasattr(source, "encoding"):
        raise ValueError("it is open as text; open it with mode 'rb'")
    if not (hasattr(source, "seekable") and source.seekable()):
        return source.read()
    with _one_reader:
        position = source.tell()
        source.seek(0)
        data = source.read()
        source.seek(position)
    return data


def _decode_or_repair(data: bytes, geometry: Geometry, box: Box | None) -> np.ndarray:
    faults = []
    for version in itertools.chain([data], repairs(data)):
        try:
            return _decode_file(version, geometry, box)
        except (_BoxOutside, MemoryError):
            raise
        except Exception as error:
            faults.append(error)
    raise faults[0]


def _decode_file(data: bytes, geometry: Geometry, box: Box | None) -> np.ndarray:
    image = open_encoded(data)
    size, shrink = image.size, 1
    if image.format in ("JPEG", "MPO"):
        left, top, right, bottom = _within(box, size, _orientation(image))
        rows, columns, _ = geometry.shape
        limiting = max if geometry.fit == "pad" else min
        shrink = int(limiting((right - left) / columns, (bottom - top) / rows) / _DRAFT_MARGIN)
    with loaded(image, data, shrink) as (pixels, scale):
        # Some formats turn themselves upright as they load.
        return _fit(*_region(pixels, box, pixels.size if scale == 1 else size, scale), geometry)


def _within(box: Box | None, stored_size: tuple[int, int], orientation: int) -> Box:
    """The part of `box` that lies in the upright image."""
    width, height = stored_size[::-1] if orientation in _SIDEWAYS else stored_size
    left, top, right, bottom = box if box is not None else (0, 0, width, height)
    left, top, right, bottom = max(left, 0), max(top, 0), min(right, width), min(bottom, height)
    if right <= left or bottom <= top:
        raise _BoxOutside(f"its box {box} lies outside its {width} x {height} pixels")
    return left, top, right, bottom


def _region(
    image: Image.Image, box: Box | None, full_size: tuple[int, int], scale: float
) -> tuple[Image.Image, Box]:
    """The upright pixels that `box` touches, in mode L or RGB, and its exact place among them."""
    orientation = _orientation(image)
    _, _, width, height = _within(None, full_size, orientation)
    left, top, right, bottom = _within(box, full_size, orientation)
    image = opaque(image)
    if orientation in _UPRIGHT:
        image = image.transpose(_UPRIGHT[orientation])
    # A draft's size is rounded up, and turning can move the spare part of a pixel to the front.
    dx = image.width - width * scale if orientation in _FLIPS_X else 0
    dy = image.height - height * scale if orientation in _FLIPS_Y else 0
    left, right = left * scale + dx, right * scale + dx
    top, bottom = top * scale + dy, bottom * scale + dy
    x, y, x_end, y_end = math.floor(left), math.floor(top), math.ceil(right), math.ceil(bottom)
    if box is not None:  # As `crop` does, but with no warning for a large image.
        image = image.resize((x_end - x, y_end - y), Image.Resampling.NEAREST, (x, y, x_end, y_end))
    return image, (left - x, top - y, right - x, bottom - y)


def _orientation(image: Image.Image) -> int:
    try:
        return image.getexif().get(ExifTags.Base.Orientation, 1)
    except Exception:
        return 1  # Damaged metadata is no reason to lose the picture.


def _fit(image: Image.Image, source: Box, geometry: Geometry) -> np.ndarray:
    x1, y1, x2, y2 = source
    width, height = x2 - x1, y2 - y1
    rows, columns, _ = geometry.shape
    target = (columns, rows)
    if geometry.fit == "crop":
        aspect = columns / rows
        dx, dy = max(width - height * aspect, 0) / 2, max(height - width / aspect, 0) / 2
        source = (x1 + dx, y1 + dy, x2 - dx, y2 - dy)
    elif geometry.fit == "pad":
        scale = min(columns / width, rows / height)
        target = (max(round(width * scale), 1), max(round(height * scale), 1))
    pixels = np.asarray(image.resize(target, FILTERS[geometry.resample], box=source))
    canvas = np.full(geometry.shape, 255, np.uint8)
    left, top = (columns - target[0]) // 2, (rows - target[1]) // 2
    canvas[top : top + target[1], left : left + target[0]] = np.atleast_3d(pixels)
    return canvas
