"""Compiles programs in the background, while the host decodes images or finds a head's start."""

from collections.abc import Callable, Hashable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any


class Compiler:
    """Keeps the newest program of each name, so that asking for it again costs nothing."""

    def __init__(self) -> None:
        self._programs: dict[str, tuple[Hashable, Future[Any]]] = {}

    def start(self, name: str, version: Hashable, lower: Callable[[], Any]) -> Future[Any]:
        """Compiles `lower()`, unless that `version` of the program is under way or done."""
        if name not in self._programs or self._programs[name][0] != version:
            thread = ThreadPoolExecutor(1)
            self._programs[name] = version, thread.submit(lower().compile)
            thread.shutdown(wait=False)
        return self._programs[name][1]
