"""The one decoder: any image to an upright uint8 RGB array of one size."""

import dataclasses
import functools
import io
import math
import os
import struct

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from bier_jax.data.records import Box
from bier_jax.errors import UserError, unknown

ImageLike = str | os.PathLike[str] | bytes | Image.Image | np.ndarray
Size = int | tuple[int, int]
"""The side of a square, or a height and a width."""

FITS = ("crop", "pad", "stretch")
FILTERS = {"bicubic": Image.Resampling.BICUBIC, "bilinear": Image.Resampling.BILINEAR}
MAX_PIXELS = 120_000_000
# JPEG's own shrinking aliases, so the resampling filter is left at least this factor to do.
_DRAFT_MARGIN = 2
_HEIC_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")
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


class BrokenImage(UserError):
    """An image that cannot be used. The message names it."""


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


def decode(
    image: ImageLike,
    geometry: Geometry,
    box: Box | None = None,
    *,
    draft: bool = True,
    name: str = "",
) -> np.ndarray:
    """Decodes `image`, or the `box` in it, to uint8 of `geometry.shape`.

    Args:
      image: a path, a file's bytes, a PIL image, or an array of height x width (x 1 to 4
        channels) in uint8, uint16, bool, or floats from 0 to 1.
      geometry: the size and fit of the result.
      box: left, top, right and bottom in the upright image; cut where it passes the edge.
      draft: whether a large JPEG file may be decoded at reduced size.
      name: what errors call an image that is not a path.
    """
    if isinstance(image, str | os.PathLike):
        name = name or os.fspath(image)
    elif not isinstance(image, bytes | Image.Image | np.ndarray):
        raise UserError(
            f"Cannot read a {type(image).__name__} as an image. "
            "Give a path, bytes, a PIL image or a NumPy array."
        )
    name = name or "The image"
    try:
        # Drafting changes an image in place, so never the caller's.
        may_draft = draft and not isinstance(image, Image.Image)
        return _fit(*_region(_open(image, name), geometry, box, may_draft), geometry)
    except (UserError, MemoryError):
        raise
    except Exception as error:  # Pillow's decoders raise many kinds on damaged files.
        raise broken_image(name, error) from error


def broken_image(name: str, error: Exception) -> BrokenImage:
    if isinstance(error, UnidentifiedImageError):
        reason = "it is empty, damaged or not an image"
    elif isinstance(error, Image.DecompressionBombError):
        reason = f"it has more than the limit of {MAX_PIXELS:,} pixels; shrink it"
    else:
        reason = getattr(error, "strerror", None) or str(error) or type(error).__name__
    return BrokenImage(f"{name} cannot be read: {reason.rstrip('.')}.")


def _open(image: ImageLike, name: str) -> Image.Image:
    if isinstance(image, Image.Image):
        return image
    if isinstance(image, np.ndarray):
        return _from_array(image)
    if not isinstance(image, bytes):
        with open(image, "rb") as file:
            image = file.read()
    if image[4:8] == b"ftyp" and image[8:12] in _HEIC_BRANDS and not _enable_heic():
        raise UserError(f"{name} is a HEIC image. Install the extra: pip install 'bier_jax[heic]'")
    opened = Image.open(io.BytesIO(image))
    # One call into the codec, and so one hand-over of the GIL, in place of one for each 64 KB.
    opened.decodermaxblock = len(image)
    return opened


@functools.cache
def _enable_heic() -> bool:
    try:
        import pillow_heif
    except ImportError:
        return False
    pillow_heif.register_heif_opener()
    return True


def _from_array(array: np.ndarray) -> Image.Image:
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[..., 0]
    if not array.size or not (array.ndim == 2 or (array.ndim == 3 and array.shape[2] <= 4)):
        raise ValueError(f"its shape is {array.shape}; give height x width x channels")
    return Image.fromarray(_to_uint8(array))


def _to_uint8(values: np.ndarray) -> np.ndarray:
    """Scales by the range of the type, never of the content, so that dark images stay dark."""
    if values.dtype == np.uint8:
        return values
    if values.dtype.kind == "u" and values.dtype.itemsize == 2:
        return ((values.astype(np.uint32) + 128) // 257).astype(np.uint8)
    if values.dtype.kind in "fb" and values.min() >= 0 and values.max() <= 1:
        return np.rint(values * np.float32(255)).astype(np.uint8)
    raise ValueError(
        f"it holds {values.dtype} from {values.min()} to {values.max()}; "
        "use uint8, uint16, or floats from 0 to 1"
    )


def _region(
    image: Image.Image, geometry: Geometry, box: Box | None, draft: bool
) -> tuple[Image.Image, Box]:
    """The upright pixels that `box` touches, in mode L or RGB, and its exact place among them."""
    if image.width * image.height > MAX_PIXELS:
        raise Image.DecompressionBombError
    orientation = _orientation(image)
    width, height = image.size[::-1] if orientation in _SIDEWAYS else image.size
    left, top, right, bottom = box if box is not None else (0, 0, width, height)
    left, top, right, bottom = max(left, 0), max(top, 0), min(right, width), min(bottom, height)
    if right <= left or bottom <= top:
        raise ValueError(f"its box {box} lies outside its {width} x {height} pixels")

    rows, columns, _ = geometry.shape
    excess = (max if geometry.fit == "pad" else min)(
        (right - left) / columns, (bottom - top) / rows
    )
    scale = _draft(image, int(excess / _DRAFT_MARGIN) if draft else 1)
    image = _opaque(image)
    if orientation in _UPRIGHT:
        image = image.transpose(_UPRIGHT[orientation])
    # A draft's size is rounded up, and turning can move the spare part of a pixel to the front.
    dx = image.width - width * scale if orientation in _FLIPS_X else 0
    dy = image.height - height * scale if orientation in _FLIPS_Y else 0
    left, right = left * scale + dx, right * scale + dx
    top, bottom = top * scale + dy, bottom * scale + dy
    x, y = math.floor(left), math.floor(top)
    if box is not None:
        image = image.crop((x, y, math.ceil(right), math.ceil(bottom)))
    return image, (left - x, top - y, right - x, bottom - y)


def _orientation(image: Image.Image) -> int:
    if image.format not in ("JPEG", "MPO"):
        image.load()  # A TIFF turns itself upright here, and a PNG may hold its EXIF at the end.
    try:
        return image.getexif().get(ExifTags.Base.Orientation, 1)
    except (SyntaxError, ValueError, struct.error):
        return 1  # Damaged metadata is no reason to lose the picture.


def _draft(image: Image.Image, shrink: int) -> float:
    """Has a JPEG decode up to `shrink` times smaller, and returns the scale that it will have."""
    width, height = image.size
    if shrink < 2:
        return 1
    drafted = image.draft(None, (max(width // shrink, 1), max(height // shrink, 1)))
    return drafted[1][2] / width if drafted else 1


def _opaque(image: Image.Image) -> Image.Image:
    """8 bits of grey or RGB, over white."""
    if image.mode.startswith(("I", "F")):
        values = np.asarray(image)
        # Pillow widens some 16-bit files to 32 bits.
        if image.mode == "I" and values.min() >= 0 and values.max() < 2**16:
            values = values.astype(np.uint16)
        grey = _to_uint8(values)
        grey[values == image.info.get("transparency", -1)] = 255
        return Image.fromarray(grey)
    if image.has_transparency_data:
        layer = image.convert("RGBA")
        white = Image.new("RGB", image.size, "white")
        white.paste(layer, mask=layer)
        return white
    if image.mode in ("L", "RGB"):
        return image
    return image.convert("L" if image.mode == "1" else "RGB")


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
