"""The newest state of a gallery that `bier index` may be changing."""

import logging
import threading
import time
from typing import TYPE_CHECKING

import numpy as np

from bier_jax.errors import UserError

if TYPE_CHECKING:
    from bier_jax.gallery.snapshot import Gallery

logger = logging.getLogger(__name__)

_PATIENCE_SECONDS = 0.25  # After this, a request is answered from the state before.
# A long `bier index` commits all the time, and reading a large gallery at each would never end.
_REST_PER_READING = 4


class LatestGallery:
    """`fault` says why the file cannot be read at present, while its last state is served."""

    def __init__(self, gallery: "Gallery") -> None:
        self._gallery = _warmed(gallery)
        self._reading = threading.Lock()
        self._rest_until = 0.0
        self.fault: str | None = None

    def get(self) -> "Gallery":
        rested = time.monotonic() >= self._rest_until
        if rested and self._reading.acquire(timeout=_PATIENCE_SECONDS):
            try:
                self._refresh()
            finally:
                self._reading.release()
        return self._gallery

    def _refresh(self) -> None:
        start, known = time.monotonic(), self._gallery
        try:
            fresh = known.refreshed()
            self._gallery, self.fault = known if fresh is known else _warmed(fresh), None
        except (UserError, OSError) as error:
            if str(error) != self.fault:
                logger.warning("Serving the gallery as it was last read. %s", error)
            self.fault = str(error)
        if self.fault or self._gallery is not known:
            end = time.monotonic()
            self._rest_until = end + _REST_PER_READING * (end - start)


def _warmed(gallery: "Gallery") -> "Gallery":
    """Does the work that a gallery puts off until its first question."""
    gallery.search_vectors(np.eye(1, gallery.embedder.width, dtype=np.float32))
    _ = gallery.columns, gallery.lowest_false_accept
    return gallery
