"""Opens encoded images within a memory budget, leaving Pillow's process-wide settings alone."""

import contextlib
import functools
import io
import math
import re
import struct
import sys
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np
from PIL import Image, ImageFile, UnidentifiedImageError

from bier_jax.data.colours import from_array

MEMORY_BUDGET = 3 * 2**30
"""The bytes that all decoding threads may hold at once, apart from the encoded files."""

# Pillow stores a pixel in 4 bytes, and flattening, turning and cutting each make a copy.
_BYTES_PER_PIXEL = 16
# WebP's decoder, floats and 16-bit colour need further copies.
_BYTES_PER_COSTLY_PIXEL = 24
_HEIC_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")
_NATIVE_ORDER = sys.byteorder[0].upper()


class NeedsHeic(Exception):
    """The file is HEIC, and the library that reads it is not installed."""


class _Budget:
    def __init__(self) -> None:
        self._held = 0
        self._freed = threading.Condition()
        self._first_in_line = threading.Lock()  # Or small images would keep a large one waiting.

    @contextlib.contextmanager
    def hold(self, needed: int) -> Iterator[None]:
        with self._first_in_line, self._freed:
            self._freed.wait_for(lambda: self._held + needed <= MEMORY_BUDGET)
            self._held += needed
        try:
            yield
        finally:
            with self._freed:
                self._held -= needed
                self._freed.notify()


_budget = _Budget()


def open_encoded(data: bytes) -> ImageFile.ImageFile:
    """`Image.open`, less its limit on pixels, which takes no account of reduced decoding.

    Formats that find memory as they open, such as TIFF, still apply that limit themselves.
    """
    if data[4:8] == b"ftyp" and data[8:12] in _HEIC_BRANDS and not _enable_heic():
        raise NeedsHeic
    for load_plugins in (Image.preinit, Image.init):
        load_plugins()
        for factory, accepts in list(Image.OPEN.values()):
            with contextlib.suppress(SyntaxError, IndexError, TypeError, struct.error):
                verdict = accepts is None or accepts(data[:16])
                if verdict and not isinstance(verdict, str):  # Text says why it cannot.
                    image = _opened(factory, data)
                    # One call into the codec, and so one hand-over of the GIL, not one per 64 KB.
                    image.decodermaxblock = len(data)
                    return image
    raise UnidentifiedImageError


def _opened(factory: Any, data: bytes) -> ImageFile.ImageFile:
    """Pillow limits a JPEG as it reads the header, so that shows a large one as a single pixel."""
    stream, at = io.BytesIO(data), _place_of_jpeg_size(data)
    height, width = struct.unpack_from(">HH", data, at) if at else (0, 0)
    if height * width <= (Image.MAX_IMAGE_PIXELS or math.inf):
        return factory(stream, "")
    struct.pack_into(">HH", stream.getbuffer(), at, 1, 1)
    image = factory(stream, "")
    struct.pack_into(">HH", stream.getbuffer(), at, height, width)
    image._size = width, height
    # No extents mean the whole image.
    image.tile = [t._replace(extents=t.extents and (0, 0, width, height)) for t in image.tile]
    return image


def _place_of_jpeg_size(data: bytes) -> int:
    """0 if no chain of segments leads to a frame's header."""
    at = 2
    while data.startswith(b"\xff\xd8") and at + 9 <= len(data) and data[at] == 0xFF:
        if data[at + 1] in (0xC0, 0xC1, 0xC2):
            return at + 5
        at += 2 + int.from_bytes(data[at + 2 : at + 4])
    return 0


@contextlib.contextmanager
def loaded(image: ImageFile.ImageFile, data: bytes, shrink: int) -> Iterator[tuple[Any, float]]:
    """Yields the pixels of `open_encoded(data)` and their scale, once the budget has room.

    A JPEG comes out up to `shrink` times smaller, or smaller still if it would not fit.
    """
    width, height = image.size
    if [(tile.codec_name, tile.args) for tile in image.tile] == [("ppm", ("RGB", 2**16 - 1))]:
        # Pillow's own decoder for 16-bit PPM would round the low bytes away.
        image.tile = [image.tile[0]._replace(codec_name="raw", args="RGB;16B")]
    deep = _low_byte_tiles(image)
    costly = deep or image.format == "WEBP" or image.mode == "F"
    per_pixel = _BYTES_PER_COSTLY_PIXEL if costly else _BYTES_PER_PIXEL
    # A progressive JPEG holds two bytes for each sample at full size, whatever its scale.
    fixed = 2 * len(image.getbands()) * width * height if image.info.get("progressive") else 0
    least = math.sqrt(per_pixel * width * height / max(MEMORY_BUDGET - fixed, 1))
    scale = _draft(image, max(shrink, 2 ** math.ceil(math.log2(least))))
    needed = fixed + per_pixel * image.width * image.height
    if needed > MEMORY_BUDGET:
        raise ValueError(
            f"its {width:,} x {height:,} pixels need more than the {MEMORY_BUDGET / 2**30:g} GiB "
            "of memory that decoding may use; shrink it"
        )
    with _budget.hold(needed), contextlib.closing(image):
        image.load()
        yield (_all_bits(image, data, deep) if deep else image), scale


@functools.cache
def _enable_heic() -> bool:
    try:
        import pillow_heif
    except ImportError:
        return False
    pillow_heif.register_heif_opener()
    return True


def _draft(image: Image.Image, shrink: int) -> float:
    """Has a JPEG decode up to `shrink` times smaller, and returns the scale that it will have."""
    width, height = image.size
    if shrink < 2:
        return 1
    drafted = image.draft(None, (max(width // shrink, 1), max(height // shrink, 1)))
    return drafted[1][2] / width if drafted else 1


def _low_byte_tiles(image: ImageFile.ImageFile) -> list[Any]:
    """Pillow keeps the high bytes of 16-bit colour. In the other byte order it gets the low."""
    tiles = []
    for tile in image.tile:
        layout, *rest = tile.args if isinstance(tile.args, tuple) and tile.args else (tile.args,)
        found = re.fullmatch(r"(RGB[AX]?|LA);16([BLN])", str(layout))
        if not found:
            return []
        other_order = "L" if found[2].replace("N", _NATIVE_ORDER) == "B" else "B"
        layout = "RGBA" if found[1] == "LA" else f"{found[1]};16{other_order}"
        tiles.append(tile._replace(args=(layout, *rest)))
    return tiles


def _all_bits(high: Image.Image, data: bytes, low_tiles: list[Any]) -> Image.Image:
    if np.max(high.getextrema()[:3]) >= 2 ** (14 - 8):
        return high  # It uses all 16 bits, so the high bytes are the picture.
    values = np.asarray(high).astype(np.uint16)
    with contextlib.closing(open_encoded(data)) as low:
        low.tile = low_tiles
        low.load()
        # Grey with alpha has no other byte order, and is read as its four bytes.
        channels = [1, 1, 1, 3] if low_tiles[0].args[0] == "RGBA" else slice(None)
        values <<= 8
        values |= np.asarray(low)[..., channels]
    image = from_array(values, high.info.get("transparency"))
    image.info = {key: value for key, value in high.info.items() if key != "transparency"}
    return image
