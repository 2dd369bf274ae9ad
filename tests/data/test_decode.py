import io
import struct
import subprocess
import sys
import threading
import time
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image, ImageDraw

from bier_jax.data import image_files
from bier_jax.data.decode import BrokenImage, Geometry, decode, is_one_image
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
        (sixteen_bit(90 * 257), "PNG", {}, (90, 90, 90)),
        (palette_image(), "TIFF", {}, BLUE),
        (palette_image(), "TIFF", {"compression": "tiff_lzw"}, BLUE),
        (sixteen_bit(200), "PNG", {}, (200, 200, 200)),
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
    fast, full = (decode(at, Geometry(40), box) for at in (data, Image.open(io.BytesIO(data))))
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


def png_chunk(kind, body, crc=None):
    crc = zlib.crc32(kind + body) if crc is None else crc
    return struct.pack(">I4s", len(body), kind) + body + struct.pack(">I", crc)


def jpeg_segment(marker, body):
    return struct.pack(">BBH", 0xFF, marker, len(body) + 2) + body


def inserted(at, part):
    return lambda data: data[:at] + part + data[at:]


LONG_TEXT = png_chunk(b"zTXt", b"history\0\0" + zlib.compress(bytes(3_000_000)))
JPEG_KINDS = [{}, {"progressive": True}, {"restart_marker_rows": 1}]


@pytest.mark.parametrize(
    ("file_format", "options", "spoil"),
    [
        *[("JPEG", kind, lambda data: data[:-2]) for kind in JPEG_KINDS],
        *[("JPEG", kind, lambda data: data[:-1]) for kind in JPEG_KINDS],
        ("JPEG", {"progressive": True}, lambda data: data[:-2] + bytes(99) + b"\xff\x02junk"),
        ("JPEG", {}, lambda data: data + b"\xff\xd8junk"),
        ("JPEG", {}, inserted(2, jpeg_segment(0xE2, b"ICC_PROFILE\0"))),
        ("JPEG", {}, inserted(2, jpeg_segment(0xE0, b"JFIF"))),
        ("PNG", {}, inserted(33, LONG_TEXT)),
        ("PNG", {}, inserted(-12, LONG_TEXT)),
        ("PNG", {}, inserted(33, png_chunk(b"tEXt", b"a\0b", crc=0))),
        ("PNG", {}, inserted(33, png_chunk(b"iCCP", b"name\0\7junk"))),
        ("PNG", {}, inserted(33, png_chunk(b"pHYs", b"\0"))),
        ("PNG", {}, lambda data: data[:-12] + LONG_TEXT[:50]),
        ("PNG", {}, lambda data: data[:-12]),
        ("WEBP", {"xmp": b"notes" * 20}, lambda data: data[:-30]),
        ("AVIF", {}, lambda data: data.replace(b"MM\0*", b"junk")),
    ],
)
def test_a_flaw_outside_the_pixels_costs_nothing(file_format, options, spoil):
    exif = exif_with(6)
    exif[0x0131] = "a program"
    data = encoded(Image.fromarray(noise(48, 64)), file_format, exif=exif, **options)
    assert spoil(data) != data
    for geometry in (Geometry(48), Geometry(4)):
        np.testing.assert_array_equal(decode(spoil(data), geometry), decode(data, geometry))
    with pytest.raises(BrokenImage, match="outside its 48 x 64"):
        decode(spoil(data), Geometry(4), box=(50, 0, 60, 10))


@pytest.mark.parametrize(
    ("file_format", "options"),
    [
        *[("JPEG", kind) for kind in JPEG_KINDS],
        ("JPEG", {"progressive": True, "restart_marker_rows": 1}),
        ("PNG", {}),
        ("WEBP", {"xmp": b"."}),
    ],
)
def test_a_file_that_lacks_pixels_is_broken_wherever_it_is_cut(file_format, options):
    data = encoded(Image.fromarray(noise(32, 32)), file_format, **options)
    at_markers = [at for at in range(len(data) - 40) if data[at] == 0xFF and data[at + 1]]
    for cut in [*range(0, len(data) - 40, 23), *at_markers]:
        with pytest.raises(BrokenImage):
            decode(data[:cut], Geometry(1))


def flat_jpeg(width, height):
    """Mid-grey at any size, with no encoder: each block is two codes of one zero bit."""
    one_code = bytes([1, *[0] * 16])
    header = [
        jpeg_segment(0xDB, bytes([0, *[1] * 64])),
        jpeg_segment(0xC0, struct.pack(">BHHB", 8, height, width, 1) + b"\1\x11\0"),
        jpeg_segment(0xC4, b"\0" + one_code + b"\x10" + one_code),
        jpeg_segment(0xDA, b"\1\1\0\0\x3f\0"),
    ]
    return b"\xff\xd8" + b"".join(header) + bytes(width * height // 256) + b"\xff\xd9"


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("box", [None, (0, 0, 50, 50)])
def test_a_200_megapixel_jpeg_is_read_quietly(box):
    assert (decode(flat_jpeg(16_320, 12_240), Geometry(32), box) == 128).all()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("file_format", ["PNG", "JPEG", "MPO", "BMP"])
def test_pillows_limit_on_pixels_is_neither_used_nor_changed(monkeypatch, file_format):
    image = Image.fromarray(noise(8, 9))
    frames = {"save_all": True, "append_images": [image]} if file_format == "MPO" else {}
    data = encoded(image, file_format, **frames)
    pixels = np.asarray(Image.open(io.BytesIO(data)))
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    np.testing.assert_array_equal(decode(data, Geometry(8), (1, 0, 9, 8)), pixels[:, 1:])
    assert Image.MAX_IMAGE_PIXELS == 10


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("side", [15_000, 60_000])
def test_what_cannot_fit_is_refused_from_its_header(side):
    data = encoded(Image.new("L", (1, 1)))
    header = png_chunk(b"IHDR", struct.pack(">II", side, side) + data[24:29])
    with pytest.raises(BrokenImage, match=r"more than the 3 GiB .* shrink it"):
        decode(data[:8] + header + data[33:], Geometry(4))


def test_threads_share_the_memory_budget(monkeypatch):
    monkeypatch.setattr(image_files, "MEMORY_BUDGET", 2 * 16 * 64 * 64)
    data, inside, most = encoded(Image.fromarray(noise(64, 64))), [], []
    pair, resize = threading.Barrier(2, timeout=60), Image.Image.resize

    def watched(*args, **options):
        inside.append(None)
        pair.wait()
        time.sleep(0.01)
        most.append(len(inside))
        pair.wait()
        inside.pop()
        return resize(*args, **options)

    monkeypatch.setattr(Image.Image, "resize", watched)
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda _: decode(data, Geometry(4)), range(6)))
    assert most == [2] * 6


def deep_png(values):
    height, width, channels = values.shape
    header = struct.pack(">IIBB3x", width, height, 16, {1: 0, 2: 4, 3: 2, 4: 6}[channels])
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in values))
    return b"\x89PNG\r\n\x1a\n" + png_chunk(b"IHDR", header) + png_chunk(b"IDAT", rows)


def deep_tiff(values, order, compressed):
    height, width, channels = values.shape
    strip = values.astype(f"{order}u2").tobytes()
    strip = zlib.compress(strip) if compressed else strip
    tags = {256: width, 257: height, 258: 16, 259: 8 if compressed else 1, 262: 2}
    tags |= {273: 8 + 2 + 9 * 12 + 4, 277: channels, 278: height, 279: len(strip)}
    entries = [struct.pack(f"{order}HHIH2x", tag, 3, 1, value) for tag, value in tags.items()]
    header = {"<": b"II", ">": b"MM"}[order] + struct.pack(f"{order}HIH", 42, 8, len(tags))
    return header + b"".join(entries) + bytes(4) + strip


@pytest.mark.parametrize("bits", [8, 10, 12, 14, 16])
def test_every_bit_depth_gives_the_same_picture(bits):
    colour = noise(8, 8)
    deep = np.rint(colour * ((2**bits - 1) / 255)).astype(np.uint16)
    with_alpha = np.dstack([deep, np.full((8, 8), 65_535, np.uint16)])
    tiffs = [deep_tiff(deep, order, compressed) for order in "<>" for compressed in (False, True)]
    ppm = b"P6 8 8 65535 " + deep.astype(">u2").tobytes()
    for source in (deep, with_alpha, deep_png(deep), deep_png(with_alpha), ppm, *tiffs):
        np.testing.assert_array_equal(decode(source, Geometry(8)), colour)
    greys = [encoded(Image.fromarray(deep[..., 2]), kind) for kind in ("PNG", "TIFF", "PPM")]
    for source in (*greys, deep_png(with_alpha[..., 2:])):
        np.testing.assert_array_equal(decode(source, Geometry(8)), colour[..., [2, 2, 2]])


@pytest.mark.parametrize(
    ("fill", "outline", "ground"),
    [(WHITE, WHITE, 128), ((240,) * 3, None, 128), (WHITE, BLUE, 255), (RED, WHITE, 255)],
)
def test_only_a_shape_that_white_would_hide_goes_over_grey(fill, outline, ground):
    logo = Image.new("RGBA", (32, 32))
    ImageDraw.Draw(logo).ellipse((4, 4, 27, 27), fill, outline)
    drawn = np.asarray(logo)
    expected = np.where(drawn[..., 3:], drawn[..., :3], ground)
    for file_format in ("PNG", "GIF"):
        np.testing.assert_array_equal(decode(encoded(logo, file_format), Geometry(32)), expected)


def test_open_files_are_read_whole_and_left_as_they_were(tmp_path):
    pixels, buffer = noise(8, 8), io.BytesIO()
    Image.fromarray(pixels).save(buffer, "PNG")
    (path := tmp_path / "a.png").write_bytes(buffer.getvalue())
    with path.open("rb") as file:
        for source in (buffer, buffer, file, file, bytearray(buffer.getvalue())):
            assert is_one_image(source)
            np.testing.assert_array_equal(decode(source, Geometry(8)), pixels)
        assert (file.tell(), buffer.tell()) == (0, path.stat().st_size)
    with path.open() as text, pytest.raises(BrokenImage, match=r"a\.png .* mode 'rb'"):
        decode(text, Geometry(8))


def test_one_image_is_told_from_a_collection(tmp_path):
    pixels = noise(4, 4)
    assert all(map(is_one_image, ["a", tmp_path, b"", Image.new("L", (1, 1)), pixels, pixels[0]]))
    assert not any(map(is_one_image, [["a"], pixels[None], np.array(["a"]), tmp_path.glob("*")]))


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
    monkeypatch.setattr(image_files, "_enable_heic", image_files._enable_heic.__wrapped__)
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
