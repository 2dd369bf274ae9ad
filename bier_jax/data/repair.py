"""Copies of an image file without the parts, outside its pixels, that a decoder may trip on."""

import re
import struct
import zlib
from collections.abc import Iterator

from bier_jax.data.image_files import loaded, open_encoded

_PNG = b"\x89PNG\r\n\x1a\n"
_JPEG, _JPEG_END = b"\xff\xd8", b"\xff\xd9"
# In compressed data, 0xFF is followed only by zero or by the number of a restart.
_MARKER = re.compile(rb"\xff([^\x00\xff\xd0-\xd7])")
_SCAN = 0xDA
_FRAMES = {0xC0, 0xC1, 0xC2, 0xC9, 0xCA}
_CODING = {*_FRAMES, _SCAN, 0xC4, 0xCC, 0xDB, 0xDD}
_METADATA = {*range(0xE0, 0xF0), 0xFE}
_COMPARED_SIDE = 2048


def repairs(data: bytes) -> Iterator[bytes]:
    """First a copy that keeps what says which way is up, then one that does not."""
    if data[4:8] == b"ftyp":  # AVIF and HEIC skip an item of unknown type, and turn without EXIF.
        yield re.sub(rb"(infe.{8})Exif", rb"\1skip", data, count=1, flags=re.DOTALL)
        return
    if data.startswith(_PNG):
        strip = _png
    elif data.startswith(b"RIFF") and data[8:16] == b"WEBPVP8X":
        strip = _webp
    elif data.startswith(_JPEG) and _last_scan_is_whole(_jpeg(data, keep_exif=False)):
        strip = _jpeg
    else:
        return
    yield strip(data, keep_exif=True)
    yield strip(data, keep_exif=False)


def _has_chunk(data: bytes, at: int) -> bool:
    """Zeros, as a crash leaves them, would read as millions of empty chunks."""
    return at + 8 <= len(data) and any(data[at : at + 8])


def _png(data: bytes, keep_exif: bool) -> bytes:
    parts, at = [_PNG], len(_PNG)
    while _has_chunk(data, at):
        length, kind = struct.unpack_from(">I4s", data, at)
        chunk = data[at : at + length + 12]
        if kind in (b"IHDR", b"PLTE", b"IDAT"):
            parts.append(chunk)
        elif len(chunk) == length + 12 and (kind == b"tRNS" or (kind == b"eXIf" and keep_exif)):
            parts.append(chunk[:-4] + struct.pack(">I", zlib.crc32(chunk[4:-4])))
        at += length + 12
    return b"".join(parts)


def _webp(data: bytes, keep_exif: bool) -> bytes:
    parts, at = [b"WEBP"], 12
    while _has_chunk(data, at):
        kind, length = struct.unpack_from("<4sI", data, at)
        end = at + 8 + length + length % 2
        if end <= len(data) and (keep_exif or kind != b"EXIF"):
            parts.append(data[at:end])
        at = end
    return b"RIFF" + struct.pack("<I", sum(map(len, parts))) + b"".join(parts)


def _jpeg(data: bytes, keep_exif: bool) -> bytes:
    """Empty if a scan is missing."""
    parts, at = [_JPEG], len(_JPEG)
    owed: set[tuple[int, int]] = set()  # The channels and frequencies that no scan has finished.
    while (found := _MARKER.search(data, at)) and (kind := found[1][0]) in _CODING | _METADATA:
        start = found.end()
        at = start + int.from_bytes(data[start : start + 2])
        body = data[start + 2 : at]
        if at > len(data):
            break
        if kind in _FRAMES:
            owed = {(channel, frequency) for channel in body[6::3] for frequency in range(64)}
        elif kind == _SCAN:
            first, last, precision = body[-3:].rjust(3)
            if precision % 16 == 0:
                owed -= {(channel, n) for channel in body[1:-3:2] for n in range(first, last + 1)}
            following = _MARKER.search(data, at)
            at = following.start() if following else len(data)
        names_colours = body.startswith((b"JFIF", b"Adobe")) and len(body) >= 12
        if kind in _CODING or names_colours or (kind == 0xE1 and keep_exif):
            parts.append(data[found.start() : at])
        if kind == _SCAN and not owed:
            return b"".join(parts).rstrip(b"\xff") + _JPEG_END
    return b""


def _last_scan_is_whole(data: bytes) -> bool:
    """A decoder makes up what is missing, so see whether what follows changes the picture."""

    def checksum(filler: bytes) -> int:
        tail = b"".join(filler + bytes([0xFF, restart]) for restart in range(0xD0, 0xD8))
        ended = data.removesuffix(_JPEG_END) + tail + filler + _JPEG_END
        image = open_encoded(ended)
        with loaded(image, ended, shrink=min(image.size) // _COMPARED_SIDE) as (pixels, _):
            return zlib.crc32(pixels.tobytes())

    return bool(data) and checksum(bytes(255)) == checksum(bytes(range(254, 0, -1)))
