"""The one batched runner: inputs through a model, on any number of devices."""

import collections
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from bier_jax import mesh
from bier_jax.model.extractor import Extractor

_LARGEST_BATCH = 2048


def compile_ahead(lowered: Any) -> Future[Any]:
    """Compiles in the background, while the host decodes images or finds a head's start."""
    thread = ThreadPoolExecutor(1)
    program = thread.submit(lowered.compile)
    thread.shutdown(wait=False)
    return program


class Runner:
    """Gives an extractor's features, or what `finish(head, features)` makes of them.

    `weights` are always a backbone's variables and a head, replicated on the devices.
    """

    def __init__(
        self,
        extractor: Extractor,
        dtype: Any,
        devices: mesh.Devices,
        *,
        finish: Callable[[Any, jax.Array], jax.Array] = lambda head, features: features,
    ) -> None:
        def forward(weights: Any, inputs: jax.Array) -> jax.Array:
            variables, head = weights
            return finish(head, extractor.features(variables, inputs, dtype))

        per_device = min(extractor.inputs_per_pass(), -(-_LARGEST_BATCH // devices.count))
        self.batch_size = devices.count * per_device
        self._few = devices.count * max(1, per_device // 32)
        self._extractor, self._devices = extractor, devices
        self._programs: dict[int, Future[Any]] = {}
        self._forward = jax.jit(
            forward,
            in_shardings=(devices.replicated, devices.by_row),
            out_shardings=devices.replicated,
            compiler_options=mesh.compiler_options(),
        )

    def compile(self, weights: Any, rows: int) -> Future[Any]:
        """The program for batches of `rows`, which compiles in the background and only once."""
        if rows not in self._programs:
            shapes = self._devices.shapes(weights), self._extractor.inputs(rows)
            self._programs[rows] = compile_ahead(self._forward.lower(*shapes))
        return self._programs[rows]

    def run(self, weights: Any, batches: Iterable[tuple[Any, int]]) -> Iterator[np.ndarray]:
        """The outputs for each batch's first rows. One batch runs while the next is fetched."""
        running: collections.deque[tuple[jax.Array, int]] = collections.deque()

        def oldest() -> np.ndarray:
            outputs, rows = running.popleft()
            return np.asarray(outputs)[:rows]

        for inputs, rows in batches:
            running.append((self.compile(weights, len(inputs)).result()(weights, inputs), rows))
            if len(running) > 2:
                yield oldest()
        while running:
            yield oldest()

    def padded(self, arrays: Iterable[np.ndarray]) -> Iterator[tuple[np.ndarray, int]]:
        """Batches for `run`. Two shapes serve every input, so that no new size compiles again."""
        for array in arrays:
            size = self.batch_size if 2 * len(array) > self.batch_size else self._few
            for start in range(0, len(array), size):
                part = array[start : start + size]
                yield part.take(np.arange(size), axis=0, mode="clip"), len(part)
