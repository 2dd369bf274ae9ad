"""A data set's images as the devices get them. They are decoded when first needed."""

import contextlib
import functools
import math
from collections.abc import Callable, Generator

import jax
import numpy as np

from bier_jax import mesh
from bier_jax.data.decode import Geometry
from bier_jax.data.records import Records
from bier_jax.data.store import Store, fits_on_device, open_store


class Images:
    """`resident` says whether all the pixels stay on every device."""

    def __init__(
        self, records: Records, geometry: Geometry, mode: str, devices: mesh.Devices
    ) -> None:
        self.shape = (len(records), *geometry.shape)
        self._records, self._geometry, self._mode, self._devices = records, geometry, mode, devices
        fits = fits_on_device(math.prod(self.shape), devices.pixel_budget, jax.process_count())
        self.resident = mode == "device" or (mode == "auto" and fits)
        self._take = jax.jit(lambda pixels, rows: pixels[rows], out_shardings=devices.by_row)

    @functools.cached_property
    def store(self) -> Store:
        return open_store(
            self._records,
            self._geometry,
            mode=self._mode,
            device_bytes=self._devices.pixel_budget,
            share=mesh.host_share(),
            gather=mesh.gather,
        )

    @functools.cached_property
    def resident_pixels(self) -> jax.Array:
        return self._devices.place(self.store.pixels)

    def batches(
        self, own_rows: Callable[[int], np.ndarray], start: int, stop: int
    ) -> Generator[jax.Array, None, None]:
        """The pixels of each global batch from `start` up to `stop`, given this host's rows."""
        join = self._devices.join_rows
        if self.resident:
            for number in range(start, stop):
                yield self._take(self.resident_pixels, join(own_rows(number).astype(np.int32)))
            return
        with contextlib.closing(self.store.stream(own_rows, start, stop)) as stream:
            yield from map(join, stream)
