"""A data set's images as the devices get them. They are decoded when first needed."""

import contextlib
import functools
from collections.abc import Callable, Generator

import jax
import numpy as np

from bier_jax import mesh
from bier_jax.data.decode import Geometry
from bier_jax.data.records import Records
from bier_jax.data.store import Store, choose_mode, open_store


class Images:
    """`resident` says whether all the pixels stay on every device."""

    def __init__(
        self, records: Records, geometry: Geometry, *, mode: str, devices: mesh.Devices
    ) -> None:
        self._mode = choose_mode(
            records,
            geometry,
            mode=mode,
            device_bytes=devices.pixel_budget,
            hosts=jax.process_count(),
        )
        self._records, self._geometry, self._devices = records, geometry, devices
        self.shape, self.resident = (len(records), *geometry.shape), self._mode == "device"
        self._take = jax.jit(lambda pixels, rows: pixels[rows], out_shardings=devices.by_row)

    @functools.cached_property
    def store(self) -> Store:
        return open_store(
            self._records,
            self._geometry,
            mode=self._mode,
            share=mesh.host_share(),
            gather=mesh.gather,
        )

    @functools.cached_property
    def resident_pixels(self) -> jax.Array:
        return self._devices.place(self.store.pixels)

    def batches(
        self, rows_at: Callable[[int], np.ndarray], start: int, stop: int
    ) -> Generator[jax.Array, None, None]:
        """The pixels of each global batch from `start` up to `stop`. A host reads its share."""
        join = self._devices.join_rows

        def own_rows(number: int) -> np.ndarray:
            return self._devices.own_rows(rows_at(number)).astype(np.int32)

        if self.resident:
            for number in range(start, stop):
                yield self._take(self.resident_pixels, join(own_rows(number)))
            return
        with contextlib.closing(self.store.stream(own_rows, start, stop)) as stream:
            yield from map(join, stream)
