"""Runs what many requests ask at once in shared calls."""

import asyncio
import collections
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any


class Batcher:
    """Calls `function` on lists of up to `size` items, one call at a time.

    Nothing waits for company: a batch is whatever arrived while the last one ran.
    """

    def __init__(self, function: Callable[[list[Any]], Iterable[Any]], size: int) -> None:
        self._function, self._size = function, size
        self._waiting: collections.deque[tuple[Any, Future[Any]]] = collections.deque()
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="bier-batches")

    async def __call__(self, item: Any) -> Any:
        future: Future[Any] = Future()
        self._waiting.append((item, future))
        self._thread.submit(self._run_batch)
        return await asyncio.wrap_future(future)

    def _run_batch(self) -> None:
        items: list[Any] = []
        futures = []
        # More than half a batch would be padded, and so cost as much as a whole one.
        size = self._size if len(self._waiting) >= self._size else self._size // 2
        while self._waiting and len(items) < size:
            item, future = self._waiting.popleft()
            if future.set_running_or_notify_cancel():
                items.append(item)
                futures.append(future)
        if not items:
            return
        try:
            results = list(zip(futures, self._function(items), strict=True))
        except Exception as error:
            for future in futures:
                future.set_exception(error)
            return
        for future, result in results:
            future.set_result(result)
