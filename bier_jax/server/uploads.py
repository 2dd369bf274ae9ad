"""A request's body to the one image or embedding in it, within limits."""

import contextlib
import itertools
from collections.abc import AsyncGenerator

import numpy as np
from fastapi import HTTPException, Request
from PIL import Image
from starlette.datastructures import UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser

from bier_jax.data.decode import Geometry, decode
from bier_jax.data.image_files import open_encoded
from bier_jax.data.layouts.walk import IMAGE_SUFFIXES
from bier_jax.data.repair import repairs
from bier_jax.errors import UserError

MOST_BYTES = 32 * 2**20
MOST_PIXELS = 128 * 10**6
_ONE_IMAGE = "Send one image, as the body or as a form's only field; options go in the URL."


def media_type(request: Request) -> str:
    return request.headers.get("content-type", "").partition(";")[0].strip().lower()


async def read_upload(request: Request) -> tuple[str | None, bytes]:
    """The file's name, if a form gives one, and its bytes."""
    if media_type(request) != "multipart/form-data":
        return None, b"".join([chunk async for chunk in _chunks(request)])
    parser = MultiPartParser(request.headers, _chunks(request), max_files=1, max_fields=0)
    parser.spool_max_size = MOST_BYTES  # Nothing is written to disk.
    try:
        form = await parser.parse()
    except (MultiPartException, ValueError):
        raise HTTPException(400, _ONE_IMAGE) from None
    for file in form.values():
        assert isinstance(file, UploadFile)
        with file.file:
            return file.filename, file.file.read()
    raise HTTPException(400, _ONE_IMAGE)


def pixels_of(data: bytes, geometry: Geometry) -> np.ndarray:
    if not data:
        raise HTTPException(400, f"The upload is empty. {_ONE_IMAGE}")
    if header := _header(data):
        _check(header)
    try:
        return decode(data, geometry, name="The upload")
    except UserError as error:
        raise HTTPException(415, str(error)) from None


async def _chunks(request: Request) -> AsyncGenerator[bytes, None]:
    too_large = f"The upload is larger than {MOST_BYTES // 2**20} MiB. Send a smaller image."
    if int(request.headers.get("content-length", 0)) > MOST_BYTES:
        raise HTTPException(413, too_large)
    received = 0
    async for chunk in request.stream():
        received += len(chunk)
        if received > MOST_BYTES:
            raise HTTPException(413, too_large)
        yield chunk


def _header(data: bytes) -> Image.Image | None:
    """That of the file or, if it does not open, of a repaired copy. `decode` words any fault."""
    with contextlib.suppress(Exception):
        for version in itertools.chain([data], repairs(data)):
            with contextlib.suppress(Exception):
                return open_encoded(version)
    return None


def _check(image: Image.Image) -> None:
    # Pillow knows many rare formats too, and hands some to other programs.
    formats = Image.registered_extensions()
    if image.format not in map(formats.get, IMAGE_SUFFIXES):
        raise HTTPException(415, f"{image.format} is not taken. Send a photo, such as a JPEG.")
    if image.width * image.height > MOST_PIXELS:
        raise HTTPException(
            413,
            f"The image has {image.width:,} x {image.height:,} pixels, and the limit is "
            f"{MOST_PIXELS // 10**6} million. Send a smaller one.",
        )
