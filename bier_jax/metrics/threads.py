"""Runs blocks of NumPy work on all the cores that BLAS may use."""

import functools
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import threadpoolctl

T = TypeVar("T")

# The BLAS limit is process-wide, so a nested or overlapping call works in its own thread alone.
_CORES_TAKEN = threading.Lock()


@functools.cache
def _blas() -> threadpoolctl.ThreadpoolController:
    return threadpoolctl.ThreadpoolController().select(user_api="blas")


def worker_count() -> int:
    return max((library["num_threads"] for library in _blas().info()), default=1)


def for_each(work: Callable[[T], None], items: Sequence[T]) -> None:
    """Calls `work` on every item, one item to a core.

    Left alone, BLAS would spread the matrix products and leave the rest of the work to one core.
    """
    if len(items) < 2 or not _CORES_TAKEN.acquire(blocking=False):
        for item in items:
            work(item)
        return
    try:
        workers = worker_count()
        with _blas().limit(limits=1), ThreadPoolExecutor(workers) as pool:
            list(pool.map(work, items))
    finally:
        _CORES_TAKEN.release()
