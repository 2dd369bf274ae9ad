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

_PLACES = ("device", "disk", "stream")
MODES = ("auto", *_PLACES)
_SHARE_OF_FREE_DISK = 0.5
_BATCHES_AHEAD = 3


@dataclasses.dataclass(frozen=True, eq=False)
class Store:
    """Pixels by record index: the same in every mode, and zero for a broken image."""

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
    device_bytes: int = 0,
    share: tuple[int, int] = (0, 1),
    gather: Gather | None = None,
) -> Store:
    """Surveys the images and, unless they are to be streamed, decodes them in the same pass.

    Args:
      records: the images.
      geometry: their size and fit.
      mode: what `choose_mode` returned, or "auto" to have it called.
      device_bytes: the most that `auto` puts on the device.
      share: this host's number, and the number of hosts.
      gather: with several hosts, stacks an array from each on a new leading axis.
    """
    if mode not in _PLACES:
        mode = choose_mode(records, geometry, mode=mode, device_bytes=device_bytes, hosts=share[1])
    fingerprint = records.fingerprint()
    pixels: np.ndarray | None = None
    if mode == "device":
        pixels = np.empty((len(records), *geometry.shape), np.uint8)
        survey = survey_and_decode(records, fingerprint, geometry, pixels.__setitem__)
    elif mode == "disk":
        pixels, survey = _open_disk_cache(records, geometry, fingerprint)
    else:
        survey = survey_only(records, fingerprint, share, gather)
    return Store(records, geometry, survey, pixels)


def choose_mode(
    records: Records, geometry: Geometry, *, mode: str, device_bytes: int, hosts: int
) -> str:
    """Settles one of `MODES` as "device", "disk" or "stream", and logs why. It touches no image."""
    if mode not in MODES:
        raise unknown("store mode", mode, MODES)
    height, width, channels = geometry.shape
    needed = len(records) * height * width * channels
    if mode != "auto":
        reason = "as asked"
    elif hosts == 1 and needed <= device_bytes:
        mode, reason = "device", f"within its budget of {_size_text(device_bytes)}"
    elif hosts > 1:
        mode, reason = "stream", "each host reads only its part of a batch"
    elif _disk_has_room(_cache_folder(records, geometry), needed, _SHARE_OF_FREE_DISK):
        mode, reason = "disk", f"over the device's budget of {_size_text(device_bytes)}"
    else:
        mode, reason = "stream", "too large for the device, and for half of the free disk"
    amount = f"{len(records):,} images are {_size_text(needed)} at {height} x {width} px"
    log.info("Image store: %s (%s). %s.", mode, reason, amount)
    return mode


def _cache_folder(records: Records, geometry: Geometry) -> Path:
    """One folder for all versions of a data set, so that a new cache can replace a stale one."""
    first = os.path.abspath(records.paths[0]) if len(records) else ""
    key = hashlib.sha256(ascii((first, records.boxes is None)).encode()).hexdigest()[:16]
    height, width, _ = geometry.shape
    return files.cache_dir("pixels") / f"{key}-{height}x{width}-{geometry.fit}-{geometry.resample}"


def _disk_has_room(folder: Path, needed: int, share: float = 1) -> bool:
    held = sum(path.stat().st_size for path in folder.glob("*"))
    return needed <= max(held, share * (shutil.disk_usage(folder.parent).free + held))


def _open_disk_cache(
    records: Records, geometry: Geometry, fingerprint: str
) -> tuple[np.ndarray, Survey]:
    folder, shape = _cache_folder(records, geometry), (len(records), *geometry.shape)
    cache = folder / f"{fingerprint}-v{CACHE_VERSION}.npy"
    log.info("The pixel cache is %s; it can be deleted between runs.", folder)
    with filelock.FileLock(f"{folder}.lock"):
        cached = files.read_cached(cache, lambda path: np.load(path, mmap_mode="r").reshape(shape))
        if cached is not None:
            return cached, survey_only(records, fingerprint)
        if not _disk_has_room(folder, math.prod(shape)):
            raise UserError(
                f"The pixel cache needs {_size_text(math.prod(shape))}, more than is free in "
                f"{folder.parent}. Set BIER_CACHE to a larger disk, or use the stream store."
            )
        shutil.rmtree(folder, ignore_errors=True)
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
