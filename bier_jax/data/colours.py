"""Any depth, colour mode and transparency to 8 bits of opaque grey or RGB."""

import numpy as np
from PIL import Image, ImageFilter

_DEPTHS = (8, 10, 12, 14, 16)
_NEAR_WHITE = 230
_MOST = 2 / 3
# With less transparency than this, such as rounded corners, an image is a page and not a shape.
_LEAST_CLEAR = 0.01


def from_array(values: np.ndarray, clear: object = None) -> Image.Image:
    """The image of height x width (x channels) `values`, transparent where they are `clear`."""
    if not values.size or not (values.ndim == 2 or (values.ndim == 3 and values.shape[2] <= 4)):
        raise ValueError(f"its shape is {values.shape}; give height x width x channels")
    values = np.atleast_3d(values)
    colours = 3 if values.shape[2] >= 3 else 1
    if values.dtype == np.uint8:
        pixels = values
    else:  # Alpha often fills 16 bits beside colours that do not.
        parts = np.split(values, [colours], axis=2)
        pixels = np.dstack([_to_uint8(part) for part in parts if part.size])
    image = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
    if clear is not None:
        image.putalpha(Image.fromarray((values != clear).any(axis=2)))
    return image


def opaque(image: Image.Image) -> Image.Image:
    """The image in mode L or RGB, over white, or over grey where white would hide it."""
    if image.mode.startswith(("I", "F")):
        values = np.asarray(image)
        # Pillow widens some 16-bit files to 32 bits.
        if image.mode == "I" and values.min() >= 0 and values.max() < 2**16:
            values = values.astype(np.uint16)
        image = from_array(values, image.info.get("transparency"))
    if image.has_transparency_data:
        layer = image.convert("RGBA")
        ground = Image.new("RGB", image.size, "grey" if _is_white_shape(layer) else "white")
        ground.paste(layer, mask=layer)
        return ground
    if image.mode in ("L", "RGB"):
        return image
    return image.convert("L" if image.mode == "1" else "RGB")


def _to_uint8(values: np.ndarray) -> np.ndarray:
    """Sensors write 10 to 14 bits into 16 without saying so; only the values tell."""
    highest = values.max()
    if values.dtype.kind == "u" and values.dtype.itemsize == 2:
        full = next(2**bits - 1 for bits in _DEPTHS if int(highest) < 2**bits)
        return np.rint(np.linspace(0, 255, full + 1)).astype(np.uint8)[values]
    if values.dtype.kind in "fb" and values.min() >= 0 and highest <= 1:
        return np.rint(values * np.float32(255)).astype(np.uint8)
    raise ValueError(
        f"it holds {values.dtype} from {values.min()} to {highest}; "
        "use uint8, uint16, or floats from 0 to 1"
    )


def _is_white_shape(layer: Image.Image) -> bool:
    """Whether most of what is drawn is nearly white, and most of its outline too."""
    alpha = layer.getchannel("A")
    counts = np.array(alpha.histogram())
    solid = np.arange(256) > 0.9 * np.flatnonzero(counts)[-1]
    if counts[~solid].sum() < _LEAST_CLEAR * counts.sum():
        return False
    drawn, lightness = alpha.point((255 * solid).tolist()), layer.convert("L")

    def mostly_white(mask: Image.Image) -> bool:
        levels = lightness.histogram(mask)
        return sum(levels[_NEAR_WHITE:]) > _MOST * sum(levels)

    return mostly_white(drawn) and mostly_white(drawn.filter(ImageFilter.FIND_EDGES))
