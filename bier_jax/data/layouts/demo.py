"""Distorted characters in the fonts that matplotlib ships: a data set with no download."""

import functools
import hashlib
import io
import math
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from bier_jax.data.records import DEFAULT_KS, Dataset, Role, make_records

SIZE = 32
IMAGES_PER_CHARACTER = 24
TEST_CHARACTERS = 60
# One character for each shape: no Greek or Cyrillic twin of a Latin letter, no small letter that
# is only a shrunken capital, and none that turns into another in italics.
CHARACTERS = (
    "ABCDEFGHJKLMNOPQRSTUVWXYZ"
    "abdefghijkmnqrty"
    "23456789"
    "#$%&*+<=>?@[]{}¢£¤¥§©«¬®±¶»¼½¾¿÷"
    "ÄÅÆÉÐÑØÜàæçêðñõþ"
    "ĄĘĦĲŁŊŒŠŤŽąęłŋœř"
    "ƁƎƏƕƜƢƩƱƴƵƿȣɐɓɖɞɟɠɤɧɬɮɰɲɷɹʁʃʆʇʎʑʕʝʞʡʢʤʦʧ"
    "ΓΔΘΛΞΠΦΨαβγδζλμξπρσςτφω"
    "БДЖИЙЛЦЧШЩЪЫЮЯЂЉЊЋЏѢѪѦѮҖҨҴҼ"
    "†‡‰‽€₣₦₩₱₹№™←↑→↓↔↕↩↺⇐⇑⇒⇓⇔⇄"
    "∀∂∇∈∋√∞∠∩∴∵≈≠≤≥⊂⊃⊕⊗⊢⊣⊥◇♠♣♥♪♫♯♀♂"
)
_FONTS = (
    *("DejaVuSans", "DejaVuSans-Bold", "DejaVuSans-Oblique", "DejaVuSans-BoldOblique"),
    *("DejaVuSansMono", "DejaVuSansMono-Bold", "DejaVuSerif", "DejaVuSerif-Bold"),
    *("DejaVuSerif-Italic", "STIXGeneral", "STIXGeneralBol"),
)
# Glyphs are drawn and warped at twice the final size, which smooths their edges.
_CANVAS = 2 * SIZE
_FONT_SIZE = 44


class _Rendered:
    def __init__(self, pixels: np.ndarray) -> None:
        self._pixels = pixels

    def read(self, row: int) -> bytes:
        encoded = io.BytesIO()
        Image.fromarray(self._pixels[row]).save(encoded, "PNG", compress_level=0)
        return encoded.getvalue()

    def stamp(self) -> str:
        return hashlib.sha256(self._pixels.data).hexdigest()


@functools.cache
def read() -> Dataset:
    rng = np.random.default_rng(0)
    characters = rng.permutation(list(CHARACTERS)).tolist()
    pixels = np.concatenate([render(character, rng) for character in characters])
    names = [
        f"demo/U+{ord(character):04X}/{number:02d}.png"
        for character in characters
        for number in range(IMAGES_PER_CHARACTER)
    ]
    roles = np.where(np.arange(len(characters)) < TEST_CHARACTERS, Role.TEST, Role.TRAIN)
    records = make_records(
        names,
        np.repeat(characters, IMAGES_PER_CHARACTER),
        roles=np.repeat(roles, IMAGES_PER_CHARACTER),
        archive=_Rendered(pixels),
    )
    notes = {"dataset": "demo", "benchmark": False, "protocol": "whole"}
    return Dataset(records, DEFAULT_KS, notes)


def fonts_with(character: str) -> list[ImageFont.FreeTypeFont]:
    """The fonts that have a glyph for `character`; the others would draw an empty box."""
    return [font for font, codes in _fonts() if ord(character) in codes]


def render(character: str, rng: np.random.Generator) -> np.ndarray:
    """uint8 `(IMAGES_PER_CHARACTER, SIZE, SIZE)`, dark on light."""
    count = IMAGES_PER_CHARACTER
    glyphs = [_glyph(character, font) for font in fonts_with(character)]
    ink = np.stack([_distort(glyphs[at], rng) for at in rng.integers(len(glyphs), size=count)])
    # A power below 1 thickens the soft edges of strokes, and one above 1 thins them.
    ink = (ink / np.float32(255)) ** np.exp(rng.uniform(-0.6, 0.4, (count, 1, 1)))
    paper, pen = rng.uniform(215, 255, (count, 1, 1)), rng.uniform(0, 60, (count, 1, 1))
    grey = paper + (pen - paper) * ink + rng.normal(0, 6, ink.shape)
    return grey.clip(0, 255).round().astype(np.uint8)


@functools.cache
def _fonts() -> list[tuple[ImageFont.FreeTypeFont, frozenset[int]]]:
    import matplotlib
    from matplotlib.ft2font import FT2Font

    folder = Path(matplotlib.get_data_path()) / "fonts" / "ttf"
    return [
        (
            ImageFont.truetype(path, _FONT_SIZE, layout_engine=ImageFont.Layout.BASIC),
            frozenset(FT2Font(path).get_charmap()),
        )
        for path in (str(folder / f"{name}.ttf") for name in _FONTS)
    ]


def _glyph(character: str, font: ImageFont.FreeTypeFont) -> Image.Image:
    """The character's ink, cut to its own extent, so that size and place tell nothing."""
    canvas = Image.new("L", (2 * _CANVAS, 2 * _CANVAS))
    ImageDraw.Draw(canvas).text((_CANVAS, _CANVAS), character, 255, font, anchor="mm")
    return canvas.crop(canvas.getbbox())


def _distort(glyph: Image.Image, rng: np.random.Generator) -> np.ndarray:
    angle, shear, stretch, extent, dx, dy = rng.uniform(
        (-0.35, -0.2, 0.85, 0.52, -0.16, -0.16), (0.35, 0.2, 1.15, 0.74, 0.16, 0.16)
    )
    cos, sin = math.cos(angle), math.sin(angle)
    # Pillow wants the map from the canvas back to the glyph.
    back = np.array([[stretch, shear], [0, 1]]) @ np.array([[cos, -sin], [sin, cos]])
    back *= max(glyph.size) / (extent * _CANVAS)
    offset = np.divide(glyph.size, 2) - back @ (_CANVAS * np.array([0.5 + dx, 0.5 + dy]))
    canvas = glyph.transform(
        (_CANVAS, _CANVAS),
        Image.Transform.AFFINE,
        np.column_stack([back, offset]).ravel().tolist(),
        Image.Resampling.BILINEAR,
    )
    if rng.random() < 0.5:
        scratch = rng.uniform(0, _CANVAS, 4).tolist()
        ImageDraw.Draw(canvas).line(scratch, int(rng.integers(100, 200)))
    return np.asarray(canvas.reduce(2))
