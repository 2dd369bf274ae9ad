"""A gallery's images for the page. They are encoded anew, so no file's own bytes ever leave."""

import hashlib
import io
from pathlib import Path

from fastapi import HTTPException, Response
from PIL import Image

from bier_jax.data.decode import Geometry, decode, upright_size
from bier_jax.data.records import Box, file_stamp

SIDE = 384


def thumbnail(path: str, box: Box | None, cached: str | None) -> Response:
    """The image, or its box, as a small JPEG. `cached` is the tag of a copy that the client has."""
    version = ascii((path, box, file_stamp(path)))
    headers = {"etag": f'"{hashlib.sha256(version.encode()).hexdigest()[:16]}"'}
    if cached == headers["etag"]:
        return Response(status_code=304, headers=headers)
    try:
        data = Path(path).read_bytes()
        height, width = upright_size(data, box)
        scale = min(SIDE / max(height, width), 1)
        size = max(round(height * scale), 1), max(round(width * scale), 1)
        pixels = decode(data, Geometry(size, "stretch"), box)
    except Exception:  # Pillow raises many kinds.
        raise HTTPException(404, "This image's file cannot be read. Run `bier index`.") from None
    encoded = io.BytesIO()
    Image.fromarray(pixels).save(encoded, "JPEG", quality=85)
    return Response(encoded.getvalue(), headers=headers, media_type="image/jpeg")
