"""Where decoded pixels are kept: on the device, on disk, or nowhere."""

import contextlib
import dataclasses
import functools
import hashlib
import itertools
import logging
import math
import os
import shutil
import threading
from collections.abc import Callable, Generator
from pathlib import Path

import filelock
import numpy as np
from numpy.typing import ArrayLike

from bier_jax import files
from bier_jax.data.batches import chunks, decode_rows, map_ahead, thread_count
from bier_jax.data.decode import BrokenImage, Geometry
from bier_jax.data.records import Records
from bier_jax.data.survey import CACHE_VERSION, Gather, Survey, survey_and_decode, survey_only
from bier_jax.errors import UserError, unknown

log = logging.getLogger(__name__)

MODES = ("auto", "device", "disk", "stream")
_SHARE_OF_FREE_DISK = 0.5
_BATCHES_AHEAD = 3


@dataclasses.dataclass(frozen=True, eq=False)
class Store:
    """Pixels by record index: the same in every mode, and zero for a broken image."""

    mode: str
    records: Records
    geometry: Geometry
    survey: Survey
    pixels: np.ndarray | None  # in memory (device), memory-mapped (disk) or None (stream)

    def take(self, indices: ArrayLike) -> np.ndarray:
        """uint8 `(n, height, width, 3)`."""
        rows = np.asarray(indices, int)
        if self.pixels is not None:
            return np.asarray(self.pixels[rows])
        parts = map_ahead(self._decode, chunks(rows) or [rows], ahead=2 * thread_count())
        return np.concatenate(list(parts))

    def stream(
        self, indices_at: Callable[[int], np.ndarray], start: int, stop: int
    ) -> Generator[np.ndarray, None, None]:
        """Yields `take(indices_at(step))` for each step in `range(start, stop)`, working ahead."""
        if self.pixels is None:
            return self._stream_with_grain(indices_at, start, stop)
        return map_ahead(self.take, map(indices_at, range(start, stop)), ahead=_BATCHES_AHEAD)

    def _stream_with_grain(
        self, indices_at: Callable[[int], np.ndarray], start: int, stop: int
    ) -> Generator[np.ndarray, None, None]:
        if stop <= start:
            return
        import grain

        # All threads share each batch, so a few batches are in memory however many cores work.
        threads = thread_count()
        one_sampler_call = threading.Lock()

        @functools.lru_cache(maxsize=2 * _BATCHES_AHEAD)
        def parts_at(step: int) -> list[np.ndarray]:
            return np.array_split(np.asarray(indices_at(step)), threads)

        def load(position: int) -> np.ndarray:
            step, part = divmod(position, threads)
            with one_sampler_call:
                indices = parts_at(step)[part]
            return self._decode(indices)

        options = grain.ReadOptions(threads, prefetch_buffer_size=_BATCHES_AHEAD * threads)
        positions = grain.MapDataset.range(start * threads, stop * threads)
        with contextlib.closing(iter(positions.map(load).to_iter_dataset(options))) as parts:
            for _ in range(start, stop):
                yield np.concatenate(list(itertools.islice(parts, threads)))

    def _decode(self, indices: np.ndarray) -> np.ndarray:
        decoded = decode_rows(self.records, self.geometry, indices)
        for index, reason in decoded.broken.items():
            if index not in self.survey.broken:
                raise BrokenImage(f"{reason} It was whole when the run began; restore it.")
        return decoded.pixels


def open_store(
    records: Records,
    geometry: Geometry,
    *,
    mode: str = "auto",
    device_bytes: int,
    share: tuple[int, int] = (0, 1),
    gather: Gather | None = None,
) -> Store:
    """Surveys the images and, unless they are to be streamed, decodes them in the same pass.

    Args:
      records: the images.
      geometry: their size and fit.
      mode: one of `MODES`.
      device_bytes: the most that `auto` puts on the device.
      share: this host's number, and the number of hosts.
      gather: with several hosts, stacks an array from each on a new leading axis.
    """
    if mode not in MODES:
        raise unknown("store mode", mode, MODES)
    shape = (len(records), *geometry.shape)
    needed = math.prod(shape)
    fingerprint = records.fingerprint()
    cache = _cache_folder(records, geometry) / f"{fingerprint}-v{CACHE_VERSION}.npy"
    reason = "as asked"
    if mode == "auto":
        mode, reason = _choose(needed, device_bytes, cache, hosts=share[1])
    log.info(
        "Image store: %s (%s). %s images are %s at %s px.",
        *(mode, reason, f"{len(records):,}", _size_text(needed), geometry.size),
    )
    pixels: np.ndarray | None = None
    if mode == "device":
        pixels = np.empty(shape, np.uint8)
        survey = survey_and_decode(records, fingerprint, geometry, pixels.__setitem__)
    elif mode == "disk":
        pixels, survey = _open_disk_cache(records, geometry, fingerprint, cache)
    else:
        survey = survey_only(records, fingerprint, share, gather)
    return Store(mode, records, geometry, survey, pixels)


def fits_on_device(needed: int, device_bytes: int, hosts: int) -> bool:
    """Whether `auto` keeps this many bytes of pixels on the device."""
    return hosts == 1 and needed <= device_bytes


def _choose(needed: int, device_bytes: int, cache: Path, hosts: int) -> tuple[str, str]:
    if fits_on_device(needed, device_bytes, hosts):
        return "device", f"within its budget of {_size_text(device_bytes)}"
    if hosts > 1:
        return "stream", "each host reads only its part of a batch"
    room = _room_for(cache)
    if cache.exists() or needed <= _SHARE_OF_FREE_DISK * room:
        return "disk", f"over the device's budget of {_size_text(device_bytes)}"
    return "stream", f"too large for the device, and for {_size_text(room)} of free disk"


def _cache_folder(records: Records, geometry: Geometry) -> Path:
    """One folder for all versions of a data set, so that a new cache can replace a stale one."""
    first = os.path.abspath(records.paths[0]) if len(records) else ""
    key = hashlib.sha256(ascii((first, records.boxes is None)).encode()).hexdigest()[:16]
    height, width, _ = geometry.shape
    return files.cache_dir("pixels") / f"{key}-{height}x{width}-{geometry.fit}-{geometry.resample}"


def _room_for(cache: Path) -> int:
    stale = sum(path.stat().st_size for path in cache.parent.glob("*"))
    return shutil.disk_usage(files.cache_dir("pixels")).free + stale


def _open_disk_cache(
    records: Records, geometry: Geometry, fingerprint: str, cache: Path
) -> tuple[np.ndarray, Survey]:
    log.info("The pixel cache is %s; it can be deleted between runs.", cache.parent)
    with filelock.FileLock(f"{cache.parent}.lock"):
        if cache.exists():
            return np.load(cache, mmap_mode="r"), survey_only(records, fingerprint)
        shape = (len(records), *geometry.shape)
        if math.prod(shape) > _room_for(cache):
            raise UserError(
                f"The pixel cache needs {_size_text(math.prod(shape))}, more than is free in "
                f"{cache.parent.parent}. Set BIER_CACHE to a larger disk, or use the stream store."
            )
        shutil.rmtree(cache.parent, ignore_errors=True)
        # Plain writes, since a full disk kills a process that writes through a memory map.
        with files.atomic(cache) as partial, open(partial, "wb") as file:
            header = {"descr": "|u1", "fortran_order": False, "shape": shape}
            np.lib.format.write_array_header_1_0(file, header)
            start, one_writer = file.tell(), threading.Lock()

            def write(indices: np.ndarray, pixels: np.ndarray) -> None:
                with one_writer:
                    file.seek(start + int(indices[0]) * pixels[0].nbytes)
                    file.write(pixels.data)

            survey = survey_and_decode(records, fingerprint, geometry, write)
        return np.load(cache, mmap_mode="r"), survey


def _size_text(count: int) -> str:
    return f"{count / 1e9:.1f} GB" if count >= 1e9 else f"{count / 1e6:.1f} MB"
