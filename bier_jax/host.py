"""What can be known and set about this process before JAX starts."""

import ctypes
import importlib.util
import platform

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8


def has_accelerator_plugin() -> bool:
    """Without one there is no accelerator, and starting JAX to ask would only cost time."""
    return any(map(importlib.util.find_spec, ("jax_plugins", "libtpu")))


def keep_scratch_memory() -> None:
    """Stops glibc from handing XLA's CPU buffers back, to fault them in again, at every step."""
    if platform.libc_ver()[0] == "glibc" and not has_accelerator_plugin():
        for option, value in ((_M_ARENA_MAX, 1), (_M_MMAP_MAX, 0), (_M_TRIM_THRESHOLD, 2**31 - 1)):
            ctypes.CDLL(None).mallopt(option, value)
