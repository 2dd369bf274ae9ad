import io
import struct
import subprocess
import sys
import zlib

import numpy as np
import pytest
from PIL import Image

from bier_jax.data import decode as decode_module
from bier_jax.data.decode import BrokenImage, Geometry, decode
from bier_jax.errors import UserError

RED, GREEN, BLUE, WHITE = (255, 0, 0), (0, 255, 0), (0, 0, 255), (255, 255, 255)


def encoded(image, file_format="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, file_format, **options)
    return buffer.getvalue()


def noise(height, width):
    return np.random.default_rng(0).integers(256, size=(height, width, 3), dtype=np.uint8)


def quadrants(height, width):
    colours = np.array([[RED, GREEN], [BLUE, WHITE]], np.uint8)
    return colours.repeat(height // 2, axis=0).repeat(width // 2, axis=1)


def test_crop_keeps_the_centre_square():
    pixels = noise(8, 14)
    np.testing.assert_array_equal(decode(pixels, Geometry(8)), pixels[:, 3:11])


def test_pad_keeps_everything_on_white():
    pixels, expected = noise(4, 8), np.full((8, 8, 3), 255)
    expected[2:6] = pixels
    np.testing.assert_array_equal(decode(pixels, Geometry(8, "pad")), expected)


def test_stretch_keeps_the_corners():
    result = decode(quadrants(16, 64), Geometry(8, "stretch"))
    np.testing.assert_array_equal(result[::7, ::7], [[RED, GREEN], [BLUE, WHITE]])


@pytest.mark.parametrize("resample", ["bicubic", "bilinear"])
def test_stretch_is_pillows_resize(resample):
    image = Image.fromarray(noise(50, 40))
    expected = image.resize((8, 16), Image.Resampling[resample.upper()])
    np.testing.assert_array_equal(decode(image, Geometry((16, 8), "stretch", resample)), expected)


def test_crop_and_pad_to_a_size_that_is_not_square():
    pixels, padded = noise(8, 8), np.full((16, 8, 3), 255)
    padded[4:12] = pixels
    np.testing.assert_array_equal(decode(pixels, Geometry((8, 4))), pixels[:, 2:6])
    np.testing.assert_array_equal(decode(pixels, Geometry((2, 8))), pixels[3:5])
    np.testing.assert_array_equal(decode(pixels, Geometry((16, 8), "pad")), padded)


def test_shrinking_averages_fine_stripes():
    stripes = np.tile(np.array([0, 255], np.uint8), (72, 36))
    assert np.abs(decode(stripes, Geometry(8))[:, 1:-1] - 127.5).max() < 2


def test_every_route_gives_the_same_pixels(tmp_path):
    path = tmp_path / "a.jpg"
    Image.fromarray(noise(50, 40)).save(path)
    array = np.asarray(Image.open(path))
    routes = [str(path), path.read_bytes(), Image.open(path), array, array / 255]
    for route in [*routes, array.astype(np.uint16) * 257]:
        np.testing.assert_array_equal(decode(route, Geometry(16)), decode(path, Geometry(16)))


def test_the_callers_image_is_not_shrunk():
    image = Image.open(io.BytesIO(encoded(Image.fromarray(noise(128, 128)), "JPEG")))
    decode(image, Geometry(4))
    assert image.size == (128, 128)


def exif_with(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


# What a camera stores for an upright scene, from where the EXIF standard puts row 0 and column 0.
STORED = {
    1: lambda scene: scene,
    2: lambda scene: scene[:, ::-1],
    3: lambda scene: scene[::-1, ::-1],
    4: lambda scene: scene[::-1],
    5: lambda scene: scene.swapaxes(0, 1),
    6: lambda scene: scene[:, ::-1].swapaxes(0, 1),
    7: lambda scene: scene[::-1, ::-1].swapaxes(0, 1),
    8: lambda scene: scene[::-1].swapaxes(0, 1),
}


@pytest.mark.parametrize("file_format", ["JPEG", "PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize("orientation", STORED)
def test_orientations_come_out_upright_and_boxes_follow(orientation, file_format):
    stored = Image.fromarray(STORED[orientation](quadrants(128, 256)))
    data = encoded(stored, file_format, exif=exif_with(orientation))
    corners = decode(data, Geometry(8, "stretch"))[::7, ::7]
    np.testing.assert_allclose(corners, [[RED, GREEN], [BLUE, WHITE]], atol=8)
    in_box = decode(data, Geometry(4), box=(160, 8, 250, 48))
    np.testing.assert_allclose(in_box, np.broadcast_to(GREEN, (4, 4, 3)), atol=8)


def palette_image():
    image = Image.new("P", (8, 8), 1)
    image.putpalette([*RED, *BLUE])
    return image


def sixteen_bit(value):
    return Image.fromarray(np.full((8, 8), value, np.uint16))


@pytest.mark.parametrize(
    ("image", "file_format", "options", "colour"),
    [
        (Image.new("L", (8, 8), 90), "JPEG", {"progressive": True}, (90, 90, 90)),
        (Image.new("1", (8, 8), 1), "PNG", {}, WHITE),
        (Image.new("CMYK", (8, 8), (0, 255, 255, 0)), "JPEG", {}, RED),
        (palette_image(), "GIF", {}, BLUE),
        (palette_image(), "PNG", {"transparency": 1}, WHITE),
        # A fifth of the colour over four fifths of white.
        (Image.new("RGBA", (8, 8), (*RED, 51)), "PNG", {}, (255, 204, 204)),
        (Image.new("LA", (8, 8), (0, 51)), "PNG", {}, (204, 204, 204)),
        (Image.new("RGBA", (8, 8), (*RED, 0)), "WEBP", {"lossless": True}, WHITE),
        (Image.new("RGB", (8, 8), GREEN), "PNG", {"transparency": GREEN}, WHITE),
        (sixteen_bit(40 * 257), "PNG", {}, (40, 40, 40)),
        (sixteen_bit(40 * 257), "TIFF", {}, (40, 40, 40)),
        (sixteen_bit(40 * 257), "PPM", {}, (40, 40, 40)),
        (sixteen_bit(200), "PNG", {}, (1, 1, 1)),
        (sixteen_bit(200), "PNG", {"transparency": 200}, WHITE),
        (Image.new("F", (8, 8), 0.2), "TIFF", {}, (51, 51, 51)),
    ],
)
def test_colour_modes(image, file_format, options, colour):
    result = decode(encoded(image, file_format, **options), Geometry(4))
    np.testing.assert_allclose(result, np.broadcast_to(colour, (4, 4, 3)), atol=1)


def test_a_box_is_cut_at_the_edge_and_refused_outside():
    pixels = noise(10, 10)
    np.testing.assert_array_equal(decode(pixels, Geometry(4), (6, -3, 15, 4)), pixels[:4, 6:])
    with pytest.raises(BrokenImage, match="outside its 10 x 10"):
        decode(pixels, Geometry(4), (12, 0, 20, 4))


@pytest.mark.parametrize("orientation", STORED)
@pytest.mark.parametrize("box", [None, (33.5, 21, 480, 370)])
def test_reduced_decoding_stays_close_to_full_decoding(orientation, box):
    # Sides that 4 does not divide, where a careless draft shifts the picture.
    scene = Image.fromarray(noise(24, 32)).resize((513, 385), Image.Resampling.BICUBIC)
    data = encoded(scene, "JPEG", quality=95, subsampling=0, exif=exif_with(orientation))
    fast, full = (decode(data, Geometry(40), box, draft=draft) for draft in (True, False))
    assert 0 < np.abs(fast.astype(int) - full).mean() < 1


def test_damaged_exif_does_not_lose_the_picture():
    pixels = noise(8, 8)
    data = encoded(Image.fromarray(pixels), exif=b"not what EXIF looks like")
    np.testing.assert_array_equal(decode(data, Geometry(8)), pixels)


@pytest.mark.parametrize("content", [b"", b"<html>", encoded(Image.fromarray(noise(64, 64)))[:999]])
def test_a_broken_file_is_named(tmp_path, content):
    (tmp_path / "bad.png").write_bytes(content)
    with pytest.raises(BrokenImage, match=r"bad\.png cannot be read"):
        decode(tmp_path / "bad.png", Geometry(4))


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [11_000, 60_000])
def test_a_huge_image_is_refused_from_its_header(side):
    data = bytearray(encoded(Image.new("L", (1, 1))))
    data[16:24] = struct.pack(">II", side, side)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    with pytest.raises(BrokenImage, match="limit of 120,000,000 pixels"):
        decode(bytes(data), Geometry(4))


@pytest.mark.parametrize(
    ("array", "message"),
    [(np.zeros((3, 9, 9), np.uint8), "height x width"), (np.full((9, 9), 255.0), "0 to 1")],
)
def test_an_array_in_another_convention_is_refused(array, message):
    with pytest.raises(BrokenImage, match=message):
        decode(array, Geometry(4))


def test_heic_is_read_with_the_extra():
    buffer = io.BytesIO()
    heif = pytest.importorskip("pillow_heif").from_pillow(Image.fromarray(quadrants(64, 64)))
    heif.save(buffer, quality=95)
    corners = decode(buffer.getvalue(), Geometry(8))[::7, ::7]
    np.testing.assert_allclose(corners, [[RED, GREEN], [BLUE, WHITE]], atol=8)


def test_heic_without_the_extra_stops_and_names_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    monkeypatch.setattr(decode_module, "_enable_heic", decode_module._enable_heic.__wrapped__)
    with pytest.raises(UserError, match=r"bier_jax\[heic\]") as raised:
        decode(b"\0\0\0\x18ftypheic", Geometry(4))
    assert not isinstance(raised.value, BrokenImage)


def test_an_unknown_fit_suggests_the_nearest():
    with pytest.raises(UserError, match="'stretch'"):
        Geometry(8, "strech")


def test_reading_data_imports_nothing_heavy():
    heavy = {"jax", "grain", "tensorflow_datasets", "scipy", "pyarrow", "matplotlib"}
    modules = ", ".join(
        f"bier_jax.data.{name}" for name in ("store", "splits", "prepare", "sources")
    )
    code = f"import sys, {modules}; print(*sys.modules)"
    assert not heavy & set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
