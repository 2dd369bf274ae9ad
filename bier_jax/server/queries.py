"""From a request to its vector."""

import asyncio
import math
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
from fastapi import HTTPException, Request
from PIL import Image
from pydantic import ValidationError

from bier_jax.data.batches import thread_count
from bier_jax.embedder import Embedder
from bier_jax.errors import UserError
from bier_jax.model.extractor import VectorExtractor, samples
from bier_jax.server import schema, uploads
from bier_jax.server.batching import Batcher

_UPLOADS_AT_ONCE = 64  # Others wait their turn, which bounds the memory that uploads hold.
_UPLOAD_SECONDS = 120


class Query(NamedTuple):
    name: str | None
    vector: np.ndarray


class QueryReader:
    """Making one compiles the model, so that no request waits for that."""

    def __init__(self, embedder: Embedder) -> None:
        extractor = embedder.model.extractor
        if isinstance(extractor, VectorExtractor):
            raise UserError("This model takes vectors, not photos. Use `bier search` with it.")
        for count in (1, embedder.batch_size):
            embedder.embed(samples(extractor.inputs(count)))
        Image.init()  # Pillow would load its formats during the first request.
        self._embedder, self._geometry = embedder, extractor.geometry
        self._embed = Batcher(embedder.embed, embedder.batch_size)
        self._decoders = ThreadPoolExecutor(thread_count(), thread_name_prefix="bier-uploads")
        self._turn = asyncio.Semaphore(_UPLOADS_AT_ONCE)

    async def __call__(self, request: Request) -> Query:
        async with self._turn:
            try:
                name, data = await asyncio.wait_for(uploads.read_upload(request), _UPLOAD_SECONDS)
            except TimeoutError:
                raise HTTPException(408, f"The upload took over {_UPLOAD_SECONDS} s.") from None
            if uploads.media_type(request) == "application/json":
                return self._embedded_before(data)
            decoding = self._decoders.submit(uploads.pixels_of, data, self._geometry)
            del data
            pixels = await asyncio.wrap_future(decoding)
        return Query(name, await self._embed(pixels))

    def _embedded_before(self, data: bytes) -> Query:
        width, model_id = self._embedder.width, self._embedder.model_id
        refusal = UserError(f'JSON must be an answer of /embed: an "embedding" of {width} numbers.')
        if len(data) > 2**12 + 64 * width:  # Parsing megabytes would hold up every request.
            raise refusal
        try:
            given = schema.Embedding.model_validate_json(data)
        except ValidationError:
            raise refusal from None
        if given.model_id not in (None, model_id):
            raise UserError(f"This embedding is of another model than {model_id}. Send the image.")
        if len(given.embedding) != width or not 0 < math.hypot(*given.embedding) < 1e9:
            raise refusal
        return Query(given.query, np.array(given.embedding, np.float32))
