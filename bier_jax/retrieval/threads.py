"""Runs blocks of NumPy work on all the cores that BLAS may use."""

import functools
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import threadpoolctl

T = TypeVar("T")

# The limit is process-wide: overlapping callers would restore each other's value for good.
_BLAS_LIMIT_LOCK = threading.Lock()


@functools.cache
def _blas() -> threadpoolctl.ThreadpoolController:
    return threadpoolctl.ThreadpoolController().select(user_api="blas")


def worker_count() -> int:
    return max((library["num_threads"] for library in _blas().info()), default=1)


def for_each(work: Callable[[T], None], items: Sequence[T]) -> None:
    """Calls `work` on every item, one item to a core.

    Left alone, BLAS would spread the matrix products and leave the rest of the work to one core.
    """
    if len(items) == 1:
        work(items[0])
        return
    with _BLAS_LIMIT_LOCK:
        workers = worker_count()
        with _blas().limit(limits=1), ThreadPoolExecutor(workers) as pool:
            list(pool.map(work, items))
